#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>

#include "core/base/half.h"

namespace pdc {

// kByte stands for data that is moved and compared, but never added.
enum class DType : int16_t {
  kByte,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kInt8,
  kUInt8,
  kInt32,
  kInt64,
  kBool,
};

inline constexpr const char* kDTypeNames[] = {"byte", "float16", "bfloat16", "float32", "float64",
                                              "int8", "uint8",   "int32",    "int64",   "bool"};
inline const char* name_of(DType dtype) { return kDTypeNames[static_cast<int>(dtype)]; }

inline size_t size_of(DType dtype) {
  static constexpr size_t kSizes[] = {1, 2, 2, 4, 8, 1, 1, 4, 8, 1};
  return kSizes[static_cast<int>(dtype)];
}

inline bool is_float(DType dtype) { return dtype >= DType::kFloat16 && dtype <= DType::kFloat64; }

// How the ranks' values become one. Only floats have a mean.
enum class Op : int32_t { kMean, kSum, kProd, kMin, kMax };

inline const char* name_of(Op op) {
  constexpr const char* kNames[] = {"mean", "sum", "prod", "min", "max"};
  return kNames[static_cast<int>(op)];
}

// The type in which floats of type T are added.
template <typename T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

inline DType wide_type(DType dtype) { return dtype == DType::kFloat64 ? dtype : DType::kFloat32; }

template <typename T>
PDC_SHARED Wide<T> wide(T value) {
  return static_cast<Wide<T>>(value);
}

// Calls `visit` with a value of the C++ type that `dtype` stands for.
template <typename Visit>
auto with_float_type(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::kFloat16:
      return visit(Float16{});
    case DType::kBFloat16:
      return visit(BFloat16{});
    case DType::kFloat32:
      return visit(float{});
    case DType::kFloat64:
      return visit(double{});
    default:
      throw std::invalid_argument("only float16, bfloat16, float32 and float64 can be averaged");
  }
}

}  // namespace pdc
