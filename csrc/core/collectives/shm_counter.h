#pragma once

#include <atomic>
#include <cstdint>

#include "core/base/yielder.h"
#include "core/control/channel.h"

namespace pdc {

// A count in shared memory that one rank raises and the others wait on. It may wrap around.
struct ShmCounter {
  std::atomic<uint32_t> value;
  std::atomic<uint32_t> sleepers;
};

// One rank's way to a group's counters. A wait spins, then yields, and then sleeps, and leaves out
// the first two where they would keep others from this core.
class ShmWaiter {
 public:
  // When any rank of the group last woke another, in ticks of the Clock. It is in shared memory.
  using LastWakeup = std::atomic<int64_t>;

  ShmWaiter(Channel& channel, LastWakeup& last_wakeup)
      : channel_(channel), last_wakeup_(last_wakeup) {}

  void publish(ShmCounter& counter, uint32_t value);
  void await(ShmCounter& counter, uint32_t value);
  void set_shares_core_with_peer(bool shares) { shares_core_ = shares; }

 private:
  Channel& channel_;
  LastWakeup& last_wakeup_;
  bool shares_core_ = false;
  Yielder yielder_;
};

}  // namespace pdc
