#pragma once

#include <mutex>

#include "core/transport/transport.h"
#include "paddle/phi/core/distributed/gloo_comm_context.h"

namespace pdc {

using GlooContext = std::unique_ptr<phi::distributed::GlooCommContext>;

// These use connections on which both ends have proved the key.

// One context of all members, whatever the setup's peers.
GlooContext connect_all(TransportSetup setup);
// A context of two, in which the earlier member is rank 0.
struct GlooPeer {
  GlooContext context;
  std::unique_ptr<class GlooLine> line;  // if the setup has turns
};
// By member. Hold `posting` to start a transfer on a context. `on_failure` is called on Gloo's
// thread, if a transfer may never end.
std::vector<GlooPeer> connect_each(const TransportSetup& setup,
                                   std::shared_ptr<std::timed_mutex> posting,
                                   const std::function<void()>& on_failure);

}  // namespace pdc
