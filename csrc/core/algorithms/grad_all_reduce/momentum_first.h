#pragma once

#include "core/algorithms/grad_all_reduce/grad_all_reduce.h"

namespace pdc {

// After the codec's warm-up, takes each replica's momentum before the codec, and then updates in
// the optimizer's place. An op's operands are a bucket's gradients, and then its kernel's.
class MomentumFirst : public GradAllReduce {
 public:
  MomentumFirst(Replica& replica, const Spec& spec);

  void resume(const std::vector<std::string_view>& sums) override;

 protected:
  struct Update {
    std::vector<MomentumRule> rules;
    std::unique_ptr<MomentumKernel> kernel;
    Tensors gradients;  // while they travel
  };

  // May change the state before the gradients are turned into what is sent.
  virtual void before_sending(int /*bucket*/, Update&, const Tensors& /*operands*/) {}

 private:
  bool has_own_update() const override { return true; }

  void begin_step(Operands& watched) override;
  // Where the optimizer is given raw gradients, these two also serve the warm-up.
  void start_raw(Operands& operands, int bucket, bool reuse_memory);
  void wait_raw(Operands& operands, int bucket);
  // Otherwise a plain all_reduce before the clipping does, and these stand after that.
  void start_late(Operands& operands, int bucket);
  void wait_late(Operands& operands, int bucket);
  // Makes loss scaling's verdict the same on all replicas. If it is true, nothing is updated.
  void share_overflow(Operands& flag);

  bool updates_now() { return replaces_optimizer() && !has_overflowed_; }
  void start_update(int bucket, Tensors gradients, const Operands& operands);

  std::vector<Update> updates_;  // by bucket
  bool has_overflowed_ = false;
};

}  // namespace pdc
