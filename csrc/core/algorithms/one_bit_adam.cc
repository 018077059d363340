// 1-bit Adam, and when it refreshes its second moments. That follows from the count of steps and
// from the optimizer's own state, so all replicas decide alike without asking, as a resumed job
// does.
#include "core/algorithms/grad_all_reduce/momentum_first.h"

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

class OneBitAdam : public MomentumFirst {
 public:
  using MomentumFirst::MomentumFirst;

 private:
  void before_sending(int bucket, Update& update, const Tensors& operands) override {
    const std::vector<char> is_stale = update.kernel->find_stale(update.gradients, operands);
    const int64_t step = compressor_->steps() + 1;
    const int64_t scheduled = scheduled_span(step, compressor_->setup().warmup_steps);
    std::vector<Refresh> refreshes;
    Tensors exact;
    for (size_t i = 0; i < is_stale.size(); ++i) {
      const int64_t span = is_stale[i] ? std::min(kStaleSpan, step) : scheduled;
      if (span == 0) continue;
      const double beta2 = update.rules[i].beta2;
      const double weight = (1 - whole_power(beta2, span)) / (1 - whole_power(beta2, step));
      refreshes.push_back({i, weight, is_stale[i] != 0});
      exact.push_back(update.gradients[i]);
    }
    if (refreshes.empty()) return;
    const Call call = call_for(Call::Kind::kAllReduce, bucket);
    group_.wait(group_.all_reduce(call, std::move(exact), Group::Waiting::kSoon));
    update.kernel->refresh(refreshes, update.gradients, operands);
  }
};

[[maybe_unused]] const bool kHasOneBitAdam = add_algorithm<OneBitAdam>("one_bit_adam");

}  // namespace
}  // namespace pdc
