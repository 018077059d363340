#include "core/collectives/shm_group.h"

namespace pdc {

ShmGroup::ShmGroup(Channel& channel, std::vector<int> ranks, size_t round_bytes, size_t small_bytes)
    : channel_(channel),
      ranks_(std::move(ranks)),
      size_(ranks_.size()),
      me_(std::find(ranks_.begin(), ranks_.end(), channel.job().rank) - ranks_.begin()),
      box_bytes_(Pieces::piece_bytes(round_bytes, size_)),
      small_bytes_(Pieces::piece_bytes(small_bytes, size_)),
      segment_(channel, ranks_, boxes_offset() + size_ * size_ * kRing * box_bytes_),
      sources_(size_) {}

// Each has two, which take turns: a rank can be one collective ahead of the slowest, but not two.
ShmGroup::Greeting& ShmGroup::greeting(int member) const {
  const size_t index = 2 * member + collectives_ % 2;
  return *reinterpret_cast<Greeting*>(segment_.data() + greetings_offset() +
                                      index * greeting_bytes());
}

char* ShmGroup::box(int sender, int owner, size_t round) const {
  const size_t index = (sender * size_ + owner) * kRing + round % kRing;
  return segment_.data() + boxes_offset() + index * box_bytes_;
}

void ShmGroup::greet(const Call& call) {
  greeting(me_).call = call;
  greeting(me_).collective.publish(collectives_);
}

void ShmGroup::await_greetings(const Call& call) {
  for (int member = 0; member < size_; ++member) {
    if (member == me_) continue;
    greeting(member).collective.await(collectives_, channel_);
    channel_.require_same_call(call, ranks_[member], greeting(member).call);
  }
  channel_.progressed();
}

void ShmGroup::await_all(ShmCounter Desk::* counter, size_t round) {
  for (int member = 0; member < size_; ++member) {
    if (member != me_) (desk(member).*counter).await(rounds_before_ + round + 1, channel_);
  }
  channel_.progressed();
}

void ShmGroup::run(const Call& call, const Buffer& buffer, const Merge& merge) {
  ++collectives_;
  if (buffer.bytes() > small_bytes_) return run_in_rounds(call, buffer, merge);
  const Range all{0, buffer.bytes()};
  if (merge.needs(me_)) buffer.read(all, greeting(me_).data());
  greet(call);
  await_greetings(call);
  // Every rank merges all of it, in the same order.
  for (int member = 0; member < size_; ++member) sources_[member] = greeting(member).data();
  Merger(merge, buffer, me_, Merger::Results::kToBuffer, reduction_)(all, sources_);
}

void ShmGroup::run_in_rounds(const Call& call, const Buffer& buffer, const Merge& merge) {
  const Pieces pieces(buffer.bytes(), size_, box_bytes_);
  Merger merger(merge, buffer, me_, Merger::Results::kToBufferAndBoxes, reduction_);

  const auto post = [&](size_t round) {
    for (int owner = 0; owner < size_; ++owner) {
      if (owner == me_ || !merge.needs(me_)) continue;
      buffer.read(pieces.at(round, owner), box(me_, owner, round));
    }
    desk(me_).posted.publish(rounds_before_ + round + 1);
  };
  const auto merge_own = [&](size_t round) {
    if (round == 0) await_greetings(call);
    await_all(&Desk::posted, round);
    for (int sender = 0; sender < size_; ++sender) sources_[sender] = box(sender, me_, round);
    merger(pieces.at(round, me_), sources_);
    desk(me_).merged.publish(rounds_before_ + round + 1);
  };
  const auto collect = [&](size_t round) {
    await_all(&Desk::merged, round);
    for (int owner = 0; owner < size_; ++owner) {
      if (owner == me_ || merge.root == me_) continue;
      buffer.write(pieces.at(round, owner), box(me_, owner, round));
    }
  };
  greet(call);
  pieces.pipeline(post, merge_own, collect);
  rounds_before_ += pieces.rounds();
}

template <typename Take>
void ShmGroup::deliver(const Call& call, const Routes& routes, Take take) {
  ++collectives_;
  const int copies = routes.same_to_all ? 1 : size_ - 1;
  const bool is_small = routes.longest * copies <= small_bytes_;
  // Where the data from one member to another lies on its way.
  const auto place = [&](int sender, int owner, size_t round) {
    const int copy = routes.same_to_all ? 0 : (owner - sender - 1 + size_) % size_;
    if (is_small) return greeting(sender).data() + copy * routes.longest;
    return box(sender, (sender + 1 + copy) % size_, round);
  };
  const auto fill = [&](Range range, size_t round) {
    for (int copy = 0; copy < copies; ++copy) {
      const int owner = (me_ + 1 + copy) % size_;
      const Span part = routes.to[owner].within(range);
      std::copy_n(part.data, part.bytes, place(me_, owner, round));
    }
  };
  const auto empty = [&](Range range, size_t round) {
    for (int sender = 0; sender < size_; ++sender) {
      sources_[sender] =
          sender == me_ ? routes.to[me_].within(range).data : place(sender, me_, round);
    }
    take(range);
  };

  if (is_small) {
    fill({0, routes.longest}, 0);
    greet(call);
    await_greetings(call);
    return empty({0, routes.longest}, 0);
  }
  const Pieces pieces(routes.longest, 1, box_bytes_);
  const auto post = [&](size_t round) {
    fill(pieces.at(round, 0), round);
    desk(me_).posted.publish(rounds_before_ + round + 1);
  };
  const auto take_own = [&](size_t round) {
    if (round == 0) await_greetings(call);
    await_all(&Desk::posted, round);
    empty(pieces.at(round, 0), round);
    desk(me_).merged.publish(rounds_before_ + round + 1);
  };
  greet(call);
  pieces.pipeline(post, take_own, [&](size_t round) { await_all(&Desk::merged, round); });
  rounds_before_ += pieces.rounds();
}

void ShmGroup::exchange(const Call& call, const Routes& routes) {
  deliver(call, routes, [&](Range range) {
    for (int sender = 0; sender < size_; ++sender) {
      routes.from[sender].within(range).copy_from(sources_[sender]);
    }
  });
}

void ShmGroup::reduce_scatter(const Call& call, const Routes& routes, const Merge& merge,
                              Span out) {
  deliver(call, routes, [&](Range range) {
    merge.prepare(reduction_);
    reduction_.inputs.assign(sources_.begin(), sources_.end());
    reduction_.outputs.push_back(out.within(range).data);
    reduce(reduction_, range.bytes / size_of(merge.dtype));
  });
}

}  // namespace pdc
