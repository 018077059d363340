#include "core/collectives/net_group.h"

#include <array>

#include "core/base/error.h"

namespace pdc {
namespace {

constexpr size_t kLag = 4;
constexpr size_t kRing = 2 * kLag;

}  // namespace

NetGroup::NetGroup(Channel& channel, std::vector<int> ranks, std::unique_ptr<Transport> transport,
                   size_t round_bytes)
    : channel_(channel),
      ranks_(std::move(ranks)),
      size_(ranks_.size()),
      me_(std::find(ranks_.begin(), ranks_.end(), channel.job().rank) - ranks_.begin()),
      box_bytes_(Pieces::piece_bytes(round_bytes, size_)),
      boxes_(new char[2 * kRing * size_ * box_bytes_]),
      transport_(std::move(transport)) {}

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

void NetGroup::run(const Call& call, const Buffer& buffer, const Merge& merge) {
  try {
    compare_calls(call);
    exchange(buffer, merge);
  } catch (const CommunicationError&) {
    throw;
  } catch (const std::exception& error) {
    channel_.fail_in_transport(error.what());
  }
}

// Before any data: the transport cannot survive a send and a receive of different sizes.
void NetGroup::compare_calls(const Call& call) {
  const uint64_t tag = next_tag_++;
  std::vector<Call> calls(size_, call);
  Transfers transfers;
  for (int member = 0; member < size_; ++member) {
    if (member == me_) continue;
    transfers.push_back(transport_->receive(member, tag, &calls[member], sizeof call));
    transfers.push_back(transport_->send(member, tag, &call, sizeof call));
  }
  await(transfers);
  for (int member = 0; member < size_; ++member) {
    require_same_call(ranks_[me_], call, ranks_[member], calls[member]);
  }
}

void NetGroup::exchange(const Buffer& buffer, const Merge& merge) {
  const Pieces pieces(buffer.bytes(), size_, box_bytes_);
  const uint64_t first_tag = std::exchange(next_tag_, next_tag_ + 2 * pieces.rounds());
  const auto contribution_tag = [&](size_t round) { return first_tag + 2 * round; };
  const auto result_tag = [&](size_t round) { return first_tag + 2 * round + 1; };
  Merger merger(merge, buffer, me_, Merger::Results::kToBuffer);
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
            peer, contribution_tag(round), box(round, peer, Use::kContribution), own.bytes));
      }
      const Range piece = pieces.at(round, peer);
      if (piece.bytes == 0) continue;
      char* data = place(round, peer);
      Transfers& transfers = before_collect[round % kRing];
      // The result may land where the contribution lies: it cannot come before that has left.
      if (merge.root != me_) {
        transfers.push_back(transport_->receive(peer, result_tag(round), data, piece.bytes));
      }
      if (!merge.needs(me_)) continue;
      if (is_staged(piece)) buffer.read(piece, data);
      transfers.push_back(transport_->send(peer, contribution_tag(round), data, piece.bytes));
    }
  };
  const auto merge_own = [&](size_t round) {
    const Range own = pieces.at(round, me_);
    if (own.bytes == 0) return;
    await(before_merge[round % kRing]);
    for (int peer = 0; peer < size_; ++peer) boxes[peer] = box(round, peer, Use::kContribution);
    merger(own, boxes);
    char* data = place(round, me_);
    if (is_staged(own)) buffer.read(own, data);
    for (int step = 1; step < size_; ++step) {
      const int peer = (me_ + step) % size_;
      if (peer == merge.root) continue;
      before_collect[round % kRing].push_back(
          transport_->send(peer, result_tag(round), data, own.bytes));
    }
  };
  const auto collect = [&](size_t round) {
    await(before_collect[round % kRing]);
    for (int owner = 0; owner < size_; ++owner) {
      const Range piece = pieces.at(round, owner);
      if (owner != me_ && is_staged(piece)) buffer.write(piece, place(round, owner));
    }
  };
  pieces.pipeline(kLag, post, merge_own, collect);
}

}  // namespace pdc
