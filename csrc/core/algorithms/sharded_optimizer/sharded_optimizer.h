// As ZeRO does (Rajbhandari et al., 2020): each rank gets the mean of one part of a bucket,
// updates that part of its parameters, and hands the result to the others.
#pragma once

#include "core/algorithms/grad_all_reduce/grad_all_reduce.h"
#include "core/algorithms/sharded_optimizer/shard.h"

namespace pdc {

class ShardedOptimizer : public GradAllReduce {
 public:
  ShardedOptimizer(Replica& replica, const Spec& spec);

  Shard& shard() { return *shard_; }

 private:
  // How one parameter is updated.
  struct Rule {
    size_t bucket, count;
    Descent descent;  // without what changes from step to step
    double shrink;    // AdamW's decay
    // Which of a step's scalars, or -1: the learning rate, the gradient's factor, and a flag that
    // skips the update.
    int rate, factor, skip;

    // The parameter, and with Adam the two powers of beta.
    size_t operands() const { return descent.kind == Descent::Kind::kAdam ? 3 : 1; }
  };
  // Of a bucket.
  struct Cut {
    size_t first, parameters;
    bool is_scattered;             // or else an all_reduce gives its whole mean to other ops first
    size_t count = 0, stride = 0;  // of its values, and of the longest shard's
    Tensors gradients = {};
    Group::Ticket ticket = 0;
  };

  // The ops that end with the scope's variables for the shard. These are in state.cc.
  void show_shard(Operands& operands);
  void clear_shard(Operands& state);
  // Between steps. Unless `root` is -1, its whole variables are broadcast first.
  void settle_shard(Operands& state, int root);
  void begin_step(Operands& operands) override;
  void check_drift(uint64_t step, Operands& operands) override;
  Tensors state_in(const Operands& operands) const;
  void require_own_shard(const Operands& operands) const;
  // All ranks call it together. Takes what the user has loaded into the scope, or throws on all
  // ranks and changes nothing.
  void settle(Call call, const Tensors& watched, const Tensors& state);
  // Where the root has a variable whole, as from a job that was not sharded, so will all.
  void share_whole(const Call& call, Tensors& state);

  // The ops of a step.
  void start(Operands& gradients, int bucket, bool reuse_memory) override;
  // Sets each norm to the squared one of that parameter's mean gradient, or in a run that only
  // accumulates of this rank's gradient.
  void share_norms(Operands& norms);
  // The gradients, the operands of each rule, and the scalars.
  void update_shards(Operands& operands);

  void descend(const Tensors& operands);
  Call call_on(Call::Kind kind, int bucket, const Tensors& tensors) const;
  void await_bucket(size_t bucket);

  std::vector<Rule> rules_;
  std::vector<Cut> cuts_;
  std::vector<size_t> normed_;  // the parameter of each norm
  std::optional<Shard> shard_;
  std::unique_ptr<DescentKernel> kernel_;
  uint64_t sample_ = 0;
};

}  // namespace pdc
