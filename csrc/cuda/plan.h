// What a handler would do with a call that is described, but not made. `Plan` in handlers.py says what the figures are.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <utility>

#include "cuda/gather.h"

namespace jax_deform::cuda {

using Plan = std::pair<std::string, std::map<std::string, int64_t>>;  // the pass's name, and its figures

// `get` gives a buffer by its name. With a cotangent, the plan is the backward handler's.
Plan MakePlan(const Geometry& geometry, const std::function<Buffer(const char*)>& get, size_t shard_rank,
              BackwardOptions options, int64_t workspace_bytes);

}  // namespace jax_deform::cuda
