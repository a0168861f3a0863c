// A filter gives the weights of the consecutive pixels that a sample reads along one axis. Filters come from the table
// in jax_deform/_core/interpolation.py, and so do their derivatives. No kernel knows a filter's name.
#pragma once

#include <math.h>

#include "common/host_device.h"

namespace jax_deform {

constexpr int kMaxSupport = 6;

struct Filter {
  // How many pixels a sample reads. An even number of pixels lies around the position, and the fraction is the distance
  // from the pixel before. An odd number lies around the nearest pixel, and the fraction starts half a pixel before
  // that.
  int support;
  // For each pixel, its weight as a polynomial in the fraction, with `support` coefficients from the highest power
  // down. The rows past `support` are zeros.
  double polynomials[kMaxSupport][kMaxSupport];
  // Where a weight nears 0, rounding may make it negative. This asks for such a weight to be raised to 0.
  bool never_negative;

  // A coefficient of the same polynomial, or with `slope` of its derivative, whose first coefficient is 0.
  template <class Real>
  JD_HOST_DEVICE Real Coefficient(int pixel, int index, bool slope) const {
    if (!slope) return static_cast<Real>(polynomials[pixel][index]);
    return index == 0 ? 0 : static_cast<Real>(polynomials[pixel][index - 1] * (support - index));
  }

  // Returns 0 for linear interpolation, 1 for its derivative, and -1 for any other filter.
  int LinearOrder() const {
    const auto is = [&](double rise, double low, double high) {
      return polynomials[0][0] == -rise && polynomials[0][1] == low && polynomials[1][0] == rise &&
             polynomials[1][1] == high;
    };
    return support != 2 ? -1 : is(1, 1, 0) ? 0 : is(0, -1, 1) ? 1 : -1;
  }

  // Whether an odd filter lies around the pixel after the position. Halfway between two pixels, a filter of one pixel
  // takes the even pixel. A wider filter takes the later pixel, so that its derivatives are the right-hand ones.
  JD_HOST_DEVICE bool RoundsUp(int base, double offset) const {
    const double whole = floor(offset), middle = whole + 0.5;
    if (support % 2 == 0 || offset == whole) return false;
    return offset == middle ? support > 1 || ((base & 1) != (floor(whole / 2) * 2 != whole)) : offset > middle;
  }
};

}  // namespace jax_deform
