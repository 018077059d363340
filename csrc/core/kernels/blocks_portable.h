// The reference for the vectorised block kernels, which also leave a short last block to it.
#pragma once

#include "core/kernels/blocks.h"

namespace pdc {

template <typename Format>
class PortableBlocks {
 public:
  static void encode(const float* values, Residual residual, char* wire, size_t count, Stores) {
    for (size_t at = 0; at < count; at += kBlockValues) {
      encode_block(values + at, residual.from(at), wire + packed_bytes<Format>(at),
                   std::min(kBlockValues, count - at));
    }
  }

  static bool decode(const char* wire, float* values, size_t count, Stores) {
    return for_each(wire, count, [=](size_t at, float value) { values[at] = value; });
  }

  static void add(const char* wire, float weight, float* totals, size_t count) {
    for_each(wire, count, [=](size_t at, float value) { totals[at] += weight * value; });
  }

 private:
  static float scale_of(const float* block, size_t count) {
    if constexpr (Format::kMeasure == Measure::kLargest) {
      uint32_t largest = 0;
      for (size_t i = 0; i < count; ++i) largest = std::max(largest, magnitude_bits(block[i]));
      return Format::scale(bit_cast<float>(largest));
    } else if constexpr (Format::kMeasure == Measure::kMeanSquare) {
      double squares[16] = {};  // by lane and then in halves, so that it rounds as vectors do
      for (size_t i = 0; i < count; ++i)
        squares[i % 16] += static_cast<double>(block[i]) * block[i];
      for (size_t half = 8; half > 0; half /= 2) {
        for (size_t i = 0; i < half; ++i) squares[i] += squares[i + half];
      }
      return Format::scale(squares[0] / count);
    }
    return 1;
  }

  static void encode_block(const float* values, Residual residual, char* wire, size_t count) {
    float block[kBlockValues];
    for (size_t i = 0; i < count; ++i) {
      block[i] = residual.after ? values[i] + residual.kept * residual.before[i] : values[i];
    }
    const float scale = scale_of(block, count), inverse_scale = 1 / scale;
    std::fill_n(wire, packed_bytes<Format>(count), 0);
    std::memcpy(wire, &scale, kScaleBytes<Format>);
    char* const codes = wire + kScaleBytes<Format>;
    for (size_t i = 0; i < count; ++i) {
      const int code = Format::code(block[i], inverse_scale);
      if constexpr (Format::kBits == 1) {
        codes[i / 8] |= code << (7 - i % 8);
      } else {
        std::memcpy(codes + i * Format::kBits / 8, &code, Format::kBits / 8);  // low bytes first
      }
      if (residual.after) residual.after[i] = block[i] - Format::value(code, scale);
    }
  }

  template <typename Visit>
  static bool for_each(const char* wire, size_t count, Visit visit) {
    bool are_finite = true;
    for (size_t at = 0; at < count; at += kBlockValues) {
      const char* const block = wire + packed_bytes<Format>(at);
      const char* const codes = block + kScaleBytes<Format>;
      const float scale = scale_in<Format>(block);
      are_finite &= std::isfinite(scale);
      for (size_t i = 0; i < std::min(kBlockValues, count - at); ++i) {
        int code = 0;
        if constexpr (Format::kBits == 1) {
          code = codes[i / 8] >> (7 - i % 8) & 1;
        } else {
          std::memcpy(&code, codes + i * Format::kBits / 8, Format::kBits / 8);
        }
        visit(at + i, Format::value(code, scale));
      }
    }
    return are_finite;
  }
};

}  // namespace pdc
