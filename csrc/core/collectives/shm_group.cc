#include "core/collectives/shm_group.h"

namespace pdc {
namespace {

// A round is merged this many rounds after it is posted, and collected as many again after that,
// so that ranks which run at slightly different speeds seldom wait.
constexpr size_t kLag = 2;
constexpr size_t kRing = 2 * kLag;

}  // namespace

ShmGroup::ShmGroup(Channel& channel, std::vector<int> ranks, size_t round_bytes)
    : channel_(channel),
      ranks_(std::move(ranks)),
      size_(ranks_.size()),
      me_(std::find(ranks_.begin(), ranks_.end(), channel.job().rank) - ranks_.begin()),
      box_bytes_(Pieces::piece_bytes(round_bytes, size_)),
      segment_(channel, ranks_, size_ * (sizeof(Desk) + size_ * kRing * box_bytes_)) {}

char* ShmGroup::box(int sender, int owner, size_t round) const {
  const size_t index = (sender * size_ + owner) * kRing + round % kRing;
  return segment_.data() + size_ * sizeof(Desk) + index * box_bytes_;
}

void ShmGroup::await_all(ShmCounter Desk::* counter, size_t round) {
  for (int member = 0; member < size_; ++member) {
    if (member != me_) (desk(member).*counter).await(rounds_before_ + round + 1, channel_);
  }
  channel_.progressed();
}

void ShmGroup::run(const Call& call, const Buffer& buffer, const Merge& merge) {
  const Pieces pieces(buffer.bytes(), size_, box_bytes_);
  const size_t parity = collectives_++ % 2;
  desk(me_).calls[parity] = call;
  Merger merger(merge, buffer, me_, Merger::Results::kToBufferAndBoxes);
  std::vector<char*> boxes(size_);

  const auto post = [&](size_t round) {
    for (int owner = 0; owner < size_; ++owner) {
      if (owner == me_ || !merge.needs(me_)) continue;
      buffer.read(pieces.at(round, owner), box(me_, owner, round));
    }
    desk(me_).posted.publish(rounds_before_ + round + 1);
  };
  const auto merge_own = [&](size_t round) {
    await_all(&Desk::posted, round);
    for (int sender = 0; sender < size_; ++sender) {
      if (round == 0)
        require_same_call(ranks_[me_], call, ranks_[sender], desk(sender).calls[parity]);
      boxes[sender] = box(sender, me_, round);
    }
    merger(pieces.at(round, me_), boxes);
    desk(me_).merged.publish(rounds_before_ + round + 1);
  };
  const auto collect = [&](size_t round) {
    await_all(&Desk::merged, round);
    for (int owner = 0; owner < size_; ++owner) {
      if (owner == me_ || merge.root == me_) continue;
      buffer.write(pieces.at(round, owner), box(me_, owner, round));
    }
  };
  pieces.pipeline(kLag, post, merge_own, collect);
  rounds_before_ += pieces.rounds();
}

}  // namespace pdc
