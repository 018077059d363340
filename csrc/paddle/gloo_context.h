#pragma once

#include <mutex>

#include "core/transport/transport.h"
#include "paddle/phi/core/distributed/gloo_comm_context.h"

namespace pdc {

// Gloo among the members, over connections on which both ends have proved the key. Hold `posting`
// to start a transfer.
std::unique_ptr<phi::distributed::GlooCommContext> connect_context(
    const TransportSetup& setup,
    std::shared_ptr<std::timed_mutex> posting = std::make_shared<std::timed_mutex>());

}  // namespace pdc
