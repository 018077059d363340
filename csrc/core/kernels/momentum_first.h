// Updates in which the momentum is taken before the codec. No mean gradient exists then, so after
// the warm-up these stand in for the program's own optimizer ops, on the same variables.
#pragma once

#include "core/base/tensor.h"
#include "core/kernels/frozen_adam.h"

namespace pdc {

// How one parameter is updated. `mean` is what the codec makes of the mean over replicas.
struct MomentumRule {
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

  size_t operands() const { return kind == Kind::kFrozenAdam ? 5 : 2; }
  void require_fit(const Tensor& gradient, const Tensor* given) const {
    for (size_t i = 0; i < std::min<size_t>(operands(), 3); ++i) {
      require_declared_size(given[i].bytes == gradient.bytes && given[i].dtype == gradient.dtype);
    }
  }
};

// For one bucket. `operands` has for each parameter: itself, its first moment, and with Adam the
// second moment and the two powers of beta. After those, apply() needs the learning rates.
class MomentumKernel {
 public:
  virtual ~MomentumKernel() = default;

  // With Adam, each step begins with this. The result has an entry for each parameter.
  virtual std::vector<char> find_stale(const Tensors& gradients, const Tensors& operands) = 0;
  // The gradients that it names have been replaced by their exact mean over replicas.
  virtual void refresh(const std::vector<Refresh>& refreshes, const Tensors& gradients,
                       const Tensors& operands) = 0;
  // Turns this replica's gradients into what is to be sent. `steps` counts the updates so far.
  virtual void prepare(const Tensors& gradients, const Tensors& operands, const Tensor& steps,
                       int64_t warmup_steps) = 0;
  virtual void apply(const Tensors& means, const Tensors& operands) = 0;

  // Lets a device bring to the host what find_stale() will return, while waiting costs least.
  virtual void look_ahead() {}
  // A checkpoint has been loaded over the moments.
  virtual void forget() {}
};

std::unique_ptr<MomentumKernel> make_cpu_momentum_kernel(std::vector<MomentumRule> rules,
                                                         int replicas);

}  // namespace pdc
