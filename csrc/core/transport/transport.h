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
    // For a receive in turn. False if wait() would sleep, and looking again is the faster way.
    virtual bool has_come() { return true; }
  };

  virtual ~Transport() = default;

  // Neither blocks. A send matches the receive with the same tag, which must have room for it.
  virtual std::unique_ptr<Transfer> send(int to, uint64_t tag, const void* data, size_t bytes) = 0;
  virtual std::unique_ptr<Transfer> receive(int from, uint64_t tag, void* data, size_t bytes) = 0;
  // The same for short messages, each of which its receiver waits for in the order of sending. Only
  // that wait has to move it, and the send may sleep until earlier ones have been waited for. So a
  // transport can do without a thread between the network and its caller.
  virtual std::unique_ptr<Transfer> send_in_turn(int to, uint64_t tag, const void* data,
                                                 size_t bytes) {
    return send(to, tag, data, bytes);
  }
  virtual std::unique_ptr<Transfer> receive_in_turn(int from, uint64_t tag, void* data,
                                                    size_t bytes) {
    return receive(from, tag, data, bytes);
  }
  // Ends present and future waits. May be called from any thread.
  virtual void abort() = 0;
};

// What a transport needs in order to connect. It must take no caller that has not proved the key.
struct TransportSetup : Pairing {
  bool has_turns = false;  // whether any message will be sent in turn
};

using TransportFactory = std::function<std::unique_ptr<Transport>(const TransportSetup&)>;

// Gloo is inside Paddle, so the shim adds it when it is loaded.
Table<TransportFactory>& transports();
// It is looked up when it connects, which a job on one host never does.
TransportFactory transport_named(const std::string& name);

}  // namespace pdc
