#pragma once

#include <optional>

#include "core/base/tensor.h"
#include "core/collectives/host_group.h"

namespace pdc {

// Keeps ranks that have run out of data serving the collectives of those that have not.
//
// Between begin() and end(), each step that sends anything is a round, and begins with a roll call.
// If a rank has run out, the first active one then announces each collective, so that the others
// need not know the program.
class Join : public HostGroup::JoinHook {
 public:
  explicit Join(HostGroup& host) : host_(host) {}

  // The team must have one thread.
  void begin();
  void end();
  // Ends it, and fails the job.
  void abandon(const std::string& cause);
  bool is_open() const { return is_open_; }

  // For active ranks. Outside begin() and end() they do nothing, and they never wait for long.
  void begin_round(int runs) { call_roll(true, runs); }
  // Something of the algorithm's own comes next, in which a rank with runs to give takes part.
  void announce(const Call& call) { exchange({Notice::What::kOwn, call}); }
  void end_round();

  // Returns when all ranks have run out, with the `runs` that this one still has to give. While it
  // has any, it calls `take_part` for what was announced, and `fill` for its share of a weighted
  // mean, which returns the weight.
  int serve(int runs, const std::function<void(const Call&)>& take_part,
            const std::function<double(const Call&, const Tensor&)>& fill);

  // This waits for the roll call, if there is one.
  bool all_are_active() { return !is_in_round_ || (first() >= 0 && all_are_active_); }
  // Of all ranks. This waits for the roll call.
  int64_t runs_in_round();
  // Divides this rank's part by that, so that the parts add up to the mean.
  void weigh(DType dtype, const Buffer& buffer);
  // Takes part in a collective that needs no announcing.
  void run(const Call& call, Buffer buffer);

 private:
  // Something that an active rank is about to do.
  struct Notice {
    enum class What : int64_t { kCollective, kOwn, kEnd } what;
    Call call = {};
  };

  int first() override;
  // Makes a plain mean over all ranks one over the runs of this round, and announces the
  // collective.
  void prepare(Call& call, const Buffer& buffer) override;
  void call_roll(bool is_active, int runs);
  // Active ranks give it, and the others get it in return.
  Notice exchange(Notice notice);

  HostGroup& host_;
  bool is_open_ = false, is_in_round_ = false;
  std::shared_ptr<std::vector<int64_t>> roll_;  // by rank: twice its runs, and 1 if it is active
  std::optional<Team::Ticket> roll_call_;
  int first_ = 0;
  int64_t runs_in_round_ = 0;
  bool all_are_active_ = true;
};

}  // namespace pdc
