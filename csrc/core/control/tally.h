#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <mutex>

namespace pdc {

// Finds out whether all replicas have the same sample in a step, with no message of its own. What
// a rank knows travels beside its calls, so once any collective of the step has ended, all know.
class Tally {
 public:
  // What a rank knows is a sample that all so far have had, or one of these.
  static constexpr uint64_t kNothing = 0, kUnequal = 1;

  void add_sample(uint64_t step, uint64_t sample) { merge(step, std::max(sample, kUnequal + 1)); }

  void merge(uint64_t step, uint64_t heard) {
    if (heard == kNothing) return;
    std::lock_guard lock(mutex_);
    uint64_t& known = entry(step);
    known = known == kNothing || known == heard ? heard : kUnequal;
  }

  uint64_t known(uint64_t step) {
    if (step == 0) return kNothing;
    std::lock_guard lock(mutex_);
    return entry(step);
  }

 private:
  struct Entry {
    uint64_t step = 0, known = kNothing;
  };

  uint64_t& entry(uint64_t step) {
    for (Entry& each : entries_) {
      if (each.step == step) return each.known;
    }
    entries_ = {Entry{step}, entries_[0]};
    return entries_[0].known;
  }

  std::mutex mutex_;
  std::array<Entry, 2> entries_;  // one of a rank's threads may be a step ahead of another
};

}  // namespace pdc
