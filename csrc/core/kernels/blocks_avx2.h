// The block kernels, eight values at a time.
#pragma once

#include "core/kernels/avx2.h"
#include "core/kernels/blocks_portable.h"

#if defined(__x86_64__)
namespace pdc {

// A format's code() and value() for a vector. pack() returns what unpack() will.
template <typename Format>
struct Avx2Codes;

template <>
struct Avx2Codes<Fp16Format> {
  PDC_AVX2 static __m256 pack(__m256 values, float scale, float inverse_scale, char* codes) {
    const __m128i halves = _mm256_cvtps_ph(values * inverse_scale, _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(codes), halves);
    return _mm256_cvtph_ps(halves) * scale;
  }
  PDC_AVX2 static __m256 unpack(const char* codes, float scale) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(codes))) * scale;
  }
};

template <>
struct Avx2Codes<Bf16Format> {
  PDC_AVX2 static __m256 pack(__m256 values, float, float, char* codes) {
    using Words = uint32_t __attribute__((vector_size(32)));
    const auto wide = reinterpret_cast<Words>(values);
    const Words rounded = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
    const auto narrow = reinterpret_cast<__m256i>(values != values ? wide >> 16 | 0x40 : rounded);
    _mm_storeu_si128(
        reinterpret_cast<__m128i*>(codes),
        _mm_packus_epi32(_mm256_castsi256_si128(narrow), _mm256_extracti128_si256(narrow, 1)));
    return _mm256_castsi256_ps(_mm256_slli_epi32(narrow, 16));
  }
  PDC_AVX2 static __m256 unpack(const char* codes, float) {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(codes));
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
  }
};

template <>
struct Avx2Codes<Int8Format> {
  PDC_AVX2 static __m256 pack(__m256 values, float scale, float inverse_scale, char* codes) {
    const __m256i whole = _mm256_cvtps_epi32(values * inverse_scale);
    const __m128i shorts =
        _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
    _mm_storeu_si64(codes, _mm_packs_epi16(shorts, shorts));
    return _mm256_cvtepi32_ps(whole) * scale;
  }
  PDC_AVX2 static __m256 unpack(const char* codes, float scale) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(codes))) * scale;
  }
};

template <>
struct Avx2Codes<OneBitFormat> {
  PDC_AVX2 static __m256 pack(__m256 values, float scale, float, char* codes) {
    const __m256 is_plus = _mm256_cmp_ps(values, _mm256_setzero_ps(), _CMP_GE_OQ);
    const __m256i backwards = _mm256_setr_epi32(7, 6, 5, 4, 3, 2, 1, 0);
    *codes = _mm256_movemask_ps(_mm256_permutevar8x32_ps(is_plus, backwards));
    return signed_by(is_plus, scale);
  }
  PDC_AVX2 static __m256 unpack(const char* codes, float scale) {
    const __m256i shifts = _mm256_setr_epi32(24, 25, 26, 27, 28, 29, 30, 31);
    return signed_by(_mm256_castsi256_ps(_mm256_sllv_epi32(_mm256_set1_epi8(*codes), shifts)),
                     scale);
  }
  // Plus where a lane's top bit is set.
  PDC_AVX2 static __m256 signed_by(__m256 lanes, float scale) {
    return _mm256_blendv_ps(_mm256_set1_ps(-scale), _mm256_set1_ps(scale), lanes);
  }
};

template <typename Format>
class Avx2Blocks {
 public:
  PDC_AVX2 static void encode(const float* values, Residual residual, char* wire, size_t count,
                              Stores stores) {
    const bool streams = can_stream(residual.after, stores);
    size_t at = 0;
    for (; at + kBlockValues <= count; at += kBlockValues, wire += kBlockBytes) {
      residual.after ? encode_block<true>(values + at, residual.from(at), wire, streams)
                     : encode_block<false>(values + at, {}, wire, false);
    }
    if (streams) _mm_sfence();
    Portable::encode(values + at, residual.from(at), wire, count - at, stores);
  }

  PDC_AVX2 static bool decode(const char* wire, float* values, size_t count, Stores stores) {
    const bool streams = can_stream(values, stores);
    bool are_finite = true;
    size_t at = 0;
    for (; at + kBlockValues <= count; at += kBlockValues, wire += kBlockBytes) {
      const float scale = scale_in<Format>(wire);
      are_finite &= std::isfinite(scale);
      for (size_t i = 0; i < kBlockValues; i += 8) {
        store(values + at + i, Codes::unpack(codes_at(wire, i), scale), streams);
      }
    }
    if (streams) _mm_sfence();
    return Portable::decode(wire, values + at, count - at, stores) && are_finite;
  }

