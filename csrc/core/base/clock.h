#pragma once

#include <chrono>

namespace pdc {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// No wait sleeps longer than this before it looks at the health of the job.
constexpr std::chrono::milliseconds kTick{50};

}  // namespace pdc
