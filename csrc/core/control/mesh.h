#pragma once

#include <sys/socket.h>

#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "core/base/clock.h"
#include "core/control/job.h"
#include "core/control/link.h"

namespace pdc {

// A TCP connection to every other rank of the job, made and served by one thread. Each rank
// listens on its own endpoint and dials the ranks below it, until they answer.
class Mesh {
 public:
  // Called on the mesh's thread, with each message and then, if the connection ends, with none.
  using Handler = std::function<void(int peer, const std::optional<Message>&)>;

  Mesh(Job job, Handler handler);
  ~Mesh();

  // A message for a peer that has not yet connected is kept until it has.
  void send(int peer, const Message& message);
  void send_to_all(const Message& message);
  bool has_connected(int peer) const;
  // Returns when all messages have been handed to the kernel, or after a second.
  void flush();

 private:
  struct Address {
    sockaddr_storage storage;
    socklen_t length;
  };
  struct Peer {
    std::optional<Link> link;
    bool has_connected = false;
    std::vector<Message> early;
    Clock::time_point next_dial;
    std::chrono::seconds redial_after{1};  // if a call is neither answered nor refused
  };
  // A connection whose other end has not yet said who it is.
  struct Stranger {
    Link link;
    int dialled;  // the rank that should answer, or -1 if the other end called us
    Clock::time_point deadline;
  };
  using Events = std::vector<std::pair<int, std::optional<Message>>>;

  Address resolve(int rank) const;
  void serve();
  void await_activity();
  void dial();
  void admit();
  bool identify(Stranger& stranger);
  Events collect();

  const Job job_;
  const Message hello_;
  const Handler handler_;
  std::vector<Address> addresses_;  // of this rank and those below it
  Fd listener_;
  Fd wakeup_;

  mutable std::mutex mutex_;
  std::vector<Peer> peers_;
  std::list<Stranger> strangers_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace pdc
