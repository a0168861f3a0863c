// A view of a matrix.
#pragma once

#include <cstddef>

namespace jax_deform::cpu {

using Index = std::ptrdiff_t;

struct Range {
  int first, count;
};

// A matrix whose rows are `stride` elements apart. A row is usually one pixel.
template <class T>
struct Rows {
  T* data;
  Index stride;

  T* operator[](Index row) const { return data + row * stride; }
  Rows From(Index row) const { return {data ? (*this)[row] : nullptr, stride}; }
  operator Rows<const T>() const { return {data, stride}; }
};

}  // namespace jax_deform::cpu
