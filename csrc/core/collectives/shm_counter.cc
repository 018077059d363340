#include "core/collectives/shm_counter.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <utility>

namespace pdc {
namespace {

// A peer at work on the same collective is a few microseconds away.
constexpr int kSpins = 200;
// Yielding lets a peer that shares this core run, and costs less than being woken.
constexpr std::chrono::microseconds kYieldTime{200};
// Waking can take longer than that, above all in a virtual machine. Ranks that went to sleep
// meanwhile would go on waking each other in turn, at every round.
constexpr std::chrono::microseconds kWakingTime{2000};
// Yielding to other work loses a whole time slice, whereas a sleeper gets the core back at once.
constexpr std::chrono::microseconds kLongYield{1000};
constexpr std::chrono::milliseconds kBusyTime{20};

long times_displaced() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_nivcsw;
}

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

template <typename Reached>
bool ShmWaiter::yield_until(Reached reached) {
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
    const auto since_wakeup = now.time_since_epoch() - Clock::duration(last_wakeup_);
    const bool peer_is_waking = since_wakeup < kWakingTime && now - start < kWakingTime;
    if (is_busy || (now - start > kYieldTime + channel_.stay_awake() && !peer_is_waking))
      return false;
  }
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
  if (yield_until(reached)) return;
  for (;; channel_.check()) {
    const timespec tick{0, std::chrono::nanoseconds(kTick).count()};
    ++counter.sleepers;
    if (!reached()) syscall(SYS_futex, &counter.value, FUTEX_WAIT, seen, &tick, nullptr, 0);
    --counter.sleepers;
    if (reached()) return;
  }
}

}  // namespace pdc
