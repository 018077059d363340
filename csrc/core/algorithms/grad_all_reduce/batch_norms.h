#pragma once

#include "core/kernels/channels.h"
#include "core/replica/replica.h"

namespace pdc {

// BatchNorm over all replicas. Two of these ops stand around each of the framework's own, which
// stay in the program, so that a copy of it without ours is still right for inference.
class BatchNorms {
 public:
  BatchNorms(HostGroup& host, Steps& steps, const Spec& layers);

  // Takes x and the running mean and variance. It puts the batch's in their place, and the
  // framework's op normalises by those.
  void start(Operands& operands, int layer);
  // First takes the same two, which it updates, and the mean and inverse deviation for the backward
  // pass.
  void finish(Operands& operands, int layer);
  // Takes x, the result's gradient, and any scale. `sends` if x needs a gradient.
  void start_gradient(Operands& operands, int layer, bool sends);
  // The framework's op has gone by this replica's sums alone. This takes x, and corrects the
  // gradients of x, the scale and the bias: those of the three whose bits `present` has.
  void finish_gradient(Operands& operands, int layer, int present);

 private:
  using Values = std::vector<double>;  // by channel
  struct Layer {
    float momentum, epsilon;
    bool has_channels_last;
    Channels channels = {};
    double count = 0;  // of each channel's values, on all replicas
    Values mean = {}, variance = {}, running_mean = {}, running_variance = {};
    Values inverse = {}, scale = {};
    Values own_sums = {};  // of the gradient, and then of its product with the normalised x
    std::shared_ptr<Values> sums = {};
    Team::Ticket ticket = 0;
  };

  Call call_for(int layer) const;
  void gather_statistics(Layer& layer, const Tensor& x, const Call& call);

  HostGroup& host_;
  Steps& steps_;
  std::vector<Layer> layers_;
};

}  // namespace pdc
