#include "core/algorithms/grad_all_reduce/grad_all_reduce.h"

namespace pdc {

GradAllReduce::GradAllReduce(Replica& replica, const Spec& spec)
    : Algorithm(replica, spec),
      accumulate_steps_(spec["accumulate_steps"].whole()),
      op_(spec["adds_up"].is_true() ? Op::kSum : Op::kMean) {
  for (const Spec& bucket : spec["buckets"].items()) {
    buckets_.push_back({bucket["dtype"].dtype(), device_.make_accumulator()});
  }
  serve("begin_step", &GradAllReduce::begin_step);
  serve("follow_loss_scale", &GradAllReduce::follow_loss_scale);
  serve("all_reduce_start", &GradAllReduce::start);
  serve("all_reduce_wait", &GradAllReduce::wait);
  serve("gather_rows", &GradAllReduce::gather_rows);
  serve("end_step", &GradAllReduce::end_step);
  serve("finish_join", &GradAllReduce::finish_join);
}

void GradAllReduce::change_sums(const std::function<std::string(int)>& new_sums) {
  for (size_t i = 0; i < buckets_.size(); ++i) {
    host_.failing_all([&] { buckets_[i].accumulator->set_sums(new_sums(i)); });
  }
}

void GradAllReduce::resume(const std::vector<std::string_view>& sums) {
  Algorithm::resume(sums);
  change_sums([&](int bucket) { return std::string(sums.empty() ? "" : sums.at(bucket)); });
  for (auto& table : tables_) table.second.discard();
}

void GradAllReduce::begin_step(Operands& watched) {
  steps_.open();
  const uint64_t step = steps_.count() + 1;
  // Runs that only accumulate send nothing, so the check comes with those that update.
  if (step % accumulate_steps_ == 0) {
    drift_.count_step();
    join_.begin_round(accumulate_steps_);
    try {
      check_drift(step, watched);
    } catch (const CommunicationError& error) {
      steps_.close();  // nothing is under way, so a broadcast can mend a drift
      if (accumulate_steps_ == 1) throw;
      host_.channel().check_usable();
      change_sums([&](int bucket) { return std::string(sums(bucket).size(), 0); });
      for (auto& table : tables_) table.second.discard();
      throw CommunicationError(text(error.what(), " The earlier runs of this update may have used",
                                    " the wrong weights, so their gradients now count as zeros."));
    }
  }
  steps_.set_count(step);
  watched.reuse_memory();
}

void GradAllReduce::check_drift(uint64_t step, Operands& watched) {
  const Tensors variables = watched.all();
  if (host_.replicas() == 1 || drift_.compare_if_due(step, variables)) return;
  drift_.offer_sample(step, variables);
  // A step that has used up its sums or a momentum could not be taken back, and a device's
  // transfers carry no calls. So those ask now, and all others with their first transfer.
  if (accumulate_steps_ == 1 && !has_own_update() && device_.is_cpu()) return;
  host_.run({Call::Kind::kDriftCheck, DType::kByte, -1, -1, Op::kSum, step}, {});
  drift_.heed_samples();
}

void GradAllReduce::heed_samples() {
  try {
    drift_.heed_samples();
  } catch (const CommunicationError&) {
    // Nothing has been updated. With the step taken back, a broadcast can mend the drift.
    for (int bucket : std::exchange(under_way_, {})) finish_transfer(bucket);
    if (compresses()) compressor_->end_step(true);
    is_spoiled_ = false;
    steps_.close();
    steps_.set_count(steps_.count() - 1);
    throw;
  }
}

bool GradAllReduce::accumulate(int bucket, const Tensors& gradients) {
  if (accumulate_steps_ == 1) return true;
  Accumulator& sums = *buckets_.at(bucket).accumulator;
  host_.failing_all(
      [&] { is_due() ? sums.finish(gradients, accumulate_steps_) : sums.add(gradients); });
  return is_due();
}

void GradAllReduce::start(Operands& gradients, int bucket, bool reuse_memory) {
  send(bucket, gradients.lend(bucket, gradients.size(), reuse_memory));
}

void GradAllReduce::send(int bucket, Tensors gradients) {
  if (!accumulate(bucket, gradients) || replaces_optimizer()) return;
  const Call call = call_for(Call::Kind::kAllReduce, bucket);
  under_way_.insert(bucket);
  if (compresses()) {
    return compressor_->start(call, bucket, std::move(gradients), waiting_for(bucket));
  }
  buckets_[bucket].ticket = group_.all_reduce(call, std::move(gradients), waiting_for(bucket));
}

void GradAllReduce::finish_transfer(int bucket) {
  compresses() ? compressor_->wait(bucket) : group_.wait(buckets_.at(bucket).ticket);
}

void GradAllReduce::wait(Operands& gradients, int bucket) {
  if (under_way_.erase(bucket)) {
    finish_transfer(bucket);
    heed_samples();
  }
  gradients.take_back(bucket);
}

Tensors GradAllReduce::gather_table(int table, uint64_t step) {
  const Call call{Call::Kind::kAllReduce, DType::kByte, -1, -1, op_, step};
  const double share = join_.is_open() ? 1.0 / join_.runs_in_round()
                                       : call.share_of(host_.replicas()) / accumulate_steps_;
  return tables_[table].gather(host_, call, share);
}

// A run that only accumulates keeps its own rows.
void GradAllReduce::gather_rows(Operands& operands, int table, int64_t extra_row) {
  Tensors rows = operands.all();
  tables_[table].add(rows);
  if (is_due()) {
    join_.announce(call_for(Call::Kind::kJoin, table));
    rows = gather_table(table, steps_.count());
    heed_samples();
  }
  for (size_t i = 1; compresses() && i < rows.size(); i += 2) {
    with_float_type(rows[i].dtype, [&](auto type) {
      is_spoiled_ |= !are_finite(rows[i].values<decltype(type)>(), rows[i].count());
    });
  }
  replace_rows(operands, std::move(rows), extra_row);
}

// It reads the parameters, so that it runs only if all their updates have.
void GradAllReduce::end_step(Operands& watched) {
  if (is_due() && drift_.follows_updates()) drift_.note_update(watched.all());
  if (is_due() && compressor_) compressor_->end_step(std::exchange(is_spoiled_, false));
  steps_.close();
}

void GradAllReduce::finish_join(Operands& variables) {
  steps_.require_closed();
  join_.serve(
      steps_.count() % accumulate_steps_,
      [&](const Call& call) { gather_table(call.bucket, call.step); },
      [&](const Call& call, const Tensor& part) {
        if (call.bucket < 0) return;
        buckets_.at(call.bucket).accumulator->finish({part}, accumulate_steps_);
        join_.weigh(call.dtype, buffer_over({part}));
      });
  leave_join(variables.all());
}

[[maybe_unused]] const bool kHasGradAllReduce = add_algorithm<GradAllReduce>("grad_all_reduce");

}  // namespace pdc
