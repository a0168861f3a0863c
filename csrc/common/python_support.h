// Lets Python describe a call without making it, so that the handler's own code can size the workspace.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <map>
#include <string>
#include <utility>

#include "common/buffer.h"
#include "common/geometry.h"

namespace jax_deform {

using NamedAttributes = std::map<std::string, Dims>;
using NamedBuffers = std::map<std::string, std::pair<std::string, Dims>>;  // each one's dtype and shape

inline Geometry ToGeometry(const NamedAttributes& attributes) {
  return ReadGeometry([&](const char* name) { return attributes.at(name); });
}

// The result has a dtype and a shape but no data. It is absent if `name` is not among `buffers`.
inline Buffer ToBuffer(const char* name, const NamedBuffers& buffers) {
  const auto found = buffers.find(name);
  if (found == buffers.end()) return {name};
  const auto& [dtype, dims] = found->second;
  const auto* known = std::find(std::begin(kDtypeNames), std::end(kDtypeNames), dtype);
  Require(known != std::end(kDtypeNames), name, " must be float32, float64, bfloat16 or float16, got ", dtype);
  return {name, nullptr, static_cast<Dtype>(known - kDtypeNames), dims};
}

}  // namespace jax_deform
