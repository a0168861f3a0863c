// A random call that the plain algorithms should take, wholly or in part.
#pragma once

#include "random_case.h"

namespace jax_deform::test {

// A convolution with no offset. The oracle reads one zero offset for all the windows.
inline Case MakePlainCase(unsigned seed, bool large, Kind kind = Kind::kAny) {
  CaseMaker maker(seed, kind);
  Case c = maker.Make(large);
  while (!c.kernel || c.geometry.level_taps.size() > 1) c = maker.Make(large);
  c.mask = c.dmask = c.doffset = Array();
  c.geometry.filters.clear();
  for (size_t axis = 0; axis < c.geometry.boundary.size(); ++axis)
    c.geometry.filters.insert(c.geometry.filters.end(), kLinear.begin(), kLinear.end());
  // Only these let dx gather its terms.
  for (size_t axis = 0; seed % 3 > 0 && axis < c.geometry.boundary.size(); ++axis) {
    int64_t &stride = c.geometry.strides[axis], &boundary = c.geometry.boundary[axis];
    if (stride == 0) stride = 3;
    const bool wraps_once = stride * c.geometry.output_shape[axis] == c.geometry.levels[axis];
    boundary = static_cast<int>(wraps_once && boundary > 0 ? Boundary::kWrap : Boundary::kZeros);
  }

  Dims shared = c.offset.dims;
  std::fill(shared.begin(), shared.end() - 3, 1);
  c.offset = Array(c.offset.dtype, shared);
  for (int64_t i = 0; i < c.offset.size(); ++i) c.offset.Set(i, 0);
  c.plain = true;
  return c;
}

}  // namespace jax_deform::test
