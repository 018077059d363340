#pragma once

#include <string>
#include <vector>

#include "core/control/channel.h"

namespace pdc {

// The addresses on which other hosts may reach this rank, the best first. It waits for its name.
std::vector<std::string> await_own_addresses(Channel& channel);

// The one on which this rank lets a library listen for some ranks, which must all call this. Theirs
// are of one family if they can be, because Gloo cannot mix IPv4 and IPv6.
std::string choose_own_address(Channel& channel, const std::vector<int>& ranks);

}  // namespace pdc
