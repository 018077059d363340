#pragma once

#include "cuda/kernels/own_update.h"
#include "cuda/kernels/sums.h"
#include "cuda/training/compressor.h"

namespace pdc::gpu {

// As core's, with the same operands.
class OwnUpdate {
 public:
  OwnUpdate(Fabric& fabric, Staging& staging, std::vector<UpdateRule> rules)
      : fabric_(fabric),
        staging_(staging),
        rules_(std::move(rules)),
        sums_(fabric.stream(), rules_.size()),
        squares_(fabric.stream(), rules_.size()),
        verdicts_(fabric.stream(), rules_.size()) {}

  // Which tensors are stale is found on the device at the end of an update. This brings it to the
  // host when the next step begins, where waiting holds up no backward pass.
  void fetch_verdicts();
  // A checkpoint has been loaded over the moments.
  void forget_verdicts();
  // Before the transfer that prepare() is part of. Only a refresh calls `average`.
  void refresh(const std::vector<Tensor>& gradients, const std::vector<Tensor>& operands,
               UpdateCount count, const pdc::OwnUpdate::Average& average);
  void prepare(const std::vector<Tensor>& gradients, const std::vector<Tensor>& operands,
               const Compressor& compressor);
  void apply(const std::vector<Tensor>& means, const std::vector<Tensor>& operands);

 private:
  bool is_adam() const { return rules_.front().kind == UpdateRule::Kind::kFrozenAdam; }
  void add_up_seconds(const std::vector<Tensor>& operands);
  void judge(const std::vector<OwnStep>& steps);
  std::vector<OwnStep> steps_of(const std::vector<Tensor>& sent,
                                const std::vector<Tensor>& operands) const;

  Fabric& fabric_;
  Staging& staging_;
  const std::vector<UpdateRule> rules_;
  Array<double> sums_;     // of each second moment, from prepare() to apply()
  Array<double> squares_;  // of each gradient in a refresh
  Array<char> verdicts_;
  bool has_new_verdicts_ = false;
  std::vector<char> is_stale_;  // empty while it is not known
  Scratch scratch_;
};

}  // namespace pdc::gpu
