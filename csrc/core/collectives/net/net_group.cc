#include "core/collectives/net/net_group.h"

#include <array>

#include "core/base/error.h"

namespace pdc {

NetGroup::NetGroup(std::shared_ptr<Channel> channel, std::vector<int> ranks,
                   TransportFactory connect, Channel::Topic topic, Ways ways)
    : wires_(std::move(channel), std::move(ranks), std::move(connect), topic),
      size_(ways.size),
      me_(wires_.pattern().me),
      ways_(ways),
      opening_(wires_, ways.room()),
      riders_(opening_, wires_.pattern()) {}

template <typename Body>
void NetGroup::guarded(Body body) {
  try {
    body();
  } catch (const CommunicationError&) {
    throw;
  } catch (const std::exception& error) {
    wires_.channel().fail_in_transport(error.what());
  }
}

char* NetGroup::boxes(size_t bytes) {
  if (bytes > boxes_bytes_) boxes_.reset(new char[boxes_bytes_ = bytes]);
  return boxes_.get();
}

void NetGroup::open(const Call& call, Way::Name way, double weight) {
  if (way == Way::Name::kDirect && !wires_.reaches_all()) {
    // A member in another call would not come.
    opening_.begin_bare(call, weight);
    opening_.finish();
    wires_.reach_all();
  }
  opening_.begin_bare(call, weight);
}

void NetGroup::run(const Call& call, const Buffer& buffer, const Merge& merge) {
  size_t longest = 0;
  for (int member = 0; merge.cuts && member < size_; ++member) {
    longest = std::max(longest, (*merge.cuts)[member + 1] - (*merge.cuts)[member]);
  }
  const bool is_tree = HostSum::is_tree(merge.dtype);
  const Way way = merge.root >= 0                      ? ways_.broadcast(buffer.bytes())
                  : merge.half == Merge::Half::kReduce ? ways_.reduce_scatter(longest, is_tree)
                  : merge.half == Merge::Half::kGather ? ways_.all_gather(longest)
                                                       : ways_.all_reduce(buffer.bytes(), is_tree);
  guarded([&] {
    if (way.rides()) return riders_.run(way.name, call, buffer, merge, longest);
    open(call, way.name, merge.weighing ? merge.weighing->weight : 1);
    if (merge.root >= 0) return pass_down(buffer, merge.root, way.name);
    if (way.name == Way::Name::kHalvingInRounds) return merge_by_halving(buffer, merge);
    size_ == 2 && !merge.cuts ? merge_in_pair(buffer, merge) : merge_in_pieces(buffer, merge);
  });
}

Way NetGroup::way_for(const Routes& routes) const {
  return routes.same_to_all ? ways_.all_gather(routes.longest) : ways_.all_to_all(routes.longest);
}

void NetGroup::post_receives(const Routes& routes, Range range, size_t round, Transfers& posted) {
  for (int peer = 0; peer < size_; ++peer) {
    if (const Span in = routes.from[peer].within(range); peer != me_ && in.bytes > 0) {
      posted.push_back(wires_.receive(peer, tag(round, false), in.data, in.bytes));
    }
  }
}

void NetGroup::post_sends(const Routes& routes, Range range, size_t round, Transfers& posted) {
  for (int step = 1; step < size_; ++step) {
    const int peer = (me_ + step) % size_;
    if (const Span out = routes.to[peer].within(range); out.bytes > 0) {
      posted.push_back(wires_.send(peer, tag(round, false), out.data, out.bytes));
    }
  }
}

void NetGroup::exchange(const Call& call, const Routes& routes) {
  const Way way = way_for(routes);
  if (way.rides()) return guarded([&] { riders_.exchange(way.name, call, routes); });
  // In pieces, although it needs no boxes, so that the timeout sees progress.
  const Pieces pieces(routes.longest, 1, ways_.piece_bytes());
  std::array<Transfers, kRing> transfers;
  const auto post = [&](size_t round) {
    const Range range = pieces.at(round, 0);
    post_receives(routes, range, round, transfers[round % kRing]);
    post_sends(routes, range, round, transfers[round % kRing]);
    routes.from[me_].within(range).copy_from(routes.to[me_].within(range).data);
  };
  const auto collect = [&](size_t round) {
    opening_.finish();
    wires_.await(transfers[round % kRing]);
  };
  guarded([&] {
    open(call, way.name);
    pieces.pipeline(post, [](size_t) {}, collect);
  });
}

void NetGroup::expect(const Call& call, const Routes& routes, size_t number, Transfers& posted) {
  guarded([&] {
    if (number == 0) open(call, Way::Name::kDirect);
    post_receives(routes, {0, routes.longest}, number, posted);
  });
}

void NetGroup::send(const Routes& routes, size_t number, Transfers& posted) {
  guarded([&] { post_sends(routes, {0, routes.longest}, number, posted); });
}

void NetGroup::complete(Transfers& posted) {
  guarded([&] {
    opening_.finish();
    wires_.await(posted);
  });
}

}  // namespace pdc
