#include "core/training/refresh.h"

namespace pdc {
namespace {

// It leaves a 21st of float32's traffic. A prime, so as not to keep meeting one part of a cycle in
// the data.
constexpr int64_t kLongestGap = 83;
// The steps that the gradient of a stale tensor stands for.
constexpr int64_t kStaleSpan = 10;

// The steps since the schedule's last refresh if it has one in this step, or 0. Gaps double at
// first, because a short warm-up has seen little.
int64_t scheduled_span(int64_t step, int64_t freeze_step) {
  int64_t last = std::max<int64_t>(freeze_step, 1);
  while (last < kLongestGap && 2 * last < step) last *= 2;
  if (last < kLongestGap) return step == 2 * last ? last : 0;
  return (step - last) % kLongestGap == 0 ? kLongestGap : 0;
}

// std::pow may round differently from one host's C library to another's.
double whole_power(double base, int64_t exponent) {
  double power = 1;
  for (; exponent > 0; exponent /= 2, base *= base) {
    if (exponent % 2) power *= base;
  }
  return power;
}

}  // namespace

std::vector<Refresh> refreshes_due(const std::vector<UpdateRule>& rules,
                                   const std::vector<char>& is_stale, UpdateCount count) {
  const int64_t step = count.steps + 1, scheduled = scheduled_span(step, count.warmup_steps);
  std::vector<Refresh> refreshes;
  for (size_t i = 0; i < rules.size(); ++i) {
    const int64_t span = is_stale[i] ? std::min(kStaleSpan, step) : scheduled;
    if (span == 0) continue;
    const double beta2 = rules[i].beta2;
    const double weight = (1 - whole_power(beta2, span)) / (1 - whole_power(beta2, step));
    refreshes.push_back({i, weight, is_stale[i] != 0});
  }
  return refreshes;
}

std::vector<Tensor> tensors_to_refresh(const std::vector<Refresh>& refreshes,
                                       const std::vector<Tensor>& all) {
  std::vector<Tensor> tensors;
  for (const Refresh& each : refreshes) tensors.push_back(all[each.tensor]);
  return tensors;
}

}  // namespace pdc
