// Takes the place of csrc/cuda/module.cc: the handlers, and what library.py calls through ctypes.
#include <algorithm>
#include <map>
#include <sstream>

#include "cuda/plan.h"
#include "cuda/stream.h"
#include "grid.h"
#include "xla/ffi/api/ffi.h"

// XLA's CPU client has no stream to give.
template <>
struct xla::ffi::CtxDecoding<xla::ffi::PlatformStream<jax_deform::cuda::Stream>> {
  using Type = jax_deform::cuda::Stream;

  template <class... Unused>
  static std::optional<Type> Decode(Unused&&...) {
    return jax_deform::twin::controls.default_stream ? nullptr : &jax_deform::twin::xla_stream;
  }
};

#include "cuda/handlers.cc"

namespace jax_deform::twin {
namespace {

// Each line holds a name, a dtype and some numbers.
std::map<std::string, Buffer> Parse(const char* text) {
  std::map<std::string, Buffer> parsed;
  std::istringstream lines(text);
  for (std::string line, name, dtype; std::getline(lines, line);) {
    std::istringstream words(line);
    words >> name >> dtype;
    Buffer& buffer = parsed[name];
    buffer.dtype = static_cast<Dtype>(std::find(std::begin(kDtypeNames), std::end(kDtypeNames), dtype) - kDtypeNames);
    for (int64_t number; words >> number;) buffer.dims.push_back(number);
  }
  return parsed;
}

}  // namespace

extern "C" Controls* twin_controls() { return &controls; }

// The plan as words, or "!" and the error.
extern "C" const char* twin_plan(const char* description, int shard_rank, bool reproducible, int64_t slabs,
                                 int64_t workspace_bytes) {
  static thread_local std::string answer;
  auto parsed = Parse(description);
  const auto get = [&](const char* name) { return Buffer{name, nullptr, parsed[name].dtype, parsed[name].dims}; };
  try {
    const Geometry geometry = ReadGeometry([&](const char* name) { return parsed[name].dims; });
    const auto [name, figures] = cuda::MakePlan(geometry, get, shard_rank, {reproducible, slabs}, workspace_bytes);
    answer = name;
    for (const auto& [figure, value] : figures) answer += " " + figure + " " + std::to_string(value);
  } catch (const std::invalid_argument& error) {
    answer = std::string("!") + error.what();
  }
  return answer.c_str();
}

}  // namespace jax_deform::twin
