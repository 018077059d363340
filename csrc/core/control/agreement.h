#pragma once

#include <string>
#include <vector>

#include "core/control/channel.h"

namespace pdc {

// What must be equal on all ranks: entries of one line each, and a hash of them.
struct Terms {
  std::string fingerprint;
  std::vector<std::string> entries;
};

// Waits for all ranks. If their terms differ, throws on each, showing the first entry that does.
// Returns rank 0's `proposal`, for what has to be alike but is no reason to fail.
uint64_t require_agreement(Channel& channel, const Terms& terms, uint64_t proposal = 0);

}  // namespace pdc
