#pragma once

#include <set>

#include "core/algorithms/grad_all_reduce/batch_norms.h"
#include "core/algorithms/grad_all_reduce/table_rows.h"
#include "core/algorithms/grad_all_reduce/weights.h"
#include "core/collectives/gather.h"

namespace pdc {

// Averages gradients, bucket by bucket, in every run that updates. The others only add them up.
class GradAllReduce : public Algorithm {
 public:
  // With `asks_for_weights`, share() serves on any device.
  GradAllReduce(Replica& replica, const Spec& spec, bool asks_for_weights = false);

  bool update_is_due(bool by_optimizer) override {
    return is_due() && !(by_optimizer && replaces_optimizer());
  }
  size_t await(const char* gradient, size_t bytes) override;
  std::string sums(int bucket) override;
  void resume(const std::vector<std::string_view>& sums) override;

 protected:
  struct Bucket {
    DType dtype;
    std::unique_ptr<Accumulator> accumulator;
    Group::Ticket ticket = 0;
    std::weak_ptr<const RowExchange> rows = {};  // while they travel
  };

  // The ops.
  virtual void begin_step(Operands& watched);
  virtual void start(Operands& gradients, int bucket, bool reuse_memory);
  void wait(Operands& gradients, int bucket);

  // For subclasses that update by themselves once the codec is warm.
  virtual bool has_own_update() const { return false; }
  bool replaces_optimizer() { return has_own_update() && compresses(); }
  // In a run that will update, before it is counted. What it throws leaves no step open.
  virtual void check_drift(uint64_t step, Operands& watched);
  // Once a collective of this step has ended. If it throws, the step has been taken back.
  void heed_samples();

  bool is_due() const { return steps_.count() % accumulate_steps_ == 0; }
  // Returns whether this run updates. The gradients are then the mean over its runs, and are to be
  // averaged with weight().
  bool accumulate(int bucket, const Tensors& gradients);
  double share() { return weights_.share(); }
  Group::Weight weight() const {
    return weights_.asks() || op_ == Op::kSum ? Group::Weight() : weights_.own();
  }
  void send(int bucket, Tensors gradients);
  // Returns 0, and starts nothing, unless the bucket has tables whose rows can travel.
  Group::Ticket send_by_rows(const Call& call, const Tensors& gradients, size_t stride);
  Call call_for(Call::Kind kind, int bucket = -1) const { return steps_.call(kind, bucket, op_); }
  Group::Waiting waiting_for(size_t bucket) const {
    return bucket + 1 == buckets_.size() ? Group::Waiting::kSoon : Group::Waiting::kLater;
  }

  const int accumulate_steps_;
  std::vector<Bucket> buckets_;
  bool is_spoiled_ = false;  // by something that is not finite, and does not pass the codec

 private:
  // The count is the product of those that it has, which come in this order.
  void weigh(Operands& count, bool has_value, bool has_size);
  void seed(Operands& gradients) { device_.scale(gradients.all(), weights_.seed()); }
  // For those that a division by a count of 0 has spoiled.
  void clear_if_no_data(Operands& gradients);
  void follow_loss_scale(Operands& scale_and_unit);
  void gather_rows(Operands& rows, int table, int64_t extra_row);
  // Leaves to await() what travels by rows.
  void wait_lazily(Operands& gradients, int bucket);
  void end_step(Operands& watched);
  // For a caller without a program: the last bucket's start and wait, and the end of the step.
  void finish_step(Operands& gradients, int bucket);
  void finish_join(Operands& variables);

  void close_step();
  bool compresses() { return is_due() && compressor_ && compressor_->is_warm(); }
  void finish_transfer(int bucket);
  void finish_arriving();
  Tensors gather_table(int table, uint64_t step);
  void note_weight(double count);
  void end_update();
  void change_sums(const std::function<std::string(int bucket)>& new_sums);

  const Op op_;
  Weights weights_;
  BatchNorms batch_norms_;
  std::map<int, SparseRows> tables_;
  TableRows table_rows_;
  int arriving_ = -1;        // the bucket that has been waited for lazily
  std::set<int> under_way_;  // buckets
};

}  // namespace pdc
