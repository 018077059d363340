// Updates in which the momentum is taken before the codec. No mean gradient exists then, so after
// the warm-up these stand in for the program's own optimizer ops, on the same variables.
#pragma once

#include <functional>
#include <vector>

#include "core/training/tensor.h"

namespace pdc {

// How one parameter is updated. `mean` is what the codec makes of the mean over replicas.
struct UpdateRule {
  enum class Kind {
    // velocity = mean(momentum * velocity + gradient); parameter -= rate * velocity
    kMomentum,
    // The codec keeps a velocity for each worker, which starts as the optimizer's.
    // parameter -= rate * mean(gradient)
    kCodecMomentum,
    // 1-bit Adam (Tang et al., 2021), but what is compressed is the step, which is bounded, and
    // the second moment is refreshed at times. docs/compression.md has the formulas.
    kFrozenAdam,
  };

  Kind kind;
  float momentum;
  float beta2, epsilon;
  float decay;  // Momentum adds this much of the parameter to the gradient; AdamW shrinks by it
  size_t rate;  // which of its bucket's learning rates

  // The momentum already carries a step's error into the next. With all of the residual on top, the
  // steps oscillate where Adam's would not; with only `momentum` of it, idle values would drift.
  float kept_residual() const { return kind == Kind::kFrozenAdam ? (1 + momentum) / 2 : 1; }
  size_t operands() const { return kind == Kind::kFrozenAdam ? 5 : 2; }
  void require_fit(const Tensor& gradient, const Tensor* given) const {
    for (size_t i = 0; i < std::min<size_t>(operands(), 3); ++i) {
      require_declared_size(given[i].bytes == gradient.bytes && given[i].dtype == gradient.dtype);
    }
  }
};

// The updates that have counted so far, and how many of the first are the optimizer's own.
struct UpdateCount {
  int64_t steps, warmup_steps;
};

// For one bucket. `operands` has for each parameter: itself, its first moment, and with Adam the
// second moment and the two powers of beta. After those, apply() needs the learning rates.
class OwnUpdate {
 public:
  // Replaces the tensors by their exact mean over replicas.
  using Average = std::function<void(const std::vector<Tensor>&)>;

  OwnUpdate(std::vector<UpdateRule> rules, int replicas)
      : rules_(std::move(rules)), replicas_(replicas), mean_seconds_(rules_.size()) {}

  // Turns this replica's gradients into what is to be sent. Only a refresh calls `average`.
  void prepare(const std::vector<Tensor>& gradients, const std::vector<Tensor>& operands,
               UpdateCount count, const Average& average);
  void apply(const std::vector<Tensor>& means, const std::vector<Tensor>& operands) const;

 private:
  // Calls visit(number, update) for each parameter.
  template <typename Visit>
  void for_each(const std::vector<Tensor>& gradients, const std::vector<Tensor>& operands,
                Visit visit) const;
  void refresh(const std::vector<Tensor>& gradients, const std::vector<Tensor>& operands,
               UpdateCount count, const Average& average);

  const std::vector<UpdateRule> rules_;
  const int replicas_;
  std::vector<double> mean_seconds_;  // of Adam, from prepare() to apply()
};

}  // namespace pdc
