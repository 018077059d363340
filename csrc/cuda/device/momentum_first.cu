#include "cuda/device/device.h"
#include "cuda/kernels/momentum_first.h"
#include "cuda/kernels/sums.h"

namespace pdc::gpu {
namespace {

// Which tensors are stale is found on the device, at the end of the update before.
class GpuMomentumKernel : public MomentumKernel {
 public:
  GpuMomentumKernel(CommStream& comm, std::vector<MomentumRule> rules)
      : comm_(comm),
        rules_(std::move(rules)),
        sums_(stream(), rules_.size()),
        squares_(stream(), rules_.size()),
        verdicts_(stream(), rules_.size()) {}

  std::vector<char> find_stale(const Tensors& gradients, const Tensors& operands) override {
    if (!is_stale_.empty()) return is_stale_;
    add_up_seconds(operands);
    judge(steps_of(gradients, operands));
    look_ahead();
    return is_stale_;
  }

  void refresh(const std::vector<Refresh>& refreshes, const Tensors& gradients,
               const Tensors& operands) override {
    const std::vector<MomentumStep> all = steps_of(gradients, operands);
    Tensors means;
    std::vector<RefreshStep> steps;
    for (const Refresh& each : refreshes) {
      steps.push_back({all[each.tensor], each, squares_.data() + means.size()});
      means.push_back(gradients[each.tensor]);
    }
    add_up_seconds(operands);
    add_up(stream(), Term::kSquare, means, scratch_, squares_.data());
    refresh_seconds(stream(), steps);
  }

  void prepare(const Tensors& gradients, const Tensors& operands, const Tensor& steps,
               int64_t warmup_steps) override {
    const std::vector<MomentumStep> all = steps_of(gradients, operands);
    if (is_adam()) add_up_seconds(operands);
    prepare_momentum_steps(stream(), all, steps.values<int64_t>(), warmup_steps);
  }

  void apply(const Tensors& means, const Tensors& operands) override {
    std::vector<MomentumStep> steps = steps_of(means, operands);
    const size_t each = rules_.front().operands();
    std::vector<std::pair<Tensor, double>> powers;
    for (size_t i = 0; i < steps.size(); ++i) {
      steps[i].rate = Scalar::of(operands.at(rules_.size() * each + rules_[i].rate));
      if (is_adam() && steps[i].count > 0)
        powers.emplace_back(operands[i * each + 3], rules_[i].momentum);
    }
    take_momentum_steps(stream(), steps);
    if (is_adam()) judge(steps);
    scale_scalars(stream(), powers);
  }

  void look_ahead() override {
    if (!std::exchange(has_new_verdicts_, false)) return;
    comm_.on_host({tensor_over(comm_, verdicts_.data(), verdicts_.size())},
                  [&](const Tensors& host) {
                    is_stale_.assign(host[0].data, host[0].data + host[0].bytes);
                    return false;
                  });
  }

  void forget() override {
    has_new_verdicts_ = false;
    is_stale_.clear();
  }

 private:
  cudaStream_t stream() const { return comm_.compute_stream(); }
  bool is_adam() const { return rules_.front().kind == MomentumRule::Kind::kFrozenAdam; }

  void add_up_seconds(const Tensors& operands) {
    Tensors seconds;
    for (size_t i = 0; i < rules_.size(); ++i)
      seconds.push_back(operands.at(i * rules_[i].operands() + 2));
    comm_.require_on_device(seconds);
    add_up(stream(), Term::kValue, seconds, scratch_, sums_.data());
  }

  void judge(const std::vector<MomentumStep>& steps) {
    gpu::find_stale(stream(), steps);
    has_new_verdicts_ = true;
  }

  std::vector<MomentumStep> steps_of(const Tensors& sent, const Tensors& operands) const {
    std::vector<MomentumStep> steps(rules_.size());
    const Tensor* own = operands.data();
    for (size_t i = 0; i < rules_.size(); own += rules_[i++].operands()) {
      if (sent[i].bytes > 0) rules_[i].require_fit(sent[i], own);
      comm_.require_on_device({sent[i], own[0], own[1]});
      MomentumStep& step = steps[i] = {
          sent[i].dtype,       rules_[i],       sent[i].data,     own[0].data,
          own[1].data,         sent[i].count(), sums_.data() + i, comm_.host().replicas(),
          verdicts_.data() + i};
      if (!is_adam()) continue;
      step.second = own[2].data;
      step.first_power = Scalar::of(own[3]);
      step.second_power = Scalar::of(own[4]);
    }
    return steps;
  }

  CommStream& comm_;
  const std::vector<MomentumRule> rules_;
  Array<double> sums_;     // of each second moment, from prepare() to apply()
  Array<double> squares_;  // of each gradient in a refresh
  Array<char> verdicts_;
  bool has_new_verdicts_ = false;
  std::vector<char> is_stale_;  // empty while it is not known
  Scratch scratch_;
};

}  // namespace

std::unique_ptr<MomentumKernel> make_momentum_kernel(CommStream& comm,
                                                     std::vector<MomentumRule> rules) {
  return std::make_unique<GpuMomentumKernel>(comm, std::move(rules));
}

}  // namespace pdc::gpu
