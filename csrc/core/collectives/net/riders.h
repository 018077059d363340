#pragma once

#include "core/collectives/net/host_sum.h"
#include "core/collectives/net/opening.h"
#include "core/collectives/net/ways.h"
#include "core/collectives/routes.h"

namespace pdc {

// The collectives whose data rides in the opening. They work on a copy, in blocks of one width.
class Riders {
 public:
  Riders(Opening& opening, Pattern pattern) : opening_(opening), pattern_(pattern) {}

  // With the merge's cuts, `width` is the longest part.
  void run(Way::Name way, const Call& call, const Buffer& buffer, const Merge& merge, size_t width);
  void exchange(Way::Name way, const Call& call, const Routes& routes);

 private:
  char* block(int offset) { return blocks_.data() + offset * width_; }
  void make_blocks(size_t count, size_t width);
  void merge_in_parts(Way::Name way, const Call& call, const Buffer& buffer, const Merge& merge,
                      size_t width);
  // The blocks of all members are added into the first.
  void add_blocks(HostSum& sum);

  // Block k becomes the first block of the member that is k ahead.
  void gather(const Call& call, double weight);
  // Block k goes to the member that is k behind, and becomes its block k. With a sum, the blocks
  // for one member are added on their way, and become its first.
  void route(const Call& call, double weight, HostSum* sum);
  void spread(const Call& call, int root);

  Opening& opening_;
  const Pattern pattern_;
  std::vector<char> blocks_;
  size_t width_ = 0;
};

}  // namespace pdc
