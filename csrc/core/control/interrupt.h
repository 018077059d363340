// Python acts on Ctrl-C only after a blocked op has returned, so waits look for it themselves.
#pragma once

#include "core/base/clock.h"

namespace pdc {

// Puts a handler in front of the process's SIGINT handler, which still runs. Cheap to repeat, and
// needs repeating, because signal.signal() takes ours away.
void listen_for_interrupts();

// When SIGINT last arrived; the clock's epoch if it never has.
Clock::time_point last_interrupt();

}  // namespace pdc
