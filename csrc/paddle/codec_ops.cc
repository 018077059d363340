// The ops that a program has only with a codec. In most, all_reduce_start does all the rest.
#include "replica_ops.h"

namespace {

// `kept` is the count of steps, and then the codecs' state if this rank has any. The lists from
// `rows` on have an entry for each tensor, bucket by bucket. Those from `rules` on are empty unless
// we carry out the update, and `numbers` has four for each rule.
void compress(paddle::Tensor& handle, const std::vector<paddle::Tensor>& kept,
              const std::string& codec, const std::string& setting, int members,
              int64_t warmup_steps, const std::vector<int>& bucket_sizes,
              const std::vector<int64_t>& rows, const std::vector<int64_t>& columns,
              const std::vector<int>& rules, const std::vector<float>& numbers,
              const std::vector<int>& rates) {
  pdc::Compressor::Options options{{}, warmup_steps};
  std::vector<std::vector<pdc::UpdateRule>> updates;
  size_t tensor = 0;
  for (const int size : bucket_sizes) {
    pdc::CodecSetup setup{codec, pdc::parsed(setting), static_cast<size_t>(members), {}};
    std::vector<pdc::UpdateRule> own;
    for (const size_t end = tensor + size; tensor < end; ++tensor) {
      setup.shapes.push_back(
          {static_cast<size_t>(rows[tensor]), static_cast<size_t>(columns[tensor])});
      if (rules.empty()) continue;
      const auto kind = static_cast<pdc::UpdateRule::Kind>(rules[tensor]);
      const float* const its = &numbers[4 * tensor];
      own.push_back({kind, its[0], its[1], its[2], its[3], static_cast<size_t>(rates[tensor])});
      if (kind == pdc::UpdateRule::Kind::kCodecMomentum) setup.shapes.back().momentum = its[0];
      setup.shapes.back().kept = own.back().kept_residual();
    }
    options.buckets.push_back(std::move(setup));
    if (!own.empty()) updates.emplace_back(std::move(own));
  }
  pdc::with_replica(handle, [&](pdc::Replica& replica) {
    std::vector<pdc::Tensor> tensors = pdc::tensors_for(replica, kept);
    tensors.resize(2, {nullptr, 0, pdc::DType::kFloat32, nullptr});
    replica.compress(options, tensors[0], tensors[1], std::move(updates));
  });
}

void share_overflow(paddle::Tensor& handle, std::vector<paddle::Tensor>& flag) {
  pdc::with_replica(handle, [&](pdc::Replica& replica) {
    replica.share_overflow(pdc::tensors_for(replica, flag).at(0));
  });
}

// One list holds a bucket's gradients, and then the operands of their update.
struct UpdateOperands {
  UpdateOperands(const pdc::Replica& replica, const std::vector<paddle::Tensor>& all, int bucket)
      : gradients(all.begin(), all.begin() + replica.gradients_in(bucket)),
        rest(pdc::tensors_for(replica, {all.begin() + gradients.size(), all.end()})) {}

  std::vector<paddle::Tensor> gradients;
  std::vector<pdc::Tensor> rest;
};

// Waits for the tensors' earlier readers. update_start cannot declare that it writes gradients:
// Paddle would give it a second tensor over each, and they would seem to be shared.
void claim(paddle::Tensor& /*handle*/, std::vector<paddle::Tensor>& /*gradients*/) {}

// Where the optimizer is given the `raw` gradients, these two also do the work of all_reduce_start
// and all_reduce_wait. Otherwise those stand before the clipping, and serve the warm-up.
void update_start(paddle::Tensor& handle, const std::vector<paddle::Tensor>& all, int bucket,
                  bool raw, bool keep_memory) {
  pdc::with_replica(handle, [&](pdc::Replica& replica) {
    if (!raw && !replica.runs_own_update()) return;
    const UpdateOperands operands(replica, all, bucket);
    pdc::GradientMemory& memory = pdc::gradient_memory(replica);
    const auto gradients = pdc::tensors_for(replica, memory.lend(bucket, operands.gradients));
    if (raw) replica.start(bucket, gradients);
    replica.start_update(bucket, gradients, operands.rest);
    if (keep_memory) memory.keep(operands.gradients);
  });
}

void update_wait(paddle::Tensor& handle, std::vector<paddle::Tensor>& all, int bucket, bool raw) {
  pdc::with_replica(handle, [&](pdc::Replica& replica) {
    const UpdateOperands operands(replica, all, bucket);
    if (raw) replica.wait(bucket);
    replica.finish_update(bucket, operands.rest);
    pdc::gradient_memory(replica).take_back(bucket, operands.gradients);
  });
}

}  // namespace

PDC_READING_OP(compress).Attrs({"codec: std::string", "setting: std::string", "members: int",
                                "warmup_steps: int64_t", "bucket_sizes: std::vector<int>",
                                "rows: std::vector<int64_t>", "columns: std::vector<int64_t>",
                                "rules: std::vector<int>", "numbers: std::vector<float>",
                                "rates: std::vector<int>"});
PDC_WRITING_OP(share_overflow);
PDC_WRITING_OP(claim);
PDC_READING_OP(update_start).Attrs({"bucket: int", "raw: bool", "keep_memory: bool"});
PDC_WRITING_OP(update_wait).Attrs({"bucket: int", "raw: bool"});
