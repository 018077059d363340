#pragma once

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
// For more, every ordered pair of ranks has a small ring of boxes. The sender fills a box, the
// owner of the piece overwrites it with the result, and the sender empties it and fills it again.
// So the same few cache lines go back and forth, and the caller's data is read once and written
// once.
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
    Call call;

    char* data() { return reinterpret_cast<char*>(this + 1); }
  };

  size_t greetings_offset() const { return size_ * sizeof(Desk); }
  size_t greeting_bytes() const { return (sizeof(Greeting) + small_bytes_ + 127) / 128 * 128; }
  size_t boxes_offset() const { return greetings_offset() + 2 * size_ * greeting_bytes(); }
  Desk& desk(int member) const { return reinterpret_cast<Desk*>(segment_.data())[member]; }
  Greeting& greeting(int member) const;
  char* box(int sender, int owner, size_t round) const;

  void greet(const Call& call);
  void await_greetings(const Call& call);
  void await_all(ShmCounter Desk::* counter, size_t round);
  void run_in_rounds(const Call& call, const Buffer& buffer, const Merge& merge);
  // Calls take(range) when `sources_` holds that range of what each member sends to this one.
  template <typename Take>
  void deliver(const Call& call, const Routes& routes, Take take);

  Channel& channel_;
  const std::vector<int> ranks_;
  const int size_;
  const int me_;
  const size_t box_bytes_;
  const size_t small_bytes_;
  ShmSegment segment_;
  uint32_t rounds_before_ = 0;
  uint32_t collectives_ = 0;
  // By member. Kept between calls, because a small one has no time to allocate.
  std::vector<char*> sources_;
  Reduction reduction_{};
};

}  // namespace pdc
