// What 1-bit Adam computes of each value of one tensor. docs/compression.md has the formulas.
#pragma once

#include <algorithm>
#include <cmath>

#include "core/kernels/block_formats.h"

namespace pdc {

// How one tensor's second moments take in the exact mean of a step's gradients.
struct Refresh {
  size_t tensor;
  double weight;  // of all the steps that this one stands for
  bool is_stale;  // or else the schedule has asked for it
};

// The values of a tensor that tell whether it is stale. All of a block have steps of one size.
struct StaleSample {
  static constexpr size_t kMost = 256;

  size_t stride, size;

  PDC_SHARED explicit StaleSample(size_t count)
      : stride((count / (kMost * kBlockValues) + 1) * kBlockValues),
        size((count + stride - 1) / stride) {}

  PDC_SHARED bool is_stale(size_t at_limit) const { return 2 * at_limit > size; }
};

template <typename T>
class FrozenAdam {
 public:
  // `power` is of beta2. The optimizer has left it ready for the next step, which never came.
  PDC_SHARED FrozenAdam(float beta1, float beta2, float epsilon, double power, double mean_second,
                        int replicas)
      : momentum_(beta1), epsilon_(epsilon) {
    const double bias = beta2 > 0 ? 1 - power / beta2 : 1, factor = bias > 0 ? 1 / bias : 1;
    unbiasing_ = factor;
    mean_square_ = mean_second * factor;
    floor_ = kFloor * std::sqrt(mean_square_);
    // The noise in one replica's gradient is that much greater than in the mean.
    largest_own_ = kLargestOwn * std::sqrt(static_cast<double>(replicas));
  }

  PDC_SHARED T step_to_send(T gradient, T first, T second) const {
    const T by = divisor(second);
    // Times zero, so that a gradient which is not finite is still noticed.
    const T bounded = within(largest_own_ * by, gradient) + 0 * gradient;
    return (momentum_ * first + (1 - momentum_) * bounded) / by;
  }

  PDC_SHARED void take(T mean, T second, T kept, T length, T& first, T& parameter) const {
    const T step = within(kLongestStep, mean);
    first = step * divisor(second);
    parameter = kept * parameter - length * step;
  }

  // Of the last step. The limit is a power of two, so the answer rests on the decoded bits alone,
  // even where processors have rounded the second moments differently in the warm-up.
  PDC_SHARED bool was_at_limit(T first, T second) const {
    return std::abs(first) >= static_cast<T>(kLongestStep) * divisor(second);
  }

  // `mean_square` is that of the tensor's gradient.
  PDC_SHARED T refreshed(T second, T gradient, const Refresh& refresh, double mean_square) const {
    const double own = refresh.weight < kMostOwnWeight ? refresh.weight : kMostOwnWeight;
    const double shrinking = mean_square < mean_square_ ? mean_square / mean_square_ : 1;
    const T kept = 1 - refresh.weight + (refresh.weight - own) * shrinking;
    const T sample = refresh.is_stale ? gradient : within(kOutlier * divisor(second), gradient);
    return kept * second + static_cast<T>(own / unbiasing_) * sample * sample;
  }

 private:
  // In learning rates. Adam's own steps are up to about 1 while its moments fit the gradients.
  static constexpr double kLongestStep = 2;
  // Of the root mean square of the tensor's divisors.
  static constexpr double kFloor = 0.1;
  // In divisors. Without the first, a jump would leave a residual that takes many steps to send.
  // Without the second, one odd batch could count for all the steps since the last refresh.
  static constexpr double kLargestOwn = 16, kOutlier = 10;
  // One gradient says little about one value, so the rest of the weight goes by the whole tensor.
  static constexpr double kMostOwnWeight = 0.25;

  // NaN stays NaN.
  PDC_SHARED static T within(T limit, T value) { return std::min(std::max(value, -limit), limit); }

  PDC_SHARED T divisor(T second) const {
    return std::max(std::sqrt(unbiasing_ * second), floor_) + epsilon_;
  }

  T momentum_, epsilon_, unbiasing_, floor_, largest_own_;
  double mean_square_;
};

}  // namespace pdc
