#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "core/control/call.h"
#include "core/control/control.h"

namespace pdc {

// One communicator's share of the control channel. Every wait calls check() once a tick, which
// is what turns a dead, absent or silent rank into an error that names it. After the first
// failure, on any rank, the channel stays failed.
class Channel {
 public:
  // Topics of the values that ranks exchange while they set up.
  enum Topic : uint64_t { kFingerprint, kPlan, kShmSocket, kShmSecret, kTransport };

  struct Patience {
    Seconds timeout{600};
    Seconds warn_every{30};
  };

  Channel(std::shared_ptr<Control> control, Patience patience);
  ~Channel();

  const Job& job() const { return control_->job(); }

  Seconds timeout() const { return patience_.timeout; }

  // Counts one more collective as started by this rank, and returns its number.
  uint64_t start();
  // Between these two calls, check() speaks of this collective.
  void enter(uint64_t collective, const Call& call);
  void finish();
  // Some data has moved. The timeout measures silence, not the length of a transfer.
  void progressed() { progress_.fetch_add(1, std::memory_order_relaxed); }
  // From now on, Ctrl-C ends a wait that is getting nowhere.
  void heed_interrupts();

  // Throws CommunicationError if the present collective cannot finish.
  void check();
  // Throws if this channel has already failed on this rank.
  void check_usable();
  // Fails the channel on all ranks. The first reason is the one that is kept.
  void record_failure(const std::string& reason);
  // The same, and throws that first reason.
  [[noreturn]] void fail(const std::string& reason);
  // The transport only knows that a socket broke: give the real cause a moment to arrive.
  [[noreturn]] void fail_in_transport(const std::string& symptom);

  void post(int peer, Topic topic, const std::string& value);
  void post_to_all(Topic topic, const std::string& value);
  std::string take(int peer, Topic topic);

 private:
  void record_locked(const std::string& reason, bool tell_peers);
  [[noreturn]] void fail_locked(const std::string& reason, bool tell_peers = true);
  std::string explain(const Control::Trouble& trouble) const;
  std::string whom_we_wait_for(Seconds waited);

  const std::shared_ptr<Control> control_;
  const Patience patience_;
  const uint64_t id_;
  std::atomic<uint64_t> started_{0};
  std::atomic<uint64_t> progress_{0};

  std::mutex mutex_;
  uint64_t collective_ = 0;
  Call call_;
  uint64_t progress_seen_ = 0;
  Clock::time_point silent_since_;
  Clock::time_point heeding_since_;
  int warnings_ = 0;
  std::optional<std::string> failure_;
};

}  // namespace pdc
