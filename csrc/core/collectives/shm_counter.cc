#include "core/collectives/shm_counter.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

namespace pdc {
namespace {

// A peer at work on the same collective is a few microseconds away.
constexpr int kSpins = 200;
// Yielding lets a peer that shares this core run, and costs less than being woken.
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

void ShmCounter::publish(uint32_t value, LastWakeup& last_wakeup) {
  value_ = value;
  if (sleepers_ == 0) return;
  last_wakeup = Clock::now().time_since_epoch().count();
  syscall(SYS_futex, &value_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void ShmCounter::await(uint32_t value, bool shares_core, const LastWakeup& last_wakeup,
                       Channel& channel) {
  uint32_t seen;
  const auto reached = [&] {
    seen = value_;
    return static_cast<int32_t>(seen - value) >= 0;
  };
  for (int spin = 0; spin < (shares_core ? 1 : kSpins); ++spin, relax()) {
    if (reached()) return;
  }
  for (const auto start = Clock::now();; sched_yield()) {
    if (reached()) return;
    const auto now = Clock::now();
    const auto since_wakeup = now.time_since_epoch() - Clock::duration(last_wakeup);
    const bool peer_is_waking = since_wakeup < kWakingTime && now - start < kWakingTime;
    if (now - start > kYieldTime + channel.stay_awake() && !peer_is_waking) break;
  }
  for (;; channel.check()) {
    const timespec tick{0, std::chrono::nanoseconds(kTick).count()};
    ++sleepers_;
    if (!reached()) syscall(SYS_futex, &value_, FUTEX_WAIT, seen, &tick, nullptr, 0);
    --sleepers_;
    if (reached()) return;
  }
}

}  // namespace pdc
