#pragma once

#include <atomic>
#include <cstdint>

#include "core/control/channel.h"

namespace pdc {

// A count in shared memory that one rank raises and the others wait on. It may wrap around.
class ShmCounter {
 public:
  // When any counter of the group last woke a rank, in ticks of the Clock.
  using LastWakeup = std::atomic<int64_t>;

  void publish(uint32_t value, LastWakeup& last_wakeup);
  // Spins briefly, unless a peer needs this core, and then sleeps.
  void await(uint32_t value, bool shares_core, const LastWakeup& last_wakeup, Channel& channel);

 private:
  std::atomic<uint32_t> value_;
  std::atomic<uint32_t> sleepers_;
};

}  // namespace pdc
