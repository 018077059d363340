#pragma once

#include <mutex>

#include "core/transport/transport.h"
#include "paddle/phi/core/distributed/gloo_comm_context.h"

namespace pdc {

using GlooContext = std::unique_ptr<phi::distributed::GlooCommContext>;

// These use connections on which both ends have proved the key.

// One context of all members, whatever the setup's peers.
GlooContext connect_all(TransportSetup setup);
// By member, a context of two for each peer, in which the earlier is rank 0. Hold `posting` to
// start a transfer. `on_failure` is called on Gloo's thread, if a transfer may never end.
std::vector<GlooContext> connect_each(const TransportSetup& setup,
                                      std::shared_ptr<std::timed_mutex> posting,
                                      const std::function<void()>& on_failure);

}  // namespace pdc
