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

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

}  // namespace

void ShmCounter::publish(uint32_t value) {
  value_ = value;
  if (sleepers_ > 0) syscall(SYS_futex, &value_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void ShmCounter::await(uint32_t value, Channel& channel) {
  uint32_t seen;
  const auto reached = [&] {
    seen = value_;
    return static_cast<int32_t>(seen - value) >= 0;
  };
  for (int spin = 0; spin < kSpins; ++spin, relax()) {
    if (reached()) return;
  }
  for (const auto until = Clock::now() + kYieldTime; Clock::now() < until; sched_yield()) {
    if (reached()) return;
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
