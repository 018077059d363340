#pragma once

#include "core/collectives/host_group.h"

namespace pdc {

// The runs of a replica in an elastic job. A round is a run in which the replicas meet. If the view
// ends in one, the run is void: its other ops of ours do nothing, and no update is due.
class Rounds {
 public:
  enum class Mode {
    kUsual,
    kVoid,     // from the start
    kApart,    // where replicas update alone: it puts off the round that may be due
    kOverdue,  // there, it is a round in any case
  };
  enum class Outcome { kVoid, kNoRound, kRound, kRoundBeforeChange };

  Rounds(HostGroup& host, bool is_elastic) : host_(host), is_elastic_(is_elastic) {}

  bool is_elastic() const { return is_elastic_; }
  Mode mode() const { return mode_; }
  bool is_void() const { return mode_ == Mode::kVoid; }

  // Between runs. If any replica wants a change of members, all know so after the next round.
  void prepare(Mode mode, bool wants_change);
  Outcome take_outcome();

  // Before a round's first collective.
  void begin(uint64_t step);
  // Returns whether the error that an op has thrown only makes the run void.
  bool absorbs_failure();

 private:
  HostGroup& host_;
  const bool is_elastic_;
  Mode mode_ = Mode::kUsual;
  bool wants_change_ = false;
  std::shared_ptr<int64_t> wishes_;
  Team::Ticket ticket_ = 0;
};

}  // namespace pdc
