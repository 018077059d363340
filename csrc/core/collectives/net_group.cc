#include "core/collectives/net_group.h"

#include <array>

#include "core/base/error.h"

namespace pdc {

NetGroup::NetGroup(Channel& channel, std::vector<int> ranks, std::unique_ptr<Transport> transport,
                   size_t round_bytes)
    : channel_(channel),
      ranks_(std::move(ranks)),
      size_(ranks_.size()),
      me_(std::find(ranks_.begin(), ranks_.end(), channel.job().rank) - ranks_.begin()),
      box_bytes_(Pieces::piece_bytes(round_bytes, size_)),
      boxes_(new char[2 * kRing * size_ * box_bytes_]),
      transport_(std::move(transport)),
      calls_(size_) {}

char* NetGroup::box(size_t round, int member, Use use) const {
  const size_t index = (static_cast<size_t>(use) * kRing + round % kRing) * size_ + member;
  return boxes_.get() + index * box_bytes_;
}

void NetGroup::await(Transfers& transfers) {
  for (const auto& transfer : transfers) {
    transfer->wait();
    channel_.progressed();
  }
  transfers.clear();
}

template <typename Body>
void NetGroup::guarded(Body body) {
  try {
    body();
  } catch (const CommunicationError&) {
    throw;
  } catch (const std::exception& error) {
    channel_.fail_in_transport(error.what());
  }
}

template <typename Body>
void NetGroup::announced(const Call& call, Body body) {
  guarded([&] {
    announce(call);
    body();
  });
}

void NetGroup::run(const Call& call, const Buffer& buffer, const Merge& merge) {
  const bool in_pair = size_ == 2 && merge.root < 0 && !merge.cuts;
  if (merge.weighing) calls_[me_].weight = merge.weighing->weight;
  announced(call, [&] { in_pair ? merge_in_pair(buffer, merge) : merge_in_pieces(buffer, merge); });
}

void NetGroup::post_receives(const Routes& routes, Range range, size_t round, Transfers& posted) {
  for (int peer = 0; peer < size_; ++peer) {
    if (const Span in = routes.from[peer].within(range); peer != me_ && in.bytes > 0) {
      posted.push_back(transport_->receive(peer, tag(round, false), in.data, in.bytes));
    }
  }
}

void NetGroup::post_sends(const Routes& routes, Range range, size_t round, Transfers& posted) {
  for (int step = 1; step < size_; ++step) {
    const int peer = (me_ + step) % size_;
    if (const Span out = routes.to[peer].within(range); out.bytes > 0) {
      posted.push_back(transport_->send(peer, tag(round, false), out.data, out.bytes));
    }
  }
}

void NetGroup::exchange(const Call& call, const Routes& routes) {
  // In pieces, although it needs no boxes, so that the timeout sees progress.
  const Pieces pieces(routes.longest, 1, box_bytes_);
  std::array<Transfers, kRing> transfers;
  const auto post = [&](size_t round) {
    const Range range = pieces.at(round, 0);
    post_receives(routes, range, round, transfers[round % kRing]);
    post_sends(routes, range, round, transfers[round % kRing]);
    routes.from[me_].within(range).copy_from(routes.to[me_].within(range).data);
  };
  const auto collect = [&](size_t round) {
    if (round == 0) compare_calls();
    await(transfers[round % kRing]);
  };
  announced(call, [&] { pieces.pipeline(post, [](size_t) {}, collect); });
}

void NetGroup::expect(const Call& call, const Routes& routes, size_t number, Transfers& posted) {
  guarded([&] {
    if (number == 0) announce(call);
    post_receives(routes, {0, routes.longest}, number, posted);
  });
}

void NetGroup::send(const Routes& routes, size_t number, Transfers& posted) {
  guarded([&] { post_sends(routes, {0, routes.longest}, number, posted); });
}

void NetGroup::complete(Transfers& posted) {
  guarded([&] {
    compare_calls();
    await(posted);
  });
}

// The transport cannot survive a send and a receive of different sizes. Waiting for the peers'
// calls before sending would idle the link, so instead the data's tags depend on the call:
// the data of unequal calls never meets, and compare_calls() has time to say so.
void NetGroup::announce(const Call& call) {
  calls_[me_].announcement = channel_.announce(call);
  call_hash_ = call.hash();
  ++collectives_;
  for (int member = 0; member < size_; ++member) {
    if (member == me_) continue;
    announcements_.push_back(
        transport_->receive(member, collectives_, &calls_[member], sizeof(Opening)));
    announcements_.push_back(transport_->send(member, collectives_, &calls_[me_], sizeof(Opening)));
  }
}

// Must come before the first wait for data.
void NetGroup::compare_calls(Weighing* weighing) {
  await(announcements_);
  std::vector<double> weights;
  for (int member = 0; member < size_; ++member) {
    channel_.hear(calls_[me_].announcement.call, ranks_[member], calls_[member].announcement);
    if (weighing) weights.push_back(calls_[member].weight);
  }
  if (weighing) weighing->settle(std::move(weights));
}

uint64_t NetGroup::tag(size_t round, bool is_result) const {
  constexpr uint64_t kData = uint64_t{1} << 63;  // announcements count up from 1
  return kData | (call_hash_ + (collectives_ << 32) + 2 * round + is_result);
}

// Two members send the same number of bytes if each simply gets all the other's data and adds it
// up itself, and then no result has to come back.
void NetGroup::merge_in_pair(const Buffer& buffer, const Merge& merge) {
  const Pieces pieces(buffer.bytes(), 1, box_bytes_);
  const int peer = 1 - me_;
  Merger merger(merge, buffer, me_, Merger::Results::kToBuffer, reduction_);
  std::array<Transfers, kRing> transfers;

  const auto post = [&](size_t round) {
    const Range piece = pieces.at(round, 0);
    if (piece.bytes == 0) return;
    char* data = buffer.contiguous(piece);
    if (data == nullptr) buffer.read(piece, data = box(round, peer, Use::kStaging));
    transfers[round % kRing].push_back(transport_->receive(
        peer, tag(round, false), box(round, peer, Use::kContribution), piece.bytes));
    transfers[round % kRing].push_back(
        transport_->send(peer, tag(round, false), data, piece.bytes));
  };
  const auto collect = [&](size_t round) {
    if (round == 0) compare_calls(merge.weighing);
    await(transfers[round % kRing]);
    char* theirs = box(round, peer, Use::kContribution);
    merger(pieces.at(round, 0), {theirs, theirs});
  };
  pieces.pipeline(post, [](size_t) {}, collect);
}

void NetGroup::merge_in_pieces(const Buffer& buffer, const Merge& merge) {
  const Pieces pieces(buffer.bytes(), size_, box_bytes_, merge.cuts);
  Merger merger(merge, buffer, me_, Merger::Results::kToBuffer, reduction_);
  std::vector<char*> boxes(size_);
  std::array<Transfers, kRing> before_merge, before_collect;

  // A piece travels from where it lies, unless it spans several tensors.
  const auto place = [&](size_t round, int owner) {
    char* direct = buffer.contiguous(pieces.at(round, owner));
    return direct != nullptr ? direct : box(round, owner, Use::kStaging);
  };
  const auto is_staged = [&](Range piece) { return piece.bytes > 0 && !buffer.contiguous(piece); };

  const auto post = [&](size_t round) {
    const Range own = pieces.at(round, me_);
    for (int step = 1; step < size_; ++step) {
      // Each member starts with a different peer, so that they do not all send to one.
      const int peer = (me_ + step) % size_;
      if (own.bytes > 0 && merge.needs(peer)) {
        before_merge[round % kRing].push_back(transport_->receive(
            peer, tag(round, false), box(round, peer, Use::kContribution), own.bytes));
      }
      const Range piece = pieces.at(round, peer);
      if (piece.bytes == 0) continue;
      char* data = place(round, peer);
      Transfers& transfers = before_collect[round % kRing];
      // The result may land where the contribution lies: it cannot come before that has left.
      if (merge.reaches(me_)) {
        transfers.push_back(transport_->receive(peer, tag(round, true), data, piece.bytes));
      }
      if (!merge.needs(me_)) continue;
      if (is_staged(piece)) buffer.read(piece, data);
      transfers.push_back(transport_->send(peer, tag(round, false), data, piece.bytes));
    }
  };
  const auto merge_own = [&](size_t round) {
    if (round == 0) compare_calls(merge.weighing);
    const Range own = pieces.at(round, me_);
    if (own.bytes == 0) return;
    await(before_merge[round % kRing]);
    for (int peer = 0; peer < size_; ++peer) boxes[peer] = box(round, peer, Use::kContribution);
    merger(own, boxes);
    char* data = place(round, me_);
    if (is_staged(own)) buffer.read(own, data);
    for (int step = 1; step < size_; ++step) {
      const int peer = (me_ + step) % size_;
      if (!merge.reaches(peer)) continue;
      before_collect[round % kRing].push_back(
          transport_->send(peer, tag(round, true), data, own.bytes));
    }
  };
  const auto collect = [&](size_t round) {
    await(before_collect[round % kRing]);
    for (int owner = 0; owner < size_; ++owner) {
      const Range piece = pieces.at(round, owner);
      if (owner != me_ && is_staged(piece)) buffer.write(piece, place(round, owner));
    }
  };
  pieces.pipeline(post, merge_own, collect);
}

}  // namespace pdc
