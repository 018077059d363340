// What the shm and network collectives have in common. Both work in rounds. A round gives each
// member of the group one piece of the data: the others send it theirs, it merges them, and it
// sends the result back. One member computes each value, so all get the same bits.
#pragma once

#include <vector>

#include "core/base/buffer.h"
#include "core/collectives/weighing.h"
#include "core/kernels/reduce.h"

namespace pdc {

// A round is merged this many rounds after it is posted, and collected as many again after that,
// so that ranks which run at slightly different speeds seldom wait.
constexpr size_t kLag = 2;
constexpr size_t kRing = 2 * kLag;

inline size_t divide_up(size_t value, size_t by) { return (value + by - 1) / by; }

// How a buffer is cut into rounds and pieces. There is always a round, even for no data.
class Pieces {
 public:
  // The size of a piece, if a round is to cover about `round_bytes`.
  static size_t piece_bytes(size_t round_bytes, size_t members);

  // With `cuts`, a member's pieces are not spread over the buffer, but lie between two of them.
  Pieces(size_t total_bytes, size_t members, size_t max_piece_bytes,
         const std::vector<size_t>* cuts = nullptr);

  size_t rounds() const { return rounds_; }
  Range at(size_t round, size_t member) const;

  // Takes every round through three stages, each kLag rounds behind the one before. A round is
  // collected just before the round kRing later is posted, so the two can use the same memory.
  template <typename Post, typename MergeOwn, typename Collect>
  void pipeline(Post post, MergeOwn merge_own, Collect collect) const {
    for (size_t turn = 0; turn < rounds_ + kRing; ++turn) {
      if (turn >= kRing) collect(turn - kRing);
      if (turn < rounds_) post(turn);
      if (turn >= kLag && turn - kLag < rounds_) merge_own(turn - kLag);
    }
  }

 private:
  size_t total_bytes_, members_, piece_bytes_, rounds_;
  const std::vector<size_t>* cuts_;
};

// What becomes of the members' data: the root's own, or with no root their reduction.
struct Merge {
  // Of an allreduce: each member gets only the result for its own pieces, or only hands those out.
  enum class Half { kBoth, kReduce, kGather };

  DType dtype;
  double scale = 1;
  int root = -1;  // a position in the group
  Op op = Op::kSum;
  Half half = Half::kBoth;
  const std::vector<size_t>* cuts = nullptr;  // as for Pieces
  Weighing* weighing = nullptr;  // of a weighted mean. The group settles it before it merges

  // Whether a member sends its data to the owners of pieces, and whether it gets their results.
  bool needs(int member) const { return half != Half::kGather && (root < 0 || root == member); }
  bool reaches(int member) const { return half != Half::kReduce && root != member; }
  Merge only(Half its_half, const std::vector<size_t>& its_cuts) const {
    return {dtype, scale, root, op, its_half, &its_cuts};
  }
  // Leaves it with no inputs and outputs.
  void prepare(Reduction& reduction) const;
};

// Merges pieces for one member. `boxes` holds the others' data for the piece, by member.
class Merger {
 public:
  enum class Results { kToBuffer, kToBufferAndBoxes };

  // `scratch` is lent so that its memory can be used again.
  Merger(const Merge& merge, const Buffer& buffer, int me, Results results, Reduction& scratch);
  void operator()(Range piece, const std::vector<char*>& boxes);

 private:
  const Merge merge_;
  const Buffer& buffer_;
  const int me_;
  const Results results_;
  Reduction& reduction_;
};

}  // namespace pdc
