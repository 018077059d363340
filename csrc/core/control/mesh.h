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
#include "core/control/peers.h"
#include "core/control/resolver.h"

namespace pdc {

// TCP connections to other ranks of the job, made and served by one thread. Rank 0 dials every rank
// until it answers, and is never dialled: see Endpoint. The others listen on their own endpoints,
// and dial the remaining hubs. Any other two ranks connect only once one has a message for the
// other, so that a job's connections grow no faster than its ranks. Each begins with a Handshake.
class Mesh : public Peers {
 public:
  // The first ranks. With several, news still travels when one of them is the rank in trouble.
  static constexpr int kHubs = 4;

  // The job must outlive it.
  Mesh(const Job& job, Handler handler);
  ~Mesh() override;

  void send(int peer, const Message& message) override;
  void announce(const Message& message) override;
  std::vector<std::string> own_addresses() const override;
  void flush() override;
  void reach(int peer) override;
  void give_up_on(int peer) override;
  void relay(const Message& message) override;
  bool has_connected(int peer) const override;
  std::string refusal() const override;
  std::vector<int> vanished() const override;
  uint64_t run() const override;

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
