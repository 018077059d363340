// The threads of this process that might make the collective for which another rank waits.
#pragma once

#include <vector>

namespace pdc {

// This thread makes collectives, for as long as it lives.
void note_caller();

// Only the script's runtime knows its threads. `count` is given the system's ids of the noted ones.
// Without it there is taken to be one caller.
void set_caller_counter(int (*count)(const std::vector<long>& noted));

// Whether there are no callers beside so many. False if that is not known within a moment.
bool are_all_callers(int threads);

}  // namespace pdc
