#include "core/training/rescaling.h"

#include <cfloat>

#include "core/kernels/subnormals.h"

namespace pdc {

void rescale_codec_state(const std::vector<CodecSetup>& buckets, const Tensor& state,
                         double factor) {
  [[maybe_unused]] const NoSubnormals mode;
  // An infinite residual would make every later step overflow, however low the scale went.
  const auto rescale = [factor](float* begin, float* end) {
    std::transform(begin, end, begin, [factor](float value) -> float {
      return std::clamp<double>(value * factor, -FLT_MAX, FLT_MAX);
    });
  };
  float* bucket = state.values<float>();
  for (const CodecSetup& setup : buckets) {
    const std::unique_ptr<Codec> codec = make_codec(setup);
    float* done = bucket;
    for (const StatePiece& piece : codec->pieces(0)) {
      if (piece.kind != std::string_view("factor")) continue;  // which has unit length
      rescale(done, bucket + piece.place);
      done = bucket + piece.place + piece.count;
    }
    rescale(done, bucket += codec->state_size());
  }
}

void rescale_sums(std::string& sums, DType dtype, double factor) {
  [[maybe_unused]] const NoSubnormals mode;
  with_float_type(dtype, [&](auto type) {
    Wide<decltype(type)> sum;
    for (size_t at = 0; at < sums.size(); at += sizeof sum) {
      std::memcpy(&sum, &sums[at], sizeof sum);
      sum *= factor;
      std::memcpy(&sums[at], &sum, sizeof sum);
    }
  });
}

}  // namespace pdc
