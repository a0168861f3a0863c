// A handler's buffer, free of XLA's types.
#pragma once

#include <cstdint>

#include "common/check.h"
#include "common/host_device.h"

namespace jax_deform {

enum class Dtype : int { kAbsent, kFloat32, kFloat64, kBFloat16, kFloat16 };

JD_HOST_DEVICE constexpr int SizeOf(Dtype dtype) {
  return dtype == Dtype::kFloat64 ? 8 : dtype == Dtype::kFloat32 ? 4 : 2;
}

// The dtype in which values of `dtype` are summed.
JD_HOST_DEVICE constexpr Dtype Accumulation(Dtype dtype) { return dtype == Dtype::kFloat64 ? dtype : Dtype::kFloat32; }

inline constexpr const char* kDtypeNames[] = {"absent", "float32", "float64", "bfloat16", "float16"};

inline std::ostream& operator<<(std::ostream& out, Dtype dtype) { return out << kDtypeNames[static_cast<int>(dtype)]; }

// A dense, row-major array. An optional operand that is left out is absent, and so is a gradient that is not wanted.
struct Buffer {
  const char* name = "";
  void* data = nullptr;
  Dtype dtype = Dtype::kAbsent;
  Dims dims;

  explicit operator bool() const { return dtype != Dtype::kAbsent; }

  // The size of an axis that is counted from the end, where the last axis is number 1.
  int64_t FromEnd(size_t axis) const {
    Require(*this && dims.size() >= axis, name, " must have at least ", axis, " axes, got ", dtype, " ", dims);
    return dims[dims.size() - axis];
  }
};

struct Workspace {
  void* data;
  int64_t bytes;
};

}  // namespace jax_deform
