#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "core/base/table.h"
#include "core/control/pairing.h"

namespace pdc {

// Moves bytes between hosts, and knows nothing else. Members are numbered from 0, and it reaches
// those that its setup has as peers.
class Transport {
 public:
  // A send or receive under way. Its memory must stay valid until it is destroyed.
  class Transfer {
   public:
    virtual ~Transfer() = default;
    // Sleeps, with no time limit. Throws if the connection breaks, or after abort().
    virtual void wait() = 0;
  };

  virtual ~Transport() = default;

  // Neither blocks. A send matches the receive with the same tag, which must have room for it.
  virtual std::unique_ptr<Transfer> send(int to, uint64_t tag, const void* data, size_t bytes) = 0;
  virtual std::unique_ptr<Transfer> receive(int from, uint64_t tag, void* data, size_t bytes) = 0;
  // Ends present and future waits. May be called from any thread.
  virtual void abort() = 0;
};

// What a transport needs in order to connect. It must take no caller that has not proved the key.
using TransportSetup = Pairing;

using TransportFactory = std::function<std::unique_ptr<Transport>(const TransportSetup&)>;

// Gloo is inside Paddle, so the shim adds it when it is loaded.
Table<TransportFactory>& transports();
// It is looked up when it connects, which a job on one host never does.
TransportFactory transport_named(const std::string& name);

}  // namespace pdc
