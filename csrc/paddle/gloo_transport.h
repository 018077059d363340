#pragma once

#include "core/base/clock.h"
#include "core/collectives/transport.h"
#include "core/control/job.h"

namespace pdc {

// A Transport over the Gloo inside Paddle.
std::unique_ptr<Transport> connect_gloo(const TransportSetup& setup);

// Connects in the same way, but gives the connections to Paddle's own collective ops, as a ring.
// The factory returns no Transport. A process can serve only one job so, because those ops stay
// with the first ring that they use.
TransportFactory connect_paddle_ring(const std::string& ring, const Job& job, Seconds timeout);

}  // namespace pdc
