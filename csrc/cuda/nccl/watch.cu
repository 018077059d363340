#include "cuda/nccl/nccl_group.h"
#include "cuda/nccl/watch.h"

namespace pdc::gpu {

Watch::Watch(Channel& parent, std::shared_ptr<Channel> own, int device, Hooks hooks)
    : parent_(parent),
      own_(std::move(own)),
      device_(device),
      hooks_(std::move(hooks)),
      thread_([this] { follow_all(); }) {}

uint64_t Watch::transfer(const Call& call, cudaStream_t stream,
                         const std::function<void()>& enqueue) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return has_given_up_ || begun_ - ended_ < kMostPending; });
  parent_.check_usable();
  if (is_stopping_) throw CommunicationError("this process is exiting, and has closed NCCL.");
  // Before it is enqueued, because that too may wait for peers.
  Transfer& transfer = transfers_[begun_ % kMostPending];
  transfer.call = call;
  transfer.is_enqueued = false;
  const uint64_t number = begun_ = own_->start(call);
  changed_.notify_all();
  lock.unlock();
  try {
    enqueue();
    transfer.end.record(stream);
  } catch (const std::exception&) {
    fail();
  }
  lock.lock();
  transfer.is_enqueued = true;
  return number;
}

void Watch::fail() {
  try {
    try {
      throw;
    } catch (const NcclError& error) {
      own_->fail_in_transport(error.what());
    } catch (const std::exception& error) {
      own_->fail(error.what());
    }
  } catch (const CommunicationError& first) {
    parent_.fail(first.what());
  }
}

void Watch::await(uint64_t number) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return has_given_up_ || ended_ >= number; });
  parent_.check_usable();
}

void Watch::drain() {
  std::unique_lock lock(mutex_);
  const uint64_t last = begun_;
  lock.unlock();
  await(last);
}

void Watch::stop() {
  std::unique_lock lock(mutex_);
  if (std::exchange(is_stopping_, true)) return;
  changed_.notify_all();
  lock.unlock();
  thread_.join();
}

void Watch::follow_all() {
  try {
    try {
      select_device(device_);
      for (std::unique_lock lock(mutex_); !is_stopping_ || ended_ < begun_;) {
        parent_.check_usable();
        if (ended_ == begun_) {
          changed_.wait_for(lock, kTick);
          continue;
        }
        lock.unlock();
        follow(ended_ + 1, transfers_[ended_ % kMostPending]);
        lock.lock();
        ++ended_;
        changed_.notify_all();
      }
      parent_.check_usable();  // or peers would take this for a plain exit
    } catch (const std::exception&) {
      fail();
    }
  } catch (const CommunicationError& error) {
    give_up(error.what());
  }
}

void Watch::follow(uint64_t number, Transfer& transfer) {
  const auto is_enqueued = [&] {
    std::lock_guard lock(mutex_);
    return transfer.is_enqueued;
  };
  for (own_->enter(number, transfer.call);; std::this_thread::sleep_for(kTick / 200)) {
    const bool has_ended = is_enqueued() && transfer.end.has_passed();
    // Afterwards, because a failure ends a kernel too, here or on a peer.
    hooks_.poll();
    parent_.check_usable();
    own_->check();
    if (has_ended) return own_->finish();
  }
}

void Watch::give_up(const std::string& reason) {
  std::unique_lock lock(mutex_);
  const bool is_under_way = ended_ < begun_;
  lock.unlock();
  if (is_under_way) {
    log(text(reason, " NCCL is aborted."));
    // An aborted kernel may send on what it never received, so peers must hear of this first.
    std::this_thread::sleep_for(2 * kTick);
  }
  hooks_.abort();
  lock.lock();
  has_given_up_ = true;
  changed_.notify_all();
}

}  // namespace pdc::gpu
