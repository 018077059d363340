#pragma once

#include <sched.h>

#include <utility>

#include "core/base/clock.h"

namespace pdc {

// Waits awake. Yielding lets a peer that shares this core run, and costs less than being woken.
class Yielder {
 public:
  // Returns false once `goes_on(now, waited)` has, or if other work needs the core.
  template <typename Reached, typename GoesOn>
  bool yield_until(Reached reached, GoesOn goes_on) {
    const auto start = Clock::now();
    if (start < core_is_busy_until_) return false;
    const long displaced = times_displaced();
    for (auto before = start;;) {
      sched_yield();
      const auto now = Clock::now();
      // Time that a hypervisor takes displaces nothing, and sleeping would not bring it back.
      const bool is_busy =
          now - std::exchange(before, now) > kLongYield && times_displaced() > displaced;
      if (is_busy) core_is_busy_until_ = now + kBusyTime;
      if (reached()) return true;
      if (is_busy || !goes_on(now, now - start)) return false;
    }
  }

 private:
  // Yielding to other work loses a whole time slice, whereas a sleeper gets the core back at once.
  static constexpr std::chrono::microseconds kLongYield{1000};
  static constexpr std::chrono::milliseconds kBusyTime{20};

  static long times_displaced();

  Clock::time_point core_is_busy_until_;
};

}  // namespace pdc
