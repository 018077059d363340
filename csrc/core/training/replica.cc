#include "core/training/replica.h"

#include "core/base/error.h"

namespace pdc {

Replica::Replica(std::shared_ptr<Control> control, const Options& options)
    : communicator_(std::move(control), options.communicator),
      drift_(options.watched, options.trained),
      accumulate_steps_(options.accumulate_steps),
      buckets_(options.buckets) {}

void Replica::report_abandoned_step() {
  if (!step_is_open_) return;
  Channel& channel = communicator_.channel();
  channel.record_failure(
      text("a transfer was abandoned: step ", step_, " ended in an exception on rank ",
           channel.job().rank, ", so the ranks are no longer in step. Restart the job, ",
           "or run the startup program again on every rank and load a checkpoint."));
}

void Replica::require_no_open_step() {
  report_abandoned_step();
  communicator_.channel().check_usable();
  communicator_.channel().heed_interrupts();
}

void Replica::broadcast(const std::vector<Tensor>& variables, int root) {
  require_no_open_step();
  Call call;
  call.kind = Call::Kind::kBroadcast;
  call.root = root;
  communicator_.run(call, buffer_over(variables));
  drift_.restart();
}

void Replica::begin_step(const std::vector<Tensor>& watched) {
  require_no_open_step();
  // Runs that only accumulate send nothing, so the check comes with those that update.
  const bool will_update = (step_ + 1) % accumulate_steps_ == 0;
  if (will_update && communicator_.channel().job().size() > 1) {
    drift_.before_step(communicator_, step_ + 1, watched);
  }
  ++step_;
  step_is_open_ = true;
}

void Replica::start(int index, std::vector<Tensor> gradients) {
  Bucket& bucket = buckets_.at(index);
  if (!update_is_due()) return bucket.accumulator.add(gradients);
  if (accumulate_steps_ > 1) bucket.accumulator.finish(gradients, accumulate_steps_);

  Call call;
  call.kind = Call::Kind::kAllReduce;
  call.dtype = gradients.front().dtype;
  call.bucket = index;
  call.step = step_;
  Buffer buffer = buffer_over(gradients);
  const bool is_last = &bucket == &buckets_.back();
  bucket.ticket = communicator_.start(
      call, std::move(buffer), std::make_shared<std::vector<Tensor>>(std::move(gradients)),
      is_last ? Communicator::Waiting::kSoon : Communicator::Waiting::kLater);
}

void Replica::wait(int index) {
  if (update_is_due()) communicator_.wait(buckets_.at(index).ticket);
}

}  // namespace pdc
