#pragma once

#include <optional>

#include "core/collectives/team.h"
#include "core/training/tensor.h"

namespace pdc {

// Keeps ranks that have run out of data serving the collectives of those that have not.
//
// Each step that sends anything is a round, and begins with a roll call. If a rank has run out,
// the first active one then announces each collective, so that the others need not know the
// program.
class Join : public Seat::Escort {
 public:
  // Something that an active rank is about to do.
  struct Notice {
    enum class What : int64_t { kCollective, kRows, kMeeting, kEnd } what;
    Call call = {};  // for kRows, its bucket is the table
  };

  // In a full round each rank gives the mean of so many `runs`. The team must have one thread.
  Join(Seat& seat, int runs) : seat_(seat), runs_(runs) { seat_.set_escort(this); }
  ~Join() { seat_.set_escort(nullptr); }

  // A rank that has run out may still have some `runs` to give. This does not wait.
  void begin_round(bool is_active, int runs);
  // Only active ranks call this.
  void end_round();
  // These wait for the roll call. The runs are those of all ranks.
  bool any_is_active() { return first() >= 0; }
  int64_t runs_in_round();
  int first() override;

  // Active ranks give it, and the others get it in return.
  Notice announce(Notice notice);
  // Makes a mean over all ranks one over the runs of this round, and announces the collective.
  void prepare(Call& call, const Buffer& buffer) override;
  // Multiplies this rank's part by its weight in the round, so that the parts add up to the mean.
  void weigh(DType dtype, const Buffer& buffer);
  // Takes part in a collective that needs no announcing.
  void run(const Call& call, Buffer buffer);

 private:
  Seat& seat_;
  const int runs_;
  bool is_in_round_ = false;
  std::shared_ptr<std::vector<int64_t>> roll_;  // by rank: twice its runs, and 1 if it is active
  std::optional<Team::Ticket> roll_call_;
  int first_ = 0;
  int64_t runs_in_round_ = 0;
  bool all_are_active_ = true;
};

}  // namespace pdc
