#pragma once

#include <string>
#include <vector>

#include "core/device/device.h"

namespace pdc {

// Finds replicas whose parameters have come apart, for example because one rank loaded weights.
//
// The full check compares checksums of all values. Between two of those, each update offers a
// sample, which travels with its calls. Samples that differ only bring the full check forward.
// A fused update reads all of a parameter, so what it has found changed joins the next sample.
class DriftCheck {
 public:
  // The first `trained` of the variables are those that the optimizer writes.
  DriftCheck(HostGroup& host, Device& device, std::vector<std::string> names, size_t trained)
      : host_(host), device_(device), names_(std::move(names)), trained_(trained) {}

  // A full check falls due with steps 1, 2, 4 ... 64 and every 100th since the last restart().
  void count_step();
  // The variables have just been set anew.
  void restart() {
    steps_ = 0;
    were_equal_ = false;
    digests_.clear();
  }

  // Returns whether it has compared. If the replicas differ it throws on all, and then stays due.
  // A difference that rounding in the optimizer explains is mended from the first replica instead.
  bool compare_if_due(uint64_t step, const Tensors& variables);
  void compare(uint64_t step, const Tensors& variables);
  [[noreturn]] void report(uint64_t step, size_t variable, const std::string& finding) const;

  // Before the step's first collective.
  void offer_sample(uint64_t step, const Tensors& variables);
  // Once any collective of that step has ended. Compares in full if the samples differed.
  void heed_samples();
  // Replicas that round differently never have equal samples. So once some have been mended, each
  // offers only what has changed since its own last update, which it must be shown.
  bool follows_updates() const { return has_mended_; }
  void note_update(const Tensors& variables);

  void note_digests(size_t variable, uint64_t before, uint64_t after);
  // Whether anything but a fused update has changed it since the replicas were last found equal.
  // False where that is not known, or where replicas round differently.
  bool was_set(size_t variable, const char* data, size_t bytes) const;

  // A hash of what a run is fed. Returns whether more are wanted.
  bool note_feed(uint64_t hash);

 private:
  struct Followed {
    uint64_t as_left;
    uint64_t changes = 0;  // a hash of what others have made of it
  };

  void judge(const Call& call, const Tensors& variables, const std::vector<float>& suspect);

  HostGroup& host_;
  Device& device_;
  const std::vector<std::string> names_;
  const size_t trained_;
  uint64_t steps_ = 0;
  bool is_due_ = false;
  bool were_equal_ = false;
  bool has_mended_ = false;
  uint64_t sampled_step_ = 0;
  Tensors sampled_;
  std::vector<uint64_t> after_update_;
  std::vector<std::optional<Followed>> digests_;  // by variable
  int feeds_ = 0;
  uint64_t fed_ = 0;
  bool has_compared_feeds_ = false;
};

}  // namespace pdc
