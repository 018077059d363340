#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "core/base/call.h"
#include "core/control/callers.h"
#include "core/control/control.h"
#include "core/control/tally.h"
#include "core/trace/recorder.h"

namespace pdc {

// For a caller that has nothing else to do.
constexpr Seconds kStayAwake{0.01};

// One communicator's share of the control channel. Every wait calls check() once a tick, which
// is what turns a dead, absent or silent rank into an error that names it. After the first
// failure, on any rank, the channel stays failed.
//
// A channel numbers its own ranks from 0. Messages call them by their ranks in the job.
class Channel {
 public:
  // Topics of the values that ranks exchange while they set up. Those from kNccl on are NCCL's.
  enum Topic : uint64_t {
    kFingerprint,
    kVerdict,
    kPlan,
    kShmSocket,
    kTransport,
    kFarTransport,
    kDirect,
    kFarDirect,
    kAddress,
    kNccl
  };

  struct Patience {
    Seconds timeout{600};
    Seconds warn_every{30};
    // How long a caller that has nothing else to do looks for its peers before it sleeps.
    Seconds stay_awake{0};
  };

  // While one lives, its thread does nothing but wait for this channel's collectives.
  class Waiter {
   public:
    explicit Waiter(Channel& channel) : waiters_(channel.waiters_) {
      note_caller();
      ++waiters_;
    }
    Waiter(const Waiter&) = delete;
    ~Waiter() { --waiters_; }

   private:
    std::atomic<int>& waiters_;
  };

  Channel(std::shared_ptr<Control> control, Patience patience);
  ~Channel();
  // A channel for some of these ranks. Each of them gives the same arguments, and only once.
  std::shared_ptr<Channel> branch(uint64_t number, const std::vector<int>& ranks) const;

  // The job as this channel sees it.
  const Job& job() const { return branch_ ? *branch_ : control_->job(); }
  const Key& key() const { return control_->job().key; }
  int job_rank(int rank) const { return members_[rank]; }
  std::vector<std::string> own_addresses() const { return control_->own_addresses(); }

  Seconds timeout() const { return patience_.timeout; }

  // After the ranks have agreed on `terms`: from now on recorder() is set, if there is a timeline.
  void start_recording(const std::vector<std::string>& terms);
  Recorder* recorder() const { return recorder_.get(); }

  // Counts one more collective as started by this rank, and returns its number.
  uint64_t start(const Call& call);
  // Between these two calls, check() speaks of this collective.
  void enter(uint64_t collective, const Call& call);
  void finish();
  // For the thread that runs the collective. Sleeping is cheap, but waking is slow.
  void set_caller_waits(bool waits) { caller_waits_ = waits; }
  Seconds stay_awake() const {
    if (!caller_waits_) return Seconds(0);
    // BatchNorm blocks in every layer, and the peers are never far behind.
    return call_.kind == Call::Kind::kBatchNorm ? kStayAwake : patience_.stay_awake;
  }
  // Some data has moved. The timeout measures silence, not the length of a transfer.
  void progressed() { progress_.fetch_add(1, std::memory_order_relaxed); }
  // From now on, Ctrl-C ends a wait that is getting nowhere.
  void heed_interrupts();
  // The same, with no system call: our handler is put back, if need be, once a wait gets long.
  void forget_interrupts();

  // Throws CommunicationError if the present collective cannot finish.
  void check();
  // Throws if this channel has already failed on this rank.
  void check_usable();
  // Whether a collective has failed because the members of an elastic job have changed.
  bool is_cut_short() const { return control_->is_cut_short(); }
  // Fails the channel on all ranks. The first reason is the one that is kept.
  void record_failure(const std::string& reason);
  // For a rank that leaves in the middle of a transfer.
  void abandon();
  // It is shared with the channel's branches.
  Tally& tally() const { return *tally_; }
  Announcement announce(const Call& call) const { return {call, tally_->known(call.step)}; }
  // Throws an error that shows both calls, unless they are equal.
  void hear(const Call& own, int peer, const Announcement& theirs) const {
    require_same_call(own_rank(), own, job_rank(peer), theirs.call);
    tally_->merge(own.step, theirs.tally);
  }
  // Records the failure, and throws that first reason.
  [[noreturn]] void fail(const std::string& reason);
  // The transport only knows that a socket broke: give the real cause a moment to arrive.
  [[noreturn]] void fail_in_transport(const std::string& symptom);

  void post(int peer, Topic topic, const std::string& value);
  std::string take(int peer, Topic topic) { return take_from(*this, peer, topic); }
  // Waits as part of this channel's collective for what was posted on another.
  std::string take_from(const Channel& other, int peer, Topic topic);

 private:
  Channel(const Channel& parent, uint64_t id, const std::vector<int>& ranks);

  int own_rank() const { return control_->job().rank; }
  void record_locked(const std::string& reason, bool tell_peers);
  [[noreturn]] void fail_locked(const std::string& reason, bool tell_peers = true);
  std::string explain(const Control::Trouble& trouble);
  std::string whom_we_wait_for(Seconds waited);

  const std::shared_ptr<Control> control_;
  const Patience patience_;
  const uint64_t id_;
  std::vector<int> members_;
  std::optional<Job> branch_;
  const std::shared_ptr<Tally> tally_;
  std::atomic<int> waiters_{0};
  std::atomic<uint64_t> started_{0};
  std::atomic<uint64_t> progress_{0};
  bool caller_waits_ = false;
  std::unique_ptr<Recorder> recorder_;

  std::mutex mutex_;
  uint64_t collective_ = 0;
  Call call_;
  uint64_t progress_seen_ = 0;
  Clock::time_point silent_since_;
  Clock::time_point heeding_since_;
  Clock::time_point next_look_;  // for a deadlock
  int warnings_ = 0;
  std::optional<std::string> failure_;
};

}  // namespace pdc
