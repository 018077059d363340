#include "core/kernels/reduce.h"

#include <algorithm>

namespace pdc {
namespace {

// Block by block, so that the compiler can vectorise each loop for whatever processor it targets.
// Values of type T are combined as a Total.
template <typename T, typename Total, typename Combine>
void reduce_blocks(const Reduction& reduction, size_t begin, size_t end, Combine combine) {
  constexpr size_t kBlock = 256;
  const auto scale = static_cast<Total>(reduction.scale);
  Total totals[kBlock];
  for (size_t at = begin; at < end; at += kBlock) {
    const size_t count = std::min(kBlock, end - at);
    for (size_t k = 0; k < reduction.inputs.size(); ++k) {
      const T* input = reinterpret_cast<const T*>(reduction.inputs[k]) + at;
      if (!reduction.factors.empty()) {
        if (k == 0) std::fill_n(totals, count, 0);
        const auto factor = static_cast<Total>(reduction.factors[k]);
        for (size_t i = 0; factor != 0 && i < count; ++i) {
          totals[i] += static_cast<Total>(input[i]) * factor;
        }
      } else if (k == 0) {
        for (size_t i = 0; i < count; ++i) totals[i] = static_cast<Total>(input[i]);
      } else {
        for (size_t i = 0; i < count; ++i) {
          totals[i] = combine(totals[i], static_cast<Total>(input[i]));
        }
      }
    }
    if constexpr (std::is_floating_point_v<Total>) {
      for (size_t i = 0; i < count; ++i) totals[i] *= scale;
    }
    for (char* bytes : reduction.outputs) {
      T* output = reinterpret_cast<T*>(bytes) + at;
      for (size_t i = 0; i < count; ++i) output[i] = static_cast<T>(totals[i]);
    }
  }
}

// Sums and products are taken as a `Ring`, and minima and maxima as an `Order`.
template <typename T, typename Ring, typename Order>
void reduce_as(const Reduction& reduction, size_t begin, size_t end) {
  switch (reduction.op) {
    case Op::kMean:
    case Op::kSum:
      return reduce_blocks<T, Ring>(reduction, begin, end, [](Ring a, Ring b) { return a + b; });
    case Op::kProd:
      return reduce_blocks<T, Ring>(reduction, begin, end, [](Ring a, Ring b) { return a * b; });
    case Op::kMin:
      return reduce_blocks<T, Order>(reduction, begin, end,
                                     [](Order a, Order b) { return b < a || b != b ? b : a; });
    case Op::kMax:
      return reduce_blocks<T, Order>(reduction, begin, end,
                                     [](Order a, Order b) { return b > a || b != b ? b : a; });
  }
}

void reduce_bools(const Reduction& reduction, size_t begin, size_t end) {
  const bool any = reduction.op == Op::kSum || reduction.op == Op::kMax;
  reduce_blocks<uint8_t, uint8_t>(reduction, begin, end,
                                  [any](bool a, bool b) { return any ? a || b : a && b; });
}

}  // namespace

void reduce_portable(const Reduction& reduction, size_t begin, size_t end) {
  switch (reduction.dtype) {
    case DType::kInt8:
      return reduce_as<int8_t, uint8_t, int8_t>(reduction, begin, end);
    case DType::kUInt8:
      return reduce_as<uint8_t, uint8_t, uint8_t>(reduction, begin, end);
    case DType::kInt32:
      return reduce_as<int32_t, uint32_t, int32_t>(reduction, begin, end);
    case DType::kInt64:
      return reduce_as<int64_t, uint64_t, int64_t>(reduction, begin, end);
    case DType::kBool:
      return reduce_bools(reduction, begin, end);
    default:
      with_float_type(reduction.dtype, [&](auto type) {
        using T = decltype(type);
        reduce_as<T, Wide<T>, Wide<T>>(reduction, begin, end);
      });
  }
}

void scale(DType dtype, char* values, size_t count, double factor) {
  if (factor == 0) std::fill_n(values, count * size_of(dtype), 0);
  if (factor != 0 && factor != 1) reduce({dtype, factor, {values}, {values}}, count);
}

void reduce(const Reduction& reduction, size_t count) {
  reduce_portable(reduction, reduce_avx2(reduction, count), count);
}

}  // namespace pdc
