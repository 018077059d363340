// Finds ranks that wait for each other in different collectives.
#pragma once

#include <optional>
#include <string>

#include "core/control/control.h"

namespace pdc {

// For a rank whose every caller waits for `own`. Each call takes one look, and leaves a hint for
// the other ranks' next. If this rank is in a cycle of waits, it fails the others' channels, and
// returns the reason.
std::optional<std::string> break_deadlock(Control& control, Wait own);

}  // namespace pdc
