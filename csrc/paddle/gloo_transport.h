#pragma once

#include "core/collectives/transport.h"

namespace pdc {

// A Transport over the Gloo inside Paddle.
std::unique_ptr<Transport> connect_gloo(const TransportSetup& setup);

}  // namespace pdc
