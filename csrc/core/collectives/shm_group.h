#pragma once

#include <bitset>
#include <vector>

#include "core/collectives/pieces.h"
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
class ShmGroup {
 public:
  // `round_bytes` is how much of the buffer one round covers, and `small_bytes` how much of it the
  // greetings of all ranks may hold together.
  ShmGroup(Channel& channel, std::vector<int> ranks, size_t round_bytes, size_t small_bytes);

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

  size_t greetings_offset() const { return (size_ + 1) * sizeof(Desk); }
  size_t greeting_bytes() const {
    return divide_up(sizeof(Greeting) + small_bytes_ + sizeof(double), 128) * 128;
  }
  size_t boxes_offset() const { return greetings_offset() + 2 * size_ * greeting_bytes(); }
  Desk& desk(int member) const { return reinterpret_cast<Desk*>(segment_.data())[member]; }
  Greeting& greeting(int member) const;
  // It lies after the greeting's data.
  double& weight(int member) const;
  char* box(int holder, int peer, size_t round) const;

  void greet(const Call& call);
  void await_greetings(const Call& call);
  void settle(const Merge& merge) const;
  void publish(ShmCounter Desk::* counter, size_t round);
  void await_all(ShmCounter Desk::* counter, size_t round);
  void run_in_rounds(const Call& call, const Buffer& buffer, const Merge& merge);
  // If the data is small enough, sends it, and sets `sources_` to what each member has for this
  // one.
  bool greet_with(const Call& call, const Routes& routes);
  // Calls trade(now, next) when `sources_` holds the range `now` of what each member sends
  // to this one. That must put the range `next` of what goes to each peer in its place.
  template <typename Trade>
  void trade_boxes(const Call& call, const Routes& routes, Trade trade);

  Channel& channel_;
  const std::vector<int> ranks_;
  const int size_;
  const int me_;
  const size_t box_bytes_;
  const size_t small_bytes_;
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
