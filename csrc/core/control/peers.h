#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "core/base/job.h"
#include "core/control/link.h"

namespace pdc {

// How a Control reaches the other ranks of its job. Each gets a sender's messages in order.
class Peers {
 public:
  // Called on one thread, with each message and then, if the connection ends, with none.
  using Handler = std::function<void(int peer, const std::optional<Message>&)>;

  virtual ~Peers() = default;

  // The elastic job of which these ranks are the present members, if they are.
  virtual const Job* whole_job() const { return nullptr; }
  // A message for a peer that has not yet connected is kept until it has.
  virtual void send(int peer, const Message& message) = 0;
  // To every peer that is connected, or ever will be.
  virtual void announce(const Message& message) = 0;
  // Where other hosts may reach this rank, the best first. None while that is not yet known.
  virtual std::vector<std::string> own_addresses() const = 0;
  // Returns when all messages have been handed to the kernel, or after a second.
  virtual void flush() = 0;

  // The defaults of the rest are for ranks that are all connected with each other.

  // Connects, with nothing to say yet.
  virtual void reach(int /*peer*/) {}
  // Stops calling a peer that is known to have ended.
  virtual void give_up_on(int /*peer*/) {}
  // As announce(), for a handler. It goes out with whatever else has come at the same time, so that
  // a hub needs far fewer than a write for every pair of ranks when all of them leave.
  virtual void relay(const Message& /*message*/) {}
  virtual bool has_connected(int /*peer*/) const { return true; }
  // Why a handshake has failed that may have been with a rank that is still missing; or nothing.
  // Any stranger can bring one about, so this is to be shown, and never to end a job.
  virtual std::string refusal() const { return {}; }
  // The peers that no hub is left to speak of, and that have turned our calls away for a while.
  virtual std::vector<int> vanished() const { return {}; }
  // When rank 0 or the view began, in microseconds since 1970. It tells apart the runs of one job.
  virtual uint64_t run() const { return 0; }
};

}  // namespace pdc
