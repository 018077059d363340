#pragma once

#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <thread>
#include <vector>

#include "core/base/clock.h"
#include "core/base/job.h"
#include "core/control/endpoint.h"
#include "core/control/handshake.h"
#include "core/control/link.h"
#include "core/control/resolver.h"

namespace pdc {

// TCP connections to other ranks of the job, made and served by one thread. Rank 0 dials every rank
// until it answers, and is never dialled: see Endpoint. The others listen on their own endpoints,
// and dial the remaining hubs. Any other two ranks connect only once one has a message for the
// other, so that a job's connections grow no faster than its ranks. Each begins with a Handshake.
class Mesh {
 public:
  // The first ranks. With several, news still travels when one of them is the rank in trouble.
  static constexpr int kHubs = 4;

  // Called on the mesh's thread, with each message and then, if the connection ends, with none.
  using Handler = std::function<void(int peer, const std::optional<Message>&)>;

  // The job must outlive it.
  Mesh(const Job& job, Handler handler);
  ~Mesh();

  // A message for a peer that has not yet connected is kept until it has.
  void send(int peer, const Message& message);
  // Connects, with nothing to say yet.
  void reach(int peer);
  // Stops calling a peer that is known to have ended.
  void give_up_on(int peer);
  // To every peer that is connected, or ever will be.
  void announce(const Message& message);
  // The same for a handler. It goes out with whatever else has come at the same time, so that a
  // hub needs far fewer than a write for every pair of ranks when all of them leave.
  void relay(const Message& message);
  bool has_connected(int peer) const;
  // Why a handshake has failed that may have been with a rank that is still missing; or nothing.
  // Any stranger can bring one about, so this is to be shown, and never to end a job.
  std::string refusal() const;
  // The peers that no hub is left to speak of, and that have turned our calls away for a while.
  std::vector<int> vanished() const;
  // When rank 0's mesh began, in microseconds since 1970. It tells apart the runs of one job.
  uint64_t run() const;
  // Where other hosts may reach this rank, the best first. None while that is not yet known.
  std::vector<std::string> own_addresses() const;
  // Returns when all messages have been handed to the kernel, or after a second.
  void flush();

 private:
  // Of the calls to one address.
  struct Backoff {
    Clock::time_point next = {};
    std::chrono::seconds redial_after{1};  // if a call is neither answered nor refused
  };
  // Of a peer that we want to reach.
  struct Dialling {
    std::vector<Message> early = {};
    Clock::time_point next = {};
    Clock::duration pause = std::chrono::milliseconds(4);  // doubles: most peers come soon
    std::map<std::string, Backoff> addresses = {};
    std::optional<Clock::time_point> refused_since = {};
  };
  // A connection whose other end has not yet said who it is.
  struct Stranger {
    Handshake handshake;
    int dialled;  // the rank that should answer, or -1 if the other end called us
    Clock::time_point deadline;
    std::string address = {};  // that we called
  };
  using Events = std::vector<std::pair<int, std::optional<Message>>>;

  Dialling* want(int peer);
  void deliver(Link& link, const Message& message);
  void watch(int fd, uint32_t events, int tag, int operation);
  void serve();
  // In milliseconds, or -1 for never.
  int until_next_timer() const;
  void send_relayed();
  void watch_listeners();
  void dial();
  void dial_at(int rank, const std::string& address, Dialling& dialling);
  void admit(int listener);
  bool is_of_this_job(const Message& hello);
  void note_refusal(Stranger& stranger, Handshake::State state);
  bool identify(Stranger& stranger);
  void adopt(int rank, Link link);
  void tend(int rank, Events& events);

  const Job& job_;
  const Message hello_;
  const Handler handler_;
  Fd wakeup_;
  Fd poller_;

  mutable std::mutex mutex_;
  Resolver resolver_;
  std::optional<Endpoint> endpoint_;
  std::set<std::string> proven_;  // own addresses over which other hosts have connected
  std::map<int, Link> links_;
  std::set<int> connected_;  // now or earlier
  std::set<int> ended_;
  std::map<int, Dialling> dialling_;
  std::vector<Message> announced_;
  bool has_relayed_ = false;  // and not yet sent
  std::list<Stranger> strangers_;
  std::map<int, std::string> refusals_;  // by the rank that it may have been
  uint64_t run_;
  bool has_met_other_job_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace pdc
