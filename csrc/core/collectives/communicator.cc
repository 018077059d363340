#include "core/collectives/communicator.h"

#include "core/base/error.h"
#include "core/base/scheduling.h"
#include "core/kernels/subnormals.h"

namespace pdc {

Communicator::Communicator(std::shared_ptr<Control> control, const Options& options)
    : Communicator(std::make_shared<Channel>(std::move(control), options.patience), options) {}

Communicator::Communicator(std::shared_ptr<Channel> channel, const Options& options)
    : channel_(std::move(channel)),
      records_waits_(options.records_waits),
      serves_callers_(options.serves_callers) {
  try {
    const auto waiter = as_waiter();
    const Call opening{options.opening};
    channel_->enter(channel_->start(opening), opening);
    ChunkSizes sizes = options.sizes;
    sizes.net_message = require_agreement(*channel_, options.terms, sizes.net_message);
    if (options.is_recorded) channel_->start_recording(options.terms.entries);
    hierarchy_.emplace(channel_, options.host_of, options.connect, sizes);
    channel_->finish();
  } catch (const std::exception& error) {
    channel_->fail(error.what());
  }
  worker_ = std::thread([this] { work(); });
}

Communicator::~Communicator() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  if (busy_) {
    channel_->abandon();
    hierarchy_->abort();
  }
  lock.unlock();
  has_work_.notify_one();
  worker_.join();
}

Communicator::Ticket Communicator::start(Call call, Buffer buffer, std::shared_ptr<void> owner,
                                         Waiting waiting) {
  call.count = buffer.bytes() / size_of(call.dtype);
  auto work = [call, buffer = std::move(buffer), owner = std::move(owner)](Hierarchy& ranks) {
    ranks.run(call, buffer);
  };
  return start(call, std::move(work), waiting);
}

Communicator::Ticket Communicator::start(const Call& call, Work work, Waiting waiting) {
  std::unique_lock lock(mutex_);
  const Ticket ticket = channel_->start(call);
  queue_.push_back({ticket, call, std::move(work), channel_->recorder() ? Timeline::now() : 0});
  lock.unlock();
  if (waiting == Waiting::kLater) has_work_.notify_one();
  return ticket;
}

bool Communicator::has_ended(Ticket ticket) {
  if (hierarchy_->spans_hosts()) keep_watch();
  std::lock_guard lock(mutex_);
  return ended_ >= ticket;
}

std::optional<Channel::Waiter> Communicator::as_waiter() const {
  if (!serves_callers_) return std::nullopt;
  return std::optional<Channel::Waiter>(std::in_place, *channel_);
}

void Communicator::wait(Ticket ticket) {
  const auto waiter = as_waiter();
  std::unique_lock lock(mutex_);
  Recorder* const recorder = records_waits_ && ended_ < ticket ? channel_->recorder() : nullptr;
  const uint64_t began = recorder ? Timeline::now() : 0;
  while (ended_ < ticket) {
    if (!busy_) {
      if (hierarchy_->spans_hosts() && !std::exchange(is_watching_, true)) has_work_.notify_one();
      run_next(lock);
    } else if (has_result_.wait_for(lock, kTick) == std::cv_status::timeout) {
      lock.unlock();
      keep_watch();
      lock.lock();
    }
  }
  if (!queue_.empty()) has_work_.notify_one();
  if (recorder) recorder->wait(began);
  if (succeeded_ < ticket) channel_->check_usable();
}

void Communicator::keep_watch() {
  try {
    channel_->check();
  } catch (const CommunicationError&) {
    // Not thrown from here: the caller gets its memory back only when the worker has let go of it.
    hierarchy_->abort();
  }
}

void Communicator::work() {
  if (hierarchy_->spans_hosts()) ask_for_prompt_wakeups();
  std::unique_lock lock(mutex_);
  for (Ticket seen = 0; !stopping_;) {
    if (!busy_ && !queue_.empty()) {
      run_next(lock);
    } else if (!is_watching_) {
      has_work_.wait(lock);
    } else if (has_work_.wait_for(lock, kTick) == std::cv_status::timeout) {
      is_watching_ = std::exchange(seen, ended_) != ended_ || busy_;
      lock.unlock();
      keep_watch();
      lock.lock();
    }
  }
}

void Communicator::run_next(std::unique_lock<std::mutex>& lock) {
  const Task task = std::move(queue_.front());
  queue_.pop_front();
  busy_ = true;
  lock.unlock();
  bool succeeded = false;
  Recorder* const recorder = channel_->recorder();
  const uint64_t began = recorder ? Timeline::now() : 0;
  try {
    channel_->enter(task.ticket, task.call);
    channel_->set_caller_waits(std::this_thread::get_id() != worker_.get_id());
    [[maybe_unused]] const WithSubnormals mode;  // on whichever thread this is
    task.work(*hierarchy_);
    channel_->finish();
    if (recorder) recorder->collective(task.ticket, task.call, task.arrived, began);
    succeeded = true;
  } catch (const std::exception& error) {
    channel_->record_failure(error.what());
  }
  lock.lock();
  busy_ = false;
  ended_ = task.ticket;
  if (succeeded) succeeded_ = task.ticket;
  has_result_.notify_all();
}

}  // namespace pdc
