#pragma once

#include <map>
#include <memory>

#include "core/elastic/status.h"

namespace pdc {

// One process's part in agreeing on who is in an elastic job. It has no clock and no socket: its
// owner tells it what happens, and sends its status to the peers that take_news() names.
//
// A leader, which is merely the first member that a process is linked with, proposes a view of
// processes that are ready and all linked with each other. A view is committed once all its members
// have accepted it, and trains only once all have installed it. A process accepts one for each time
// that it becomes ready, and after that installs no earlier one. The members of a proposal must be
// a majority of the latest committed view, and of every later proposal. So any two that might train
// have a process in common.
//
// The dead leave those majorities' denominators. That is safe only if whoever counts a death knows
// all that the dead process had accepted. So a process tells its linked outsiders of a proposal
// before it accepts, and bury() has a condition.
//
// The leader is also the hub: it tells all, and the others tell only those who listen. So a change
// takes a few messages for each member. To the rules above, a status that is held back is only
// late.
class Membership {
 public:
  struct News {
    std::string status;
    std::vector<ProcessId> audience;
    std::set<ProcessId> deaths;  // since the last. A new view's history no longer has them
  };

  Membership(ProcessId own, int places, int min_ranks, int root = -1);

  // A new connection, also to a peer that had one. What was under way on that is lost.
  void link(ProcessId peer);
  void hear(ProcessId peer, Status status);
  // It has been silent for too long.
  void lose(ProcessId peer);
  // It has ended, and cannot have lost this process before that.
  void bury(ProcessId peer);
  // `now` is in microseconds since 1970. With `may_start_short`, a first view need not be full.
  // Returns whether that may have changed the status.
  bool set_time(uint64_t now, bool may_start_short);

  // Gives up the installed view.
  void get_ready();
  // As a newcomer of the installed view, it has been given the model.
  void note_state();
  // All members of the installed view have made the last step.
  void finish();
  // For good. Its owner must do nothing more than send the status.
  void leave();

  ProcessId own() const { return own_; }
  const Status& status() const { return status_; }
  News take_news();
  // The last that it has accepted.
  const View& view() const { return view_; }
  bool is_in_view() const { return status_.phase >= Status::Phase::kInstalled; }
  // Whether a member of the installed view will do no more in it.
  bool has_quit(const View::Member& member) const;
  // Whether a process waits that the next view would have. Only the view's leader knows.
  bool has_applicant() const;
  // The job had been started before the start to which this process belongs.
  bool is_superseded() const { return is_superseded_; }
  // Those of the latest view that may be alive and have the model.
  std::vector<ProcessId> possible_holders() const;
  ProcessId leader() const;
  std::vector<ProcessId> peers() const;
  // Why it is in no view; or nothing, if only its leader can tell.
  std::string explain_wait() const;
  // All that its future depends on, for a model checker.
  std::string memory() const;

 private:
  using Statuses = std::map<int, std::pair<ProcessId, const Status*>>;  // by place

  struct Peer {
    ProcessId id;
    std::shared_ptr<const Status> status = {};  // the last that it has sent
    bool is_behind = true;                      // it lacks our present status
    // Of the last that it was sent.
    bool thinks_we_listen = true;
    uint64_t start = 0;
  };

  // Where that process is in `peers_`, or would be.
  size_t index_of(ProcessId id) const;
  bool is_linked(ProcessId id) const;
  void unlink(ProcessId peer);
  void cut(ProcessId peer);
  void advance();
  void turn_ready();
  void follow_attempt();
  void answer_proposal();
  void propose();
  // Null unless it has been heard.
  const Status* status_of(ProcessId id) const;
  bool is_foreign(const Status* status) const;
  bool holds_state(ProcessId id, const Status& status) const;
  // Of the processes that a view could have now. None if it is better to wait for some.
  std::optional<Statuses> candidates() const;
  // Why those may not form a view; or nothing.
  std::string obstacle(const Statuses& chosen) const;
  // Whether the others follow a leader that this one cannot reach, and could go on as well with it.
  bool has_rival(const Statuses& chosen) const;
  // The place whose values a first view of those would start with.
  static int root_of(const Statuses& chosen);

  ProcessId own_;
  int places_, min_ranks_;
  Status status_;
  View view_;
  std::vector<Peer> peers_;      // that are linked, by place
  std::set<ProcessId> cut_off_;  // since the view was installed
  std::set<ProcessId> deaths_;
  std::string sent_;
  uint64_t now_ = 0;
  bool may_start_short_ = false, has_trained_ = false, has_left_ = false, is_superseded_ = false;
};

}  // namespace pdc
