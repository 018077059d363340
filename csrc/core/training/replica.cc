#include "core/training/replica.h"

#include "core/base/error.h"

namespace pdc {

Replica::Replica(Seat seat, const Options& options)
    : seat_(std::move(seat)),
      drift_(options.watched, options.trained),
      accumulate_steps_(options.accumulate_steps),
      op_(options.sums ? Op::kSum : Op::kMean),
      buckets_(options.buckets) {}

void Replica::fail_for_abandoned_step() {
  seat_.channel().record_failure(text(
      "a transfer was abandoned: step ", step_.load(), " ended in an exception on ",
      seat_.name(seat_.replica()),
      ", so the ranks are no longer in step. Restart the job, or run "
      "the startup program again on every rank and load a checkpoint. If there was no exception, "
      "several threads ran the program in one scope: train with MultiThread and Replicas."));
}

void Replica::report_abandoned_step() {
  if (step_is_open_) fail_for_abandoned_step();
}

void Replica::require_no_open_step() {
  report_abandoned_step();
  seat_.channel().check_usable();
  seat_.channel().heed_interrupts();
}

void Replica::open_step() {
  if (step_is_open_.exchange(true)) fail_for_abandoned_step();
  seat_.channel().check_usable();
  seat_.channel().heed_interrupts();
}

Call Replica::call_in_step(Call::Kind kind, int bucket) const {
  Call call;
  call.kind = kind;
  call.bucket = bucket;
  call.op = op_;
  call.step = step_;
  return call;
}

void Replica::broadcast(const std::vector<Tensor>& variables, int root_rank) {
  require_no_open_step();
  seat_.run({Call::Kind::kBroadcast, DType::kByte, seat_.first_of(root_rank)},
            buffer_over(variables));
  drift_.restart();
}

void Replica::average(const std::vector<Tensor>& variables) {
  require_no_open_step();
  for (const auto& [dtype, buffer] : buffers_by_dtype(variables)) {
    seat_.run({Call::Kind::kSynchronize, dtype}, buffer);
  }
}

void Replica::begin_step(const std::vector<Tensor>& watched) {
  open_step();
  // Runs that only accumulate send nothing, so the check comes with those that update.
  if ((step_ + 1) % accumulate_steps_ == 0) {
    drift_.count_step();
    try {
      drift_.compare_if_due(seat_, step_ + 1, watched);
    } catch (const CommunicationError&) {
      end_step();  // nothing is under way, so a broadcast can mend a drift
      throw;
    }
  }
  ++step_;
}

void Replica::start(int index, std::vector<Tensor> gradients) {
  Bucket& bucket = buckets_.at(index);
  if (!update_is_due()) return bucket.accumulator.add(gradients);
  if (accumulate_steps_ > 1) bucket.accumulator.finish(gradients, accumulate_steps_);

  Call call = call_in_step(Call::Kind::kAllReduce, index);
  call.dtype = gradients.front().dtype;
  Buffer buffer = buffer_over(gradients);
  const bool is_last = &bucket == &buckets_.back();
  bucket.ticket = seat_.start(call, std::move(buffer),
                              std::make_shared<std::vector<Tensor>>(std::move(gradients)),
                              is_last ? Team::Waiting::kSoon : Team::Waiting::kLater);
}

void Replica::wait(int index) {
  if (update_is_due()) seat_.wait(buckets_.at(index).ticket);
}

std::vector<Tensor> Replica::gather_rows(int table, const std::vector<Tensor>& rows) {
  tables_[table].add(rows);
  if (!update_is_due()) return rows;
  const Call call = call_in_step(Call::Kind::kAllReduce);
  return tables_[table].gather(seat_, call, call.share_of(seat_.replicas()) / accumulate_steps_);
}

void Replica::gather_turns(const std::vector<Tensor>& gradients) {
  turns_.gather(seat_, call_in_step(Call::Kind::kAllGather), gradients);
}

LocalState Replica::local_state(std::vector<Tensor> parameters) const {
  return {std::move(parameters), local_.snapshots, local_.velocities};
}

void Replica::begin_local_step(int64_t steps, std::vector<Tensor> parameters) {
  open_step();
  step_ = steps + 1;
  drift_.count_step();
  // Not in the startup program, because users load weights after that.
  if (steps == 0) take_snapshots(local_state(std::move(parameters)));
}

void Replica::end_local_step(int64_t& steps, const Schedule& schedule,
                             std::vector<Tensor> parameters, std::vector<Tensor> constants) {
  const int64_t past_warm_up = ++steps - schedule.begin_step;
  if (past_warm_up > 0 && past_warm_up % schedule.k_steps != 0) return end_step();
  const LocalState state = local_state(std::move(parameters));
  try {
    // The parameters differ by now, but where they started from must not.
    constants.insert(constants.end(), state.snapshots.begin(), state.snapshots.end());
    drift_.compare_if_due(seat_, step_, constants);
  } catch (const CommunicationError&) {
    end_step();
    throw;
  }
  meet(seat_, call_in_step(Call::Kind::kMeeting), state,
       past_warm_up > 0 ? schedule.outer : OuterOptimizer());
  end_step();
}

}  // namespace pdc
