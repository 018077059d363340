#pragma once

#include "core/control/link.h"
#include "core/elastic/status.h"

namespace pdc {

// How a Member reaches the processes at the other places. One thread calls wait() and serve() in
// turn. Only wait() and wake() may run beside another call.
class Links {
 public:
  struct Event {
    enum class Kind {
      kLinked,
      kMessage,
      kEnded,   // the connection. Its peer may yet be linked again
      kLost,    // it has been silent for too long
      kBuried,  // it has ended, and cannot have lost this process before that
    } kind;
    ProcessId peer;
    Message message = {};
  };

  virtual ~Links() = default;

  // Until serve() has work, or wake() is called.
  virtual void wait() = 0;
  virtual void wake() = 0;
  virtual std::vector<Event> serve() = 0;

  // Lost unless the peer is connected.
  virtual void send(ProcessId peer, const Message& message) = 0;
  virtual bool has_unsent() const = 0;
  virtual bool is_connected(ProcessId peer) const = 0;
  // Whether its place is empty, or another's.
  virtual bool is_gone(ProcessId id) const = 0;

  virtual std::vector<std::string> own_addresses() const = 0;
  // Why a process with another key was turned away, and one with other terms; or nothing.
  virtual std::string refusal() const = 0;
  virtual std::string difference() const = 0;
};

}  // namespace pdc
