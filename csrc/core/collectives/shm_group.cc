#include "core/collectives/shm_group.h"

#include <sched.h>

#include "core/kernels/copy.h"

namespace pdc {

ShmGroup::ShmGroup(Channel& channel, std::vector<int> ranks, size_t round_bytes, size_t small_bytes,
                   size_t pulled_bytes)
    : channel_(channel),
      ranks_(std::move(ranks)),
      size_(ranks_.size()),
      me_(std::find(ranks_.begin(), ranks_.end(), channel.job().rank) - ranks_.begin()),
      box_bytes_(Pieces::piece_bytes(round_bytes, size_)),
      small_bytes_(Pieces::piece_bytes(small_bytes, size_)),
      pulled_bytes_(pulled_bytes),
      segment_(channel, ranks_, boxes_offset() + size_ * size_ * kRing * box_bytes_),
      waiter_(channel, reinterpret_cast<ShmWaiter::LastWakeup&>(desk(size_))),
      sources_(size_) {}

// Each has two, which take turns: a rank can be one collective ahead of the slowest, but not two.
ShmGroup::Greeting& ShmGroup::greeting(int member) const {
  const size_t index = 2 * member + collectives_ % 2;
  return *reinterpret_cast<Greeting*>(segment_.data() + greetings_offset() +
                                      index * greeting_bytes());
}

double& ShmGroup::weight(int member) const {
  return *reinterpret_cast<double*>(greeting(member).data() + small_bytes_);
}

char* ShmGroup::box(int holder, int peer, size_t round) const {
  if (traded_[round % kRing]) std::swap(holder, peer);
  const size_t index = (holder * size_ + peer) * kRing + round % kRing;
  return segment_.data() + boxes_offset() + index * box_bytes_;
}

void ShmGroup::greet(const Call& call) {
  greeting(me_).announcement = channel_.announce(call);
  greeting(me_).core = sched_getcpu();
  waiter_.publish(greeting(me_).collective, collectives_);
}

void ShmGroup::await_greetings(const Call& call) {
  const int core = sched_getcpu();
  bool is_shared = false;
  for (int member = 0; member < size_; ++member) {
    if (member == me_) continue;
    waiter_.await(greeting(member).collective, collectives_);
    channel_.hear(call, ranks_[member], greeting(member).announcement);
    is_shared |= greeting(member).core == core;
  }
  waiter_.set_shares_core_with_peer(is_shared);
  channel_.progressed();
}

void ShmGroup::settle(const Merge& merge) const {
  if (!merge.weighing) return;
  std::vector<double> weights(size_);
  for (int member = 0; member < size_; ++member) weights[member] = weight(member);
  merge.weighing->settle(std::move(weights));
}

void ShmGroup::publish(ShmCounter Desk::* counter, size_t round) {
  waiter_.publish(desk(me_).*counter, rounds_before_ + round + 1);
}

void ShmGroup::await_all(ShmCounter Desk::* counter, size_t round) {
  for (int member = 0; member < size_; ++member) {
    if (member != me_) waiter_.await(desk(member).*counter, rounds_before_ + round + 1);
  }
  channel_.progressed();
}

void ShmGroup::run(const Call& call, const Buffer& buffer, const Merge& merge) {
  const bool is_large = call.kind == Call::Kind::kBroadcast && may_pull(buffer.bytes());
  is_large ? pull_broadcast(call, buffer, merge) : run_boxed(call, buffer, merge);
}

void ShmGroup::run_boxed(const Call& call, const Buffer& buffer, const Merge& merge) {
  ++collectives_;
  if (merge.weighing) weight(me_) = merge.weighing->weight;
  if (buffer.bytes() > small_bytes_ || merge.cuts) return run_in_rounds(call, buffer, merge);
  const Range all{0, buffer.bytes()};
  if (merge.needs(me_)) buffer.read(all, greeting(me_).data());
  greet(call);
  await_greetings(call);
  settle(merge);
  // Every rank merges all of it, in the same order.
  for (int member = 0; member < size_; ++member) sources_[member] = greeting(member).data();
  Merger(merge, buffer, me_, Merger::Results::kToBuffer, reduction_)(all, sources_);
}

void ShmGroup::run_in_rounds(const Call& call, const Buffer& buffer, const Merge& merge) {
  const Pieces pieces(buffer.bytes(), size_, box_bytes_, merge.cuts);
  const auto results = merge.half == Merge::Half::kReduce ? Merger::Results::kToBuffer
                                                          : Merger::Results::kToBufferAndBoxes;
  Merger merger(merge, buffer, me_, results, reduction_);
  const bool gives = merge.needs(me_), takes = merge.reaches(me_);
  // What a rank has given is in its cache when the result comes.
  const Stores stores = gives ? Stores::kCached : stores_for(buffer.bytes());

  const auto post = [&](size_t round) {
    for (int owner = 0; owner < size_; ++owner) {
      if (owner != me_ && gives) buffer.read(pieces.at(round, owner), box(me_, owner, round));
    }
    publish(&Desk::posted, round);
  };
  const auto merge_own = [&](size_t round) {
    if (round == 0) {
      await_greetings(call);
      settle(merge);
    }
    await_all(&Desk::posted, round);
    for (int sender = 0; sender < size_; ++sender) sources_[sender] = box(sender, me_, round);
    merger(pieces.at(round, me_), sources_);
    publish(&Desk::merged, round);
  };
  const auto collect = [&](size_t round) {
    await_all(&Desk::merged, round);
    for (int owner = 0; owner < size_; ++owner) {
      if (owner == me_ || !takes) continue;
      buffer.for_each(pieces.at(round, owner), [&](char* out, size_t at, size_t bytes) {
        copy_piece(box(me_, owner, round) + at, out, bytes, stores);
      });
    }
  };
  greet(call);
  pieces.pipeline(post, merge_own, collect);
  rounds_before_ += pieces.rounds();
}

bool ShmGroup::greet_with(const Call& call, const Routes& routes) {
  const int copies = routes.same_to_all ? 1 : size_ - 1;
  if (routes.longest * copies > small_bytes_) return false;
  for (int copy = 0; copy < copies; ++copy) {
    const Span part = routes.to[(me_ + 1 + copy) % size_];
    std::copy_n(part.data, part.bytes, greeting(me_).data() + copy * routes.longest);
  }
  greet(call);
  await_greetings(call);
  for (int sender = 0; sender < size_; ++sender) {
    const int copy = routes.same_to_all ? 0 : (me_ - sender - 1 + size_) % size_;
    sources_[sender] =
        sender == me_ ? routes.to[me_].data : greeting(sender).data() + copy * routes.longest;
  }
  return true;
}

template <typename Trade>
void ShmGroup::trade_boxes(const Call& call, const Routes& routes, Trade trade) {
  const Pieces pieces(routes.longest, 1, box_bytes_);
  greet(call);
  for (size_t round = 0; round < std::min(kRing, pieces.rounds()); ++round) {
    for (int peer = 0; peer < size_; ++peer) {
      const Span part = routes.to[peer].within(pieces.at(round, 0));
      if (peer != me_) std::copy_n(part.data, part.bytes, box(me_, peer, round));
    }
    publish(&Desk::posted, round);
  }
  await_greetings(call);
  for (size_t round = 0; round < pieces.rounds(); ++round) {
    await_all(&Desk::posted, round);
    traded_.flip(round % kRing);
    const Range now = pieces.at(round, 0);
    for (int peer = 0; peer < size_; ++peer) {
      sources_[peer] = peer == me_ ? routes.to[me_].within(now).data : box(me_, peer, round);
    }
    trade(now, pieces.at(round + kRing, 0));
    if (round + kRing < pieces.rounds()) publish(&Desk::posted, round + kRing);
  }
  // Nobody waits for this, but a count that fell far behind would seem to be ahead.
  publish(&Desk::merged, pieces.rounds() - 1);
  rounds_before_ += pieces.rounds();
}

void ShmGroup::exchange(const Call& call, const Routes& routes) {
  may_pull(routes.longest) ? pull_exchange(call, routes) : exchange_boxed(call, routes);
}

void ShmGroup::exchange_boxed(const Call& call, const Routes& routes) {
  ++collectives_;
  if (greet_with(call, routes)) {
    for (int peer = 0; peer < size_; ++peer) routes.from[peer].copy_from(sources_[peer]);
    return;
  }
  const Stores stores = stores_for(routes.longest * size_);
  trade_boxes(call, routes, [&](Range now, Range next) {
    for (int peer = 0; peer < size_; ++peer) {
      const Span out = routes.from[peer].within(now), in = routes.to[peer].within(next);
      char* const place = sources_[peer];
      if (peer == me_) {
        copy_piece(place, out.data, out.bytes, stores);
        continue;
      }
      const size_t both = std::min(in.bytes, out.bytes);
      swap_box(place, in.data, out.data, both, stores);
      copy_piece(place + both, out.data + both, out.bytes - both, stores);
      std::copy_n(in.data + both, in.bytes - both, place + both);
    }
  });
}

void ShmGroup::reduce_scatter(const Call& call, const Routes& routes, const Merge& merge,
                              Span out) {
  const auto merge_into = [&](Span part) {
    merge.prepare(reduction_);
    reduction_.inputs.assign(sources_.begin(), sources_.end());
    reduction_.outputs.push_back(part.data);
    reduce(reduction_, part.bytes / size_of(merge.dtype));
  };
  ++collectives_;
  if (greet_with(call, routes)) return merge_into(out);
  trade_boxes(call, routes, [&](Range now, Range next) {
    merge_into(out.within(now));
    for (int peer = 0; peer < size_; ++peer) {
      const Span in = routes.to[peer].within(next);
      if (peer != me_) std::copy_n(in.data, in.bytes, sources_[peer]);
    }
  });
}

}  // namespace pdc
