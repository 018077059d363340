#pragma once

#include "core/base/clock.h"
#include "core/base/job.h"
#include "core/transport/transport.h"

namespace pdc {

// Connects as the transport "gloo" does, but gives the connections to Paddle's own collective ops,
// as a ring. The factory returns no Transport. A process can serve only one job so, because those
// ops stay with the first ring that they use.
TransportFactory connect_paddle_ring(const std::string& ring, const Job& job, Seconds timeout);

}  // namespace pdc
