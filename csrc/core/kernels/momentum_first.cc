#include "core/kernels/momentum_first.h"

#include <numeric>

#include "core/kernels/subnormals.h"

namespace pdc {
namespace {

using Kind = MomentumRule::Kind;

template <typename T>
class ParameterUpdate {
 public:
  ParameterUpdate(const MomentumRule& rule, const Tensor& gradient, const Tensor* operands,
                  int replicas)
      : rule_(rule),
        operands_(operands),
        replicas_(replicas),
        count_(gradient.count()),
        sent_(gradient.values<T>()) {
    rule.require_fit(gradient, operands);
  }

  void add_velocity(bool is_first) const {
    const T momentum = rule_.kind == Kind::kMomentum || is_first ? rule_.momentum : 0;
    const T decay = rule_.decay, *parameter = operand(0), *velocity = operand(1);
    T* const sent = sent_;
    if (decay != 0) for_each([=](size_t i) { sent[i] += decay * parameter[i]; });
    if (momentum != 0) for_each([=](size_t i) { sent[i] += momentum * velocity[i]; });
  }

  void descend(T rate) const {
    T *parameter = operand(0), *velocity = operand(1), *mean = sent_;
    if (rule_.kind == Kind::kMomentum) {
      for_each([=](size_t i) { parameter[i] -= rate * (velocity[i] = mean[i]); });
    } else {
      for_each([=](size_t i) { parameter[i] -= rate * mean[i]; });
    }
  }

  double mean_second() const {
    const T* const second = operand(2);
    double lanes[8] = {};
    size_t i = 0;
    for (; i + 8 <= count_; i += 8) {
      for (size_t lane = 0; lane < 8; ++lane) lanes[lane] += second[i + lane];
    }
    const double sum = std::accumulate(second + i, second + count_, 0.0);
    return std::accumulate(lanes, lanes + 8, sum) / count_;
  }

  bool is_stale(double mean_second) const {
    const FrozenAdam<T> adam = frozen(mean_second);
    const StaleSample sample(count_);
    size_t at_limit = 0;
    for (size_t i = 0; i < count_; i += sample.stride) {
      at_limit += adam.was_at_limit(operand(1)[i], operand(2)[i]);
    }
    return sample.is_stale(at_limit);
  }

  void refresh(const Refresh& how, double mean_second) const {
    T *second = operand(2), *mean = sent_;
    double squares = 0;
    for_each([&](size_t i) { squares += static_cast<double>(mean[i]) * mean[i]; });
    for_each([=, adam = frozen(mean_second), mean_square = squares / count_](size_t i) {
      second[i] = adam.refreshed(second[i], mean[i], how, mean_square);
    });
  }

  void make_adam_step(double mean_second) const {
    const T *first = operand(1), *second = operand(2);
    T* const sent = sent_;
    for_each([=, adam = frozen(mean_second)](size_t i) {
      sent[i] = adam.step_to_send(sent[i], first[i], second[i]);
    });
  }

  void take_adam_step(double rate, double mean_second) const {
    const double power = scalar_in(operands_[3]);
    const T kept = 1 - rate * rule_.decay, length = rate / (1 - power), *second = operand(2);
    T *parameter = operand(0), *first = operand(1), *mean = sent_;
    for_each([=, adam = frozen(mean_second)](size_t i) {
      adam.take(mean[i], second[i], kept, length, first[i], parameter[i]);
    });
    set_scalar(operands_[3], power * rule_.momentum);
  }

 private:
  T* operand(size_t index) const { return operands_[index].template values<T>(); }

  template <typename Body>
  void for_each(Body body) const {
    for (size_t i = 0, count = count_; i < count; ++i) body(i);
  }

  FrozenAdam<T> frozen(double mean_second) const {
    return {rule_.momentum,          rule_.beta2, rule_.epsilon,
            scalar_in(operands_[4]), mean_second, replicas_};
  }

  const MomentumRule& rule_;
  const Tensor* const operands_;
  const int replicas_;
  const size_t count_;
  T* const sent_;
};

class CpuMomentumKernel : public MomentumKernel {
  // Calls visit(number, update) for each parameter.
  template <typename Visit>
  void for_each(const Tensors& gradients, const Tensors& operands, Visit visit) const {
    [[maybe_unused]] const NoSubnormals mode;
    const Tensor* own = operands.data();
    for (size_t i = 0; i < rules_.size(); own += rules_[i++].operands()) {
      if (gradients[i].bytes == 0) continue;
      gradients[i].dtype == DType::kFloat64
          ? visit(i, ParameterUpdate<double>(rules_[i], gradients[i], own, replicas_))
          : visit(i, ParameterUpdate<float>(rules_[i], gradients[i], own, replicas_));
    }
  }

 public:
  CpuMomentumKernel(std::vector<MomentumRule> rules, int replicas)
      : rules_(std::move(rules)), replicas_(replicas), mean_seconds_(rules_.size()) {}

  std::vector<char> find_stale(const Tensors& gradients, const Tensors& operands) override {
    std::vector<char> is_stale(rules_.size());
    for_each(gradients, operands, [&](size_t i, const auto& update) {
      is_stale[i] = update.is_stale(mean_seconds_[i] = update.mean_second());
    });
    return is_stale;
  }

  void refresh(const std::vector<Refresh>& refreshes, const Tensors& gradients,
               const Tensors& operands) override {
    std::vector<const Refresh*> by_tensor(rules_.size());
    for (const Refresh& each : refreshes) by_tensor[each.tensor] = &each;
    for_each(gradients, operands, [&](size_t i, const auto& update) {
      if (!by_tensor[i]) return;
      update.refresh(*by_tensor[i], mean_seconds_[i]);
      mean_seconds_[i] = update.mean_second();
    });
  }

  void prepare(const Tensors& gradients, const Tensors& operands, const Tensor& steps,
               int64_t warmup_steps) override {
    for_each(gradients, operands, [&](size_t i, const auto& update) {
      rules_[i].kind == Kind::kFrozenAdam
          ? update.make_adam_step(mean_seconds_[i])
          : update.add_velocity(*steps.values<int64_t>() == warmup_steps);
    });
  }

  void apply(const Tensors& means, const Tensors& operands) override {
    const size_t first_rate = rules_.size() * rules_.front().operands();
    for_each(means, operands, [&](size_t i, const auto& update) {
      const double rate = scalar_in(operands.at(first_rate + rules_[i].rate));
      rules_[i].kind == Kind::kFrozenAdam ? update.take_adam_step(rate, mean_seconds_[i])
                                          : update.descend(rate);
    });
  }

 private:
  const std::vector<MomentumRule> rules_;
  const int replicas_;
  std::vector<double> mean_seconds_;  // of Adam, from find_stale() to apply()
};

}  // namespace

std::unique_ptr<MomentumKernel> make_cpu_momentum_kernel(std::vector<MomentumRule> rules,
                                                         int replicas) {
  return std::make_unique<CpuMomentumKernel>(std::move(rules), replicas);
}

}  // namespace pdc
