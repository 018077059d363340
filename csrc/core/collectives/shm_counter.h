#pragma once

#include <atomic>
#include <cstdint>

#include "core/control/channel.h"

namespace pdc {

// A count in shared memory that one rank raises and the others wait on. It may wrap around.
class ShmCounter {
 public:
  void publish(uint32_t value);
  // Spins briefly, then sleeps.
  void await(uint32_t value, Channel& channel);

 private:
  std::atomic<uint32_t> value_;
  std::atomic<uint32_t> sleepers_;
};

}  // namespace pdc
