#pragma once

#include <sys/epoll.h>

#include <list>

#include "core/base/clock.h"
#include "core/control/endpoint.h"
#include "core/control/handshake.h"
#include "core/elastic/links.h"

namespace pdc {

// A connection to the process at every other place of an elastic job, made anew whenever one ends.
// All places listen, and all call. The later place's call becomes the link; the earlier one's only
// finds out who is there.
//
// A peer is lost after a time of silence, and never sooner, even if its connection ends. Heartbeats
// echo each other, so a process knows until when its peer cannot have lost it. If the peer's host
// says before then that the process is gone, it is buried instead.
class PlaceLinks : public Links {
 public:
  // `terms` are the lines on which linked processes agree. The job must outlive it.
  PlaceLinks(const Job& job, ProcessId own, const std::vector<std::string>& terms, Seconds silence);

  void wait() override;
  void wake() override;
  std::vector<Event> serve() override;

  void send(ProcessId peer, const Message& message) override;
  bool has_unsent() const override;
  bool is_connected(ProcessId peer) const override;
  bool is_gone(ProcessId id) const override;

  std::vector<std::string> own_addresses() const override { return endpoint_.addresses(proven_); }
  std::string refusal() const override { return refusal_; }
  std::string difference() const override { return difference_; }

 private:
  struct Place {
    ProcessId id = 0;  // from kLinked until kLost or kBuried
    ProcessId last_seen = 0;
    std::optional<Link> link;
    Clock::time_point heard, vouched;  // `vouched` is when we sent what it last echoed
    uint64_t its_time = 0;
    Clock::time_point next_call;
    Clock::duration pause{};
    std::set<std::string> called, refusing;  // of its addresses
    bool is_empty = false;
  };
  struct Meeting {
    Handshake handshake;
    Clock::time_point began;
    int called;  // the place, or -1 if the other end has called
    std::string address = {};
  };

  void watch(int operation, int fd, uint32_t events, int tag);
  void keep_time(Clock::time_point now);
  void begin(Meeting meeting);
  void admit(int listener);
  void call(int place);
  void note_answer(int place, const std::string& address, bool is_refusal);
  // Returns whether it is over.
  bool advance(Meeting& meeting);
  bool agrees(const Message& hello);
  void meet(Meeting& meeting, ProcessId id);
  void read(Place& place);
  void hang_up(Place& place);
  void forget(Place& place, bool has_ended);
  void beat(Place& place);

  const Job& job_;
  const ProcessId own_;
  const Clock::duration silence_, between_beats_;
  const Message hello_;
  Resolver resolver_;
  Endpoint endpoint_;
  std::vector<Place> places_;
  std::list<Meeting> meetings_;
  std::set<std::string> proven_;  // own addresses over which other hosts have connected
  Fd poller_, wakeup_;
  std::vector<epoll_event> ready_;
  Clock::time_point next_beat_, next_timer_;
  std::string refusal_, difference_;
  std::vector<Event> events_;
};

}  // namespace pdc
