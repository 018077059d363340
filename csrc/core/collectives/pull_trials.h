#pragma once

#include <algorithm>
#include <cmath>

namespace pdc {

// The kernel's one copy is faster than our two on some processors, and far slower on others. So the
// first calls of one kind and size take turns, and the faster way stays. It changes no result.
class PullTrials {
 public:
  // The least seconds a byte so far.
  struct Times {
    double boxed = INFINITY, pulled = INFINITY;

    void merge(const Times& other) {
      *this = {std::min(boxed, other.boxed), std::min(pulled, other.pulled)};
    }
  };

  bool is_over() const { return calls_ >= kCalls; }
  bool pulls() const { return is_over() ? has_won_ : calls_ % 2 == 1; }
  const Times& times() const { return times_; }

  // After a call, with all members' times from before it. The last trial pulls, which shows those.
  void note(double seconds_a_byte, const Times& of_all) {
    times_.merge(pulls() ? Times{INFINITY, seconds_a_byte} : Times{seconds_a_byte, INFINITY});
    has_won_ = of_all.pulled < of_all.boxed;
    ++calls_;
  }

 private:
  static constexpr int kCalls = 8;

  int calls_ = 0;
  Times times_;
  bool has_won_ = false;
};

}  // namespace pdc
