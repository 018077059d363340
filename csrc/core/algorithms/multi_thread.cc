// trans_mode="all_gather": the optimizer takes each replica's share of the mean in turn.
#include "core/algorithms/grad_all_reduce/grad_all_reduce.h"

namespace pdc {
namespace {

class UpdateInTurns : public GradAllReduce {
 public:
  UpdateInTurns(Replica& replica, const Spec& spec) : GradAllReduce(replica, spec, true) {
    serve("gather_turns", &UpdateInTurns::gather_turns);
    serve("take_turn", &UpdateInTurns::take_turn);
  }

 private:
  void gather_turns(Operands& gradients) {
    device_.on_host(gradients.all(), [&](const Tensors& own) {
      by_replica_.resize(host_.replicas());
      std::vector<Buffer> parts;
      Tensors memory;
      for (Tensors& copies : by_replica_) {
        for (size_t i = copies.size(); i < own.size(); ++i) {
          copies.push_back(new_tensor(own[i].bytes, own[i].dtype));
        }
        parts.push_back(buffer_over(copies));
        memory.insert(memory.end(), copies.begin(), copies.end());
      }
      require_fit(own);
      for (size_t i = 0; i < own.size(); ++i) {
        std::copy_n(own[i].data, own[i].bytes, by_replica_[host_.replica()][i].data);
      }
      for (const Tensor& each : by_replica_[host_.replica()]) {
        scale(each.dtype, each.data, each.count(), share());
      }
      share_parts(host_, call_for(Call::Kind::kAllGather), parts, memory);
      return false;
    });
    heed_samples();
  }

  // The turn after the last replica's gives the sum of all turns.
  void take_turn(Operands& gradients, size_t turn) {
    device_.on_host(gradients.lend(0, gradients.size(), false), [&](const Tensors& own) {
      require_fit(own);
      for (size_t i = 0; i < own.size(); ++i) {
        Reduction share{own[i].dtype, 1.0 / by_replica_.size(), {}, {own[i].data}};
        for (size_t replica = 0; replica < by_replica_.size(); ++replica) {
          if (turn != replica && turn != by_replica_.size()) continue;
          share.inputs.push_back(by_replica_[replica][i].data);
        }
        reduce(share, own[i].count());
      }
      return true;
    });
    gradients.take_back(0);
  }

  void require_fit(const Tensors& gradients) const {
    for (size_t i = 0; i < gradients.size(); ++i) {
      require_declared_size(gradients[i].bytes == by_replica_.at(0).at(i).bytes);
    }
  }

  std::vector<Tensors> by_replica_;
};

[[maybe_unused]] const bool kHasUpdateInTurns = add_algorithm<UpdateInTurns>("update_in_turns");

}  // namespace
}  // namespace pdc
