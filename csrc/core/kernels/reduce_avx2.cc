#include "core/kernels/reduce.h"

#include "core/kernels/lanes.h"

#if defined(__x86_64__)

namespace pdc {
namespace {

template <typename T, bool kHasFactors>
PDC_AVX2 size_t reduce_lines(const Reduction& reduction, size_t count) {
  constexpr size_t kLanes = 32 / sizeof(Wide<T>);
  constexpr size_t kLine = kLineBytes / sizeof(T);
  constexpr size_t kVectors = kLine / kLanes;
  const auto scale = static_cast<Wide<T>>(reduction.scale);
  const char* const* inputs = reduction.inputs.data();
  char* const* outputs = reduction.outputs.data();
  const size_t input_count = reduction.inputs.size();
  const size_t output_count = reduction.outputs.size();
  const double* const factors = reduction.factors.data();

  size_t at = 0;
  for (; at + kLine <= count; at += kLine) {
    decltype(load(static_cast<T*>(nullptr))) sums[kVectors] = {};
    for (size_t k = 0; k < input_count; ++k) {
      const T* input = reinterpret_cast<const T*>(inputs[k]) + at;
      // It is about to be overwritten, so ask for it for writing.
      __builtin_prefetch(reinterpret_cast<const char*>(input) + kAheadBytes, 1);
      if constexpr (kHasFactors) {
        const auto factor = static_cast<Wide<T>>(factors[k]);
        if (factor == 0) continue;
        for (size_t v = 0; v < kVectors; ++v) sums[v] += load(input + v * kLanes) * factor;
      } else {
        for (size_t v = 0; v < kVectors; ++v) {
          sums[v] = k == 0 ? load(input + v * kLanes) : sums[v] + load(input + v * kLanes);
        }
      }
    }
    for (size_t k = 0; k < output_count; ++k) {
      T* output = reinterpret_cast<T*>(outputs[k]) + at;
      for (size_t v = 0; v < kVectors; ++v) store(output + v * kLanes, sums[v] * scale);
    }
  }
  return at;
}

}  // namespace

size_t reduce_avx2(const Reduction& reduction, size_t count) {
  const bool adds = reduction.op == Op::kSum || reduction.op == Op::kMean;
  if (!has_avx2() || !adds || !is_float(reduction.dtype)) return 0;
  return with_float_type(reduction.dtype, [&](auto type) {
    return reduction.factors.empty() ? reduce_lines<decltype(type), false>(reduction, count)
                                     : reduce_lines<decltype(type), true>(reduction, count);
  });
}

}  // namespace pdc

#else

size_t pdc::reduce_avx2(const Reduction&, size_t) { return 0; }

#endif
