#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>

#include "core/base/half.h"

namespace pdc {

// kByte stands for data that is moved and compared, but never added.
enum class DType : int32_t { kByte, kFloat16, kBFloat16, kFloat32, kFloat64 };

inline const char* name_of(DType dtype) {
  constexpr const char* kNames[] = {"byte", "float16", "bfloat16", "float32", "float64"};
  return kNames[static_cast<int>(dtype)];
}

inline size_t size_of(DType dtype) {
  constexpr size_t kSizes[] = {1, 2, 2, 4, 8};
  return kSizes[static_cast<int>(dtype)];
}

// The type in which values of T are added.
template <typename T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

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
    case DType::kByte:
      break;
  }
  throw std::invalid_argument("only float16, bfloat16, float32 and float64 can be averaged");
}

}  // namespace pdc
