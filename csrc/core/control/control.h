#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/control/mesh.h"
#include "core/control/survey.h"
#include "core/trace/timeline.h"

namespace pdc {

// What this process knows of the other ranks: who has died, who has left, and how far each has
// come. One Control serves all communicators of a process, each on a channel of its own. Channels
// of the whole job are numbered as they are opened, so all ranks must open those in the same order.
//
// What concerns the whole job is announced, and the hubs pass it on. So it may arrive many times.
class Control {
 public:
  // Why a collective can never finish.
  struct Trouble {
    enum class Kind { kDied, kGaveUp, kExited, kViewEnded } kind;
    int rank;
    std::string reason = {};  // for kGaveUp and kViewEnded
    // The last collective that the rank is known to have finished, and when we heard of its
    // trouble.
    uint64_t finished = 0;
    Clock::time_point heard = {};
  };
  enum class Asking { kAll, kConnected };

  // A channel of only some ranks has this bit in its number.
  static constexpr uint64_t kBranchBit = uint64_t{1} << 63;

  // It must not wait for a call of the handler.
  using Connector = std::function<std::unique_ptr<Peers>(const Job&, Peers::Handler)>;

  // By default the ranks are connected by a Mesh.
  explicit Control(Job job, const Connector& connect = {});

  const Job& job() const { return job_; }
  std::vector<std::string> own_addresses() const { return peers_->own_addresses(); }
  std::string refusal() const { return peers_->refusal(); }

  uint64_t open_channel();
  // Among some ranks, which have agreed on a number that is no count.
  void open_channel(uint64_t channel, const std::vector<int>& members);
  void close_channel(uint64_t channel);
  // Tells the peers that this process is exiting of its own accord.
  void leave();

  // Collectives are numbered from 1 on each channel.
  void mark_started(uint64_t channel, uint64_t collective, const Call& call);
  void mark_finished(uint64_t channel, uint64_t collective);
  void give_up(uint64_t channel, const std::string& reason);
  std::optional<Trouble> trouble(uint64_t channel, uint64_t collective);
  // Whether that has ever been the end of an elastic job's view.
  bool is_cut_short();
  // In an elastic job, the next view makes its connections anew. In any other it does nothing.
  void end_view(const std::string& reason);
  std::string why_view_ended();
  // Asks the channel's other members that are not known to have died, for about a second.
  Survey survey(uint64_t channel, Asking asking);
  // The same for one rank, which may be this one, and need be no member.
  std::optional<Progress> ask(int rank, uint64_t channel);
  // What this rank tells those who ask, until that collective ends.
  void set_blocked(const Wait& wait);
  // Ends a peer's wait on a channel that this rank need not have opened.
  void release(int peer, uint64_t channel, const std::string& reason);
  // Whether the peer has been there, even if it is silent now.
  bool has_come(int peer);

  // Small values for setting up a channel. take() waits for one tick at most.
  void post(int peer, uint64_t channel, uint64_t topic, const std::string& value);
  std::optional<std::string> take(int peer, uint64_t channel, uint64_t topic);

  // Null unless the environment now asks for one. A call must follow a rendezvous.
  Timeline* timeline();
  // Has rank 0's time noted in the timeline, when its answer comes.
  void ask_for_time();

 private:
  struct Channel {
    bool open = false;
    bool has_failed = false;
    std::set<int> members;  // none for the whole job
    Progress own;
    std::map<int, Progress> peers_closed;  // as each left it
    std::map<std::pair<int, uint64_t>, std::string> mail;
    std::optional<Trouble> given_up;

    bool has(int rank) const { return members.empty() || members.count(rank) > 0; }
  };

  std::optional<Trouble> find_trouble(uint64_t channel, uint64_t collective);
  void handle(int peer, const std::optional<Message>& message);
  // Returns whether it is news.
  bool learn(int peer, const Message& notice);
  void note_death(int rank, int witness);
  Survey collect(std::unique_lock<std::mutex>& lock, uint64_t channel, Survey known);
  Progress progress_on(uint64_t channel);
  void close_locked(uint64_t channel);
  void tell_members(Message notice);
  // As that, in the name of the rank that the notice has.
  void spread(const Message& notice);

  const Job job_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<uint64_t, Channel> channels_;
  uint64_t channels_opened_ = 0;
  bool all_have_come_ = false;
  std::map<uint64_t, Survey> surveys_;  // under way
  uint64_t surveys_begun_ = 0;
  Wait blocked_;
  // With the time by which what each has sent on connections of its own must have come too.
  std::map<int, Clock::time_point> exited_;
  std::set<int> dead_;
  std::optional<Trouble> first_death_;
  std::unique_ptr<Timeline> timeline_;
  std::optional<Trouble> view_ended_;
  bool is_cut_short_ = false;
  Peers* peers_;                        // also while they are being destroyed
  std::unique_ptr<Peers> owned_peers_;  // last: their thread calls handle()
};

}  // namespace pdc
