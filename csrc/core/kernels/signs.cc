#include "core/kernels/signs.h"

#include <numeric>

#include "core/kernels/avx2.h"

namespace pdc {
namespace {

namespace portable_signs {

float signed_as(const uint8_t* signs, size_t at, float scale) {
  return (signs[at / 8] << at % 8) & 0x80 ? scale : -scale;
}

double pack(const float* values, const float* residual, uint8_t* signs, size_t count) {
  double squares[8] = {};  // by lane, so that it rounds as a vector does
  for (size_t at = 0; at < count; at += 8) {
    unsigned bits = 0;
    for (size_t lane = 0; lane < 8; ++lane) {
      const float value = values[at + lane] + residual[at + lane];
      bits = bits << 1 | (value >= 0);
      squares[lane] += static_cast<double>(value) * value;
    }
    signs[at / 8] = bits;
  }
  return std::accumulate(squares, squares + 8, 0.0);
}

void add(const uint8_t* signs, float scale, float* totals, size_t count) {
  for (size_t at = 0; at < count; ++at) totals[at] += signed_as(signs, at, scale);
}

void settle(float* values, float* residual, float sent_scale, const uint8_t* signs, float scale,
            size_t count) {
  for (size_t at = 0; at < count; ++at) {
    const float value = values[at] + residual[at];
    residual[at] = value - (value >= 0 ? sent_scale : -sent_scale);
    values[at] = signed_as(signs, at, scale);
  }
}

}  // namespace portable_signs

#if defined(__x86_64__)
namespace avx2_signs {

PDC_AVX2 __m256 not_negative(__m256 values) {
  return _mm256_cmp_ps(values, _mm256_setzero_ps(), _CMP_GE_OQ);
}

// Plus where a lane's top bit is set.
PDC_AVX2 __m256 signed_by(__m256 lanes, float scale) {
  return _mm256_blendv_ps(_mm256_set1_ps(-scale), _mm256_set1_ps(scale), lanes);
}

PDC_AVX2 __m256 signed_as(uint8_t signs, float scale) {
  const __m256i shifts = _mm256_setr_epi32(24, 25, 26, 27, 28, 29, 30, 31);
  return signed_by(_mm256_castsi256_ps(_mm256_sllv_epi32(_mm256_set1_epi32(signs), shifts)), scale);
}

PDC_AVX2 double pack(const float* values, const float* residual, uint8_t* signs, size_t count) {
  const __m256i backwards = _mm256_setr_epi32(7, 6, 5, 4, 3, 2, 1, 0);
  __m256d low_squares = _mm256_setzero_pd(), high_squares = low_squares;
  for (size_t at = 0; at < count; at += 8) {
    const __m256 value = _mm256_loadu_ps(values + at) + _mm256_loadu_ps(residual + at);
    signs[at / 8] = _mm256_movemask_ps(_mm256_permutevar8x32_ps(not_negative(value), backwards));
    const __m256d low = _mm256_cvtps_pd(_mm256_castps256_ps128(value));
    const __m256d high = _mm256_cvtps_pd(_mm256_extractf128_ps(value, 1));
    low_squares += low * low;
    high_squares += high * high;
  }
  double squares[8];
  _mm256_storeu_pd(squares, low_squares);
  _mm256_storeu_pd(squares + 4, high_squares);
  return std::accumulate(squares, squares + 8, 0.0);
}

PDC_AVX2 void add(const uint8_t* signs, float scale, float* totals, size_t count) {
  for (size_t at = 0; at < count; at += 8) {
    _mm256_storeu_ps(totals + at, _mm256_loadu_ps(totals + at) + signed_as(signs[at / 8], scale));
  }
}

PDC_AVX2 void settle(float* values, float* residual, float sent_scale, const uint8_t* signs,
                     float scale, size_t count) {
  for (size_t at = 0; at < count; at += 8) {
    const __m256 value = _mm256_loadu_ps(values + at) + _mm256_loadu_ps(residual + at);
    _mm256_storeu_ps(residual + at, value - signed_by(not_negative(value), sent_scale));
    _mm256_storeu_ps(values + at, signed_as(signs[at / 8], scale));
  }
}

}  // namespace avx2_signs
#endif

}  // namespace

const SignKernels& portable_sign_kernels() {
  static constexpr SignKernels kPortable{portable_signs::pack, portable_signs::add,
                                         portable_signs::settle};
  return kPortable;
}

const SignKernels& sign_kernels() {
#if defined(__x86_64__)
  static constexpr SignKernels kAvx2{avx2_signs::pack, avx2_signs::add, avx2_signs::settle};
  if (has_avx2()) return kAvx2;
#endif
  return portable_sign_kernels();
}

}  // namespace pdc
