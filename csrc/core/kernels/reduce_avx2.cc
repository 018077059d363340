#include "core/kernels/reduce.h"

#include "core/kernels/avx2.h"

#if defined(__x86_64__)

namespace pdc {
namespace {

PDC_AVX2 __m256 load(const float* from) { return _mm256_loadu_ps(from); }
PDC_AVX2 __m256d load(const double* from) { return _mm256_loadu_pd(from); }
PDC_AVX2 __m256 load(const Float16* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}
PDC_AVX2 __m256 load(const BFloat16* from) {
  const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

PDC_AVX2 void store(float* to, __m256 values) { _mm256_storeu_ps(to, values); }
PDC_AVX2 void store(double* to, __m256d values) { _mm256_storeu_pd(to, values); }
PDC_AVX2 void store(Float16* to, __m256 values) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                   _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
PDC_AVX2 void store(BFloat16* to, __m256 values) {
  using Lanes = uint32_t __attribute__((vector_size(32)));
  const auto wide = reinterpret_cast<Lanes>(values);
  const Lanes rounded = (wide + 0x7fff + ((wide >> 16) & 1)) >> 16;
  const auto halves = reinterpret_cast<__m256i>(values != values ? (wide >> 16) | 0x40 : rounded);
  _mm_storeu_si128(
      reinterpret_cast<__m128i*>(to),
      _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
}

template <typename T>
PDC_AVX2 size_t reduce_lines(const Reduction& reduction, size_t count) {
  constexpr size_t kLanes = 32 / sizeof(Wide<T>);
  constexpr size_t kLine = kLineBytes / sizeof(T);
  constexpr size_t kVectors = kLine / kLanes;
  const auto scale = static_cast<Wide<T>>(reduction.scale);
  const char* const* inputs = reduction.inputs.data();
  char* const* outputs = reduction.outputs.data();
  const size_t input_count = reduction.inputs.size();
  const size_t output_count = reduction.outputs.size();

  size_t at = 0;
  for (; at + kLine <= count; at += kLine) {
    decltype(load(static_cast<T*>(nullptr))) sums[kVectors] = {};
    for (size_t k = 0; k < input_count; ++k) {
      const T* input = reinterpret_cast<const T*>(inputs[k]) + at;
      // It is about to be overwritten, so ask for it for writing.
      __builtin_prefetch(reinterpret_cast<const char*>(input) + kAheadBytes, 1);
      for (size_t v = 0; v < kVectors; ++v) {
        sums[v] = k == 0 ? load(input + v * kLanes) : sums[v] + load(input + v * kLanes);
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
  return with_float_type(reduction.dtype,
                         [&](auto type) { return reduce_lines<decltype(type)>(reduction, count); });
}

}  // namespace pdc

#else

size_t pdc::reduce_avx2(const Reduction&, size_t) { return 0; }

#endif
