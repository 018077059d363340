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
void require_agreement(Channel& channel, const Terms& terms);

}  // namespace pdc
