#include "core/collectives/shm_counter.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

namespace pdc {
namespace {

// A peer at work on the same collective is a few microseconds away.
constexpr int kSpins = 200;
constexpr std::chrono::microseconds kYieldTime{200};
// Waking can take longer than that, above all in a virtual machine. Ranks that went to sleep
// meanwhile would go on waking each other in turn, at every round.
constexpr std::chrono::microseconds kWakingTime{2000};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

}  // namespace

void ShmWaiter::publish(ShmCounter& counter, uint32_t value) {
  counter.value = value;
  if (counter.sleepers == 0) return;
  last_wakeup_ = Clock::now().time_since_epoch().count();
  syscall(SYS_futex, &counter.value, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void ShmWaiter::await(ShmCounter& counter, uint32_t value) {
  uint32_t seen;
  const auto reached = [&] {
    seen = counter.value;
    return static_cast<int32_t>(seen - value) >= 0;
  };
  for (int spin = 0; spin < (shares_core_ ? 1 : kSpins); ++spin, relax()) {
    if (reached()) return;
  }
  const auto goes_on = [this](Clock::time_point now, Clock::duration waited) {
    const auto since_wakeup = now.time_since_epoch() - Clock::duration(last_wakeup_);
    return waited <= kYieldTime + channel_.stay_awake() ||
           (since_wakeup < kWakingTime && waited < kWakingTime);
  };
  if (yielder_.yield_until(reached, goes_on)) return;
  for (;; channel_.check()) {
    const timespec tick{0, std::chrono::nanoseconds(kTick).count()};
    ++counter.sleepers;
    if (!reached()) syscall(SYS_futex, &counter.value, FUTEX_WAIT, seen, &tick, nullptr, 0);
    --counter.sleepers;
    if (reached()) return;
  }
}

}  // namespace pdc
