#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "core/collectives/hierarchy.h"
#include "core/control/agreement.h"

namespace pdc {

// Runs collectives one after another, in the order in which they were started, while the caller
// goes on with its own work.
class Communicator {
 public:
  struct Options {
    std::vector<int> host_of;  // for each rank; ranks with the same number share memory
    Terms terms;
    TransportFactory connect;
    Channel::Patience patience;
    ChunkSizes sizes;
    Call::Kind opening = Call::Kind::kInit;  // what messages call the start-up
    bool is_recorded = true;                 // if there is a timeline
    bool records_waits = true;   // in the timeline, which has room for those of one thread
    bool serves_callers = true;  // and not a thread of ours, while the script goes on
  };
  using Ticket = uint64_t;
  using Work = std::function<void(Hierarchy&)>;
  // With kSoon the caller is about to wait, and can save waking a thread by doing the work itself.
  enum class Waiting { kLater, kSoon };

  // Returns when all ranks have arrived and agree on the terms.
  Communicator(std::shared_ptr<Control> control, const Options& options);
  Communicator(std::shared_ptr<Channel> channel, const Options& options);
  ~Communicator();

  Channel& channel() const { return *channel_; }
  const Hierarchy& hierarchy() const { return *hierarchy_; }

  // Replaces the buffer's data by its reduction over ranks, or by the data of `call.root`.
  // `owner` is held for as long as the buffer is in use. The call's count is filled in here.
  Ticket start(Call call, Buffer buffer, std::shared_ptr<void> owner, Waiting waiting);
  Ticket start(const Call& call, Work work, Waiting waiting);
  // Whether wait() would return, or throw, at once.
  bool has_ended(Ticket ticket);
  void wait(Ticket ticket);
  void run(const Call& call, Buffer buffer) {
    wait(start(call, std::move(buffer), nullptr, Waiting::kSoon));
  }

 private:
  struct Task {
    Ticket ticket;
    Call call;
    Work work;
    uint64_t arrived;  // for the timeline
  };

  std::optional<Channel::Waiter> as_waiter() const;
  void work();
  void run_next(std::unique_lock<std::mutex>& lock);
  void keep_watch();

  const std::shared_ptr<Channel> channel_;
  const bool records_waits_, serves_callers_;
  std::optional<Hierarchy> hierarchy_;

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable has_result_;
  std::deque<Task> queue_;
  bool busy_ = false;
  bool stopping_ = false;
  // A caller that waits on the network cannot look up, so the worker does that for it. It goes on
  // until a tick has passed without a collective, which saves waking it for each.
  bool is_watching_ = false;
  Ticket ended_ = 0;      // the last collective that is no longer running
  Ticket succeeded_ = 0;  // the last that ended well
  std::thread worker_;
};

}  // namespace pdc
