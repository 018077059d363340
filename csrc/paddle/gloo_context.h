#pragma once

#include "core/transport/transport.h"
#include "paddle/phi/core/distributed/gloo_comm_context.h"

namespace pdc {

// Gloo among the members, over connections on which both ends have proved the key.
std::unique_ptr<phi::distributed::GlooCommContext> connect_context(const TransportSetup& setup);

}  // namespace pdc
