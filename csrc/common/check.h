// Checks of a handler's arguments. Handlers catch what these throw and return it as an error.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <vector>

namespace jax_deform {

using Dims = std::vector<int64_t>;

inline std::ostream& operator<<(std::ostream& out, const Dims& dims) {
  out << '(';
  for (size_t axis = 0; axis < dims.size(); ++axis) out << (axis ? ", " : "") << dims[axis];
  return out << ')';
}

template <class... Parts>
void Require(bool condition, const Parts&... parts) {
  if (condition) return;
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

}  // namespace jax_deform