  PDC_AVX2 static void add(const char* wire, float weight, float* totals, size_t count) {
    size_t at = 0;
    for (; at + kBlockValues <= count; at += kBlockValues, wire += kBlockBytes) {
      const float scale = scale_in<Format>(wire);
      for (size_t i = 0; i < kBlockValues; i += 8) {
        const __m256 part = weight * Codes::unpack(codes_at(wire, i), scale);
        _mm256_storeu_ps(totals + at + i, _mm256_loadu_ps(totals + at + i) + part);
      }
    }
    Portable::add(wire, weight, totals + at, count - at);
  }

 private:
  using Portable = PortableBlocks<Format>;
  using Codes = Avx2Codes<Format>;
  static constexpr size_t kBlockBytes = packed_bytes<Format>(kBlockValues);

  template <typename Byte>
  static Byte* codes_at(Byte* block, size_t index) {
    return block + kScaleBytes<Format> + index * Format::kBits / 8;
  }

  static bool can_stream(const float* to, Stores stores) {
    return stores == Stores::kStreamed && reinterpret_cast<uintptr_t>(to) % sizeof(__m256) == 0;
  }

  PDC_AVX2 static void store(float* to, __m256 values, bool streams) {
    streams ? _mm256_stream_ps(to, values) : _mm256_storeu_ps(to, values);
  }

  // Finds a block's scale from its values, sixteen at a time.
  class Measuring {
   public:
    PDC_AVX2 Measuring() {}

    PDC_AVX2 void add(__m256 low, __m256 high) {
      if constexpr (Format::kMeasure == Measure::kLargest) {
        largest_ = _mm256_max_epu32(largest_, _mm256_max_epu32(magnitudes(low), magnitudes(high)));
      } else if constexpr (Format::kMeasure == Measure::kMeanSquare) {
        squares_[0] += squared(_mm256_castps256_ps128(low));
        squares_[1] += squared(_mm256_extractf128_ps(low, 1));
        squares_[2] += squared(_mm256_castps256_ps128(high));
        squares_[3] += squared(_mm256_extractf128_ps(high, 1));
      }
    }

    PDC_AVX2 float scale() const {
      if constexpr (Format::kMeasure == Measure::kLargest) {
        __m128i most =
            _mm_max_epu32(_mm256_castsi256_si128(largest_), _mm256_extracti128_si256(largest_, 1));
        most = _mm_max_epu32(most, _mm_srli_si128(most, 8));
        most = _mm_max_epu32(most, _mm_srli_si128(most, 4));
        return Format::scale(bit_cast<float>(_mm_cvtsi128_si32(most)));
      } else if constexpr (Format::kMeasure == Measure::kMeanSquare) {
        const __m256d sums = (squares_[0] + squares_[2]) + (squares_[1] + squares_[3]);
        return Format::scale(((sums[0] + sums[2]) + (sums[1] + sums[3])) / kBlockValues);
      }
      return 1;
    }

   private:
    PDC_AVX2 static __m256i magnitudes(__m256 values) {
      return _mm256_castps_si256(_mm256_andnot_ps(_mm256_set1_ps(-0.0f), values));
    }
    PDC_AVX2 static __m256d squared(__m128 values) {
      return _mm256_cvtps_pd(values) * _mm256_cvtps_pd(values);
    }

    __m256i largest_ = {};
    __m256d squares_[4] = {};
  };

  // Each of the two loops asks for one input's later lines, so that memory never idles.
  template <bool kHasResidual>
  PDC_AVX2 static void encode_block(const float* values, Residual residual, char* wire,
                                    bool streams) {
    __m256 block[kBlockValues / 8];
    Measuring measuring;
    for (size_t line = 0; line < kBlockValues; line += 16) {
      if (kHasResidual) prefetch_ahead(residual.before + line);
      for (const size_t i : {line, line + 8}) {
        block[i / 8] = _mm256_loadu_ps(values + i);
        if (kHasResidual) block[i / 8] += residual.kept * _mm256_loadu_ps(residual.before + i);
      }
      measuring.add(block[line / 8], block[line / 8 + 1]);
    }
    const float scale = measuring.scale(), inverse_scale = 1 / scale;
    std::memcpy(wire, &scale, kScaleBytes<Format>);
    for (size_t line = 0; line < kBlockValues; line += 16) {
      prefetch_ahead(values + line);
      for (const size_t i : {line, line + 8}) {
        const __m256 sent = Codes::pack(block[i / 8], scale, inverse_scale, codes_at(wire, i));
        if (kHasResidual) store(residual.after + i, block[i / 8] - sent, streams);
      }
    }
  }
};

}  // namespace pdc
#endif
