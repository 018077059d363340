#pragma once

#include <bitset>
#include <map>
#include <vector>

#include "core/collectives/pieces.h"
#include "core/collectives/pull_trials.h"
#include "core/collectives/routes.h"
#include "core/collectives/shm_counter.h"
#include "core/collectives/shm_segment.h"

namespace pdc {

// Collectives among the ranks of one host, through a fixed amount of shared memory.
//
// Each begins with a greeting: every rank shows its call to all. A little data travels with the
// greeting, and then there is nothing else to wait for.
//
// For more, every rank holds a small ring of boxes for each peer. In an allreduce the sender fills
// a box, the owner of the piece overwrites it with the result, and the sender empties it and fills
// it again. In an exchange two ranks trade boxes: each keeps the one that it has emptied, and fills
// that. So a rank always writes into cache lines that it has just read, and the caller's data is
// read once and written once.
//
// Where nothing is added up, ranks pull large data from each other's own memory instead, if the
// kernel allows that and it is faster.
class ShmGroup {
 public:
  // `round_bytes` is how much of the buffer one round covers, and `small_bytes` how much of it the
  // greetings of all ranks may hold together. Parts are pulled from `pulled_bytes` on.
  ShmGroup(Channel& channel, std::vector<int> ranks, size_t round_bytes, size_t small_bytes,
           size_t pulled_bytes);

  void run(const Call& call, const Buffer& buffer, const Merge& merge);
  void exchange(const Call& call, const Routes& routes);
  // Merges what the members send to this one.
  void reduce_scatter(const Call& call, const Routes& routes, const Merge& merge, Span out);

 private:
  struct Desk {
    alignas(128) ShmCounter posted;  // rounds for which this rank has filled its boxes
    alignas(128) ShmCounter merged;  // rounds for which it has used those that were sent to it
  };
  // Its data follows it, so that a few values arrive in the same cache line.
  struct Greeting {
    ShmCounter collective;
    Announcement announcement;
    int core;

    char* data() { return reinterpret_cast<char*>(this + 1); }
  };

  // Of a rank's own memory. Where each member's part lies follows it.
  struct Offer {
    uint64_t pid_namespace;
    pid_t process;
    bool is_made;
    bool is_refused;  // the kernel has not let this rank read the others'
    PullTrials::Times times;
  };

  size_t offer_bytes() const { return divide_up(sizeof(Offer) + size_ * sizeof(char*), 128) * 128; }
  size_t offers_offset() const { return (size_ + 1) * sizeof(Desk); }
  size_t greetings_offset() const { return offers_offset() + size_ * offer_bytes(); }
  size_t greeting_bytes() const {
    return divide_up(sizeof(Greeting) + small_bytes_ + sizeof(double), 128) * 128;
  }
  size_t boxes_offset() const { return greetings_offset() + 2 * size_ * greeting_bytes(); }
  Desk& desk(int member) const { return reinterpret_cast<Desk*>(segment_.data())[member]; }
  Offer& offer(int member) const {
    return *reinterpret_cast<Offer*>(segment_.data() + offers_offset() + member * offer_bytes());
  }
  char*& offered(int member, int to) const {
    return reinterpret_cast<char**>(&offer(member) + 1)[to];
  }
  Greeting& greeting(int member) const;
  // It lies after the greeting's data.
  double& weight(int member) const;
  char* box(int holder, int peer, size_t round) const;

  void greet(const Call& call);
  void await_greetings(const Call& call);
  void settle(const Merge& merge) const;
  void publish(ShmCounter Desk::* counter, size_t round);
  void await_all(ShmCounter Desk::* counter, size_t round);
  void run_boxed(const Call& call, const Buffer& buffer, const Merge& merge);
  void exchange_boxed(const Call& call, const Routes& routes);
  void run_in_rounds(const Call& call, const Buffer& buffer, const Merge& merge);
  // If the data is small enough, sends it, and sets `sources_` to what each member has for this
  // one.
  bool greet_with(const Call& call, const Routes& routes);
  // Calls trade(now, next) when `sources_` holds the range `now` of what each member sends
  // to this one. That must put the range `next` of what goes to each peer in its place.
  template <typename Trade>
  void trade_boxes(const Call& call, const Routes& routes, Trade trade);

  // These are in shm_pull.cc.
  void pull_broadcast(const Call& call, const Buffer& buffer, const Merge& merge);
  void pull_exchange(const Call& call, const Routes& routes);
  template <typename Read, typename Boxed>
  void pull_or(const Call& call, size_t bytes, bool can_offer, Read read, Boxed boxed);
  // Returns false, on all members, if it has to go through the boxes.
  template <typename Read>
  bool pull(const Call& call, bool can_offer, Read read, PullTrials::Times& times);
  bool read_from(int member, const char* source, Span to);
  bool may_pull(size_t bytes) const { return can_pull_ && bytes >= pulled_bytes_; }

  Channel& channel_;
  const std::vector<int> ranks_;
  const int size_;
  const int me_;
  const size_t box_bytes_;
  const size_t small_bytes_, pulled_bytes_;
  bool can_pull_ = true;
  std::map<std::pair<Call::Kind, int>, PullTrials> trials_;  // by the size's highest bit
  ShmSegment segment_;
  ShmWaiter waiter_;  // its part of the segment follows the desks
  uint32_t rounds_before_ = 0;
  uint32_t collectives_ = 0;
  std::bitset<kRing> traded_;  // the places in the ring at which ranks hold each other's boxes
  // By member. Kept between calls, because a small one has no time to allocate.
  std::vector<char*> sources_;
  Reduction reduction_{};
};

}  // namespace pdc
