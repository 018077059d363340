#include "cuda/training/own_update.h"

namespace pdc::gpu {

void OwnUpdate::add_up_seconds(const std::vector<Tensor>& operands) {
  std::vector<Tensor> seconds;
  for (size_t i = 0; i < rules_.size(); ++i)
    seconds.push_back(operands.at(i * rules_[i].operands() + 2));
  staging_.require_on_device(seconds);
  add_up(fabric_.stream(), Term::kValue, seconds, scratch_, sums_.data());
}

void OwnUpdate::judge(const std::vector<OwnStep>& steps) {
  find_stale(fabric_.stream(), steps);
  has_new_verdicts_ = true;
}

void OwnUpdate::fetch_verdicts() {
  if (!std::exchange(has_new_verdicts_, false)) return;
  staging_.on_host({staging_.over(verdicts_.data(), verdicts_.size())},
                   [&](const std::vector<Tensor>& host) {
                     is_stale_.assign(host[0].data, host[0].data + host[0].bytes);
                     return false;
                   });
}

void OwnUpdate::forget_verdicts() {
  has_new_verdicts_ = false;
  is_stale_.clear();
}

void OwnUpdate::refresh(const std::vector<Tensor>& gradients, const std::vector<Tensor>& operands,
                        UpdateCount count, const pdc::OwnUpdate::Average& average) {
  if (!is_adam()) return;
  staging_.require_on_device(gradients);
  if (is_stale_.empty()) {
    fabric_.follow_compute();
    add_up_seconds(operands);
    judge(steps_of(gradients, operands));
    fetch_verdicts();
  }
  const std::vector<Refresh> refreshes = refreshes_due(rules_, is_stale_, count);
  if (refreshes.empty()) return;
  const std::vector<OwnStep> all = steps_of(gradients, operands);
  const std::vector<Tensor> means = tensors_to_refresh(refreshes, gradients);
  average(means);
  add_up_seconds(operands);
  add_up(fabric_.stream(), Term::kSquare, means, scratch_, squares_.data());
  std::vector<RefreshStep> steps;
  for (const Refresh& each : refreshes) {
    steps.push_back({all[each.tensor], each, squares_.data() + steps.size()});
  }
  refresh_seconds(fabric_.stream(), steps);
}

std::vector<OwnStep> OwnUpdate::steps_of(const std::vector<Tensor>& sent,
                                         const std::vector<Tensor>& operands) const {
  std::vector<OwnStep> steps;
  const Tensor* own = operands.data();
  for (size_t i = 0; i < rules_.size(); own += rules_[i++].operands()) {
    if (sent[i].bytes > 0) rules_[i].require_fit(sent[i], own);
    staging_.require_on_device({own[0], own[1]});
    OwnStep& step = steps.emplace_back(OwnStep{sent[i].dtype,
                                               rules_[i],
                                               sent[i].data,
                                               own[0].data,
                                               own[1].data,
                                               nullptr,
                                               sent[i].count(),
                                               {},
                                               {},
                                               {},
                                               sums_.data() + i,
                                               fabric_.seat().replicas(),
                                               verdicts_.data() + i});
    if (!is_adam()) continue;
    step.second = own[2].data;
    step.first_power = Scalar::of(own[3]);
    step.second_power = Scalar::of(own[4]);
  }
  return steps;
}

void OwnUpdate::prepare(const std::vector<Tensor>& gradients, const std::vector<Tensor>& operands,
                        const Compressor& compressor) {
  const std::vector<OwnStep> steps = steps_of(gradients, operands);
  if (is_adam()) add_up_seconds(operands);
  prepare_own_steps(fabric_.stream(), steps, compressor.steps(), compressor.warmup_steps());
}

void OwnUpdate::apply(const std::vector<Tensor>& means, const std::vector<Tensor>& operands) {
  std::vector<OwnStep> steps = steps_of(means, operands);
  const size_t each = rules_.front().operands();
  std::vector<std::pair<Tensor, double>> powers;
  for (size_t i = 0; i < steps.size(); ++i) {
    steps[i].rate = Scalar::of(operands.at(rules_.size() * each + rules_[i].rate));
    if (is_adam() && steps[i].count > 0)
      powers.emplace_back(operands[i * each + 3], rules_[i].momentum);
  }
  take_own_steps(fabric_.stream(), steps);
  if (is_adam()) judge(steps);
  scale_scalars(fabric_.stream(), powers);
}

}  // namespace pdc::gpu
