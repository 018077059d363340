// Brings what is unsent into the units of a new loss scale.
#include <cfloat>

#include "core/algorithms/grad_all_reduce/grad_all_reduce.h"
#include "core/kernels/subnormals.h"

namespace pdc {
namespace {

// `state` is one copy of a worker's.
void rescale_codec_state(const std::vector<CodecSetup>& buckets, const Tensor& state,
                         double factor) {
  [[maybe_unused]] const NoSubnormals mode;
  // An infinite residual would make every later step overflow, however low the scale went.
  const auto rescale = [factor](float* begin, float* end) {
    std::transform(begin, end, begin, [factor](float value) -> float {
      return std::clamp<double>(value * factor, -FLT_MAX, FLT_MAX);
    });
  };
  float *const values = state.values<float>(), *done = values;
  for (const StatePiece& piece : codec_pieces(buckets, 0)) {
    if (piece.kind != std::string_view("factor")) continue;  // which has unit length
    rescale(done, values + piece.place);
    done = values + piece.place + piece.count;
  }
  rescale(done, values + state.count());
}

void rescale_residuals(Device& device, const Compressor::Setup& codecs, double factor) {
  const size_t count = codecs.state.count() / 2;
  device.on_host({codecs.steps}, [&](const Tensors& steps) {
    const Tensor copy = codecs.state.part(*steps[0].values<int64_t>() % 2 * count, count);
    device.on_host({copy}, [&](const Tensors& values) {
      rescale_codec_state(codecs.buckets, values[0], factor);
      return true;
    });
    return false;
  });
}

std::string rescaled(std::string sums, DType dtype, double factor) {
  [[maybe_unused]] const NoSubnormals mode;
  with_float_type(dtype, [&](auto type) {
    Wide<decltype(type)> sum;
    for (size_t at = 0; at < sums.size(); at += sizeof sum) {
      std::memcpy(&sum, &sums[at], sizeof sum);
      sum *= factor;
      std::memcpy(&sums[at], &sum, sizeof sum);
    }
  });
  return sums;
}

}  // namespace

// The unit is the scale that sums and residuals are in, or at first 0.
void GradAllReduce::follow_loss_scale(Operands& scale_and_unit) {
  double factor = 1;
  device_.on_host(scale_and_unit.all(), [&](const Tensors& values) {
    const double now = scalar_in(values.at(0)), before = scalar_in(values.at(1));
    // No gradient of any use comes of such a scale, and there would be no way back from it.
    if (now == before || now == 0 || !std::isfinite(now)) return false;
    if (before != 0) factor = now / before;
    set_scalar(values[1], now);
    return true;
  });
  if (factor == 1) return;
  // Our own update gives the codec gradients that have been unscaled.
  if (compressor_ && compressor_->setup().state.bytes > 0 && !has_own_update()) {
    rescale_residuals(device_, compressor_->setup(), factor);
  }
  if ((steps_.count() - 1) % accumulate_steps_ == 0) return;
  change_sums([&](int bucket) { return rescaled(sums(bucket), buckets_[bucket].dtype, factor); });
}

}  // namespace pdc
