// The large collectives. A range travels from where it lies, unless it spans several tensors.
#include <array>

#include "core/collectives/net/net_group.h"

namespace pdc {

void NetGroup::add_piece(HostSum& sum, const Buffer& buffer, Range piece,
                         const std::vector<char*>& boxes) {
  std::vector<char*> inputs(size_);
  buffer.for_each(piece, [&](char* own, size_t at, size_t bytes) {
    for (int member = 0; member < size_; ++member)
      inputs[member] = member == me_ ? own : boxes[member] + at;
    sum.add_all(inputs, own, bytes);
  });
}

// Two members send the same number of bytes if each simply gets all the other's data and adds it
// up itself, and then no result has to come back.
void NetGroup::merge_in_pair(const Buffer& buffer, const Merge& merge) {
  const size_t width = ways_.piece_bytes();
  const Pieces pieces(buffer.bytes(), 1, width);
  char* const all = boxes(2 * kRing * width);
  const auto box = [&](size_t round, bool is_own) {
    return all + (is_own * kRing + round % kRing) * width;
  };
  const int peer = 1 - me_;
  HostSum sum(merge, opening_.weights());
  std::array<Transfers, kRing> transfers;

  const auto post = [&](size_t round) {
    const Range piece = pieces.at(round, 0);
    char* data = buffer.contiguous(piece);
    if (data == nullptr) buffer.read(piece, data = box(round, true));
    transfers[round % kRing].push_back(
        wires_.receive(peer, tag(round, false), box(round, false), piece.bytes));
    transfers[round % kRing].push_back(wires_.send(peer, tag(round, false), data, piece.bytes));
  };
  const auto collect = [&](size_t round) {
    if (round == 0) opening_.finish(), sum.settle();
    wires_.await(transfers[round % kRing]);
    add_piece(sum, buffer, pieces.at(round, 0), {box(round, false), box(round, false)});
  };
  pieces.pipeline(post, [](size_t) {}, collect);
}

void NetGroup::merge_in_pieces(const Buffer& buffer, const Merge& merge) {
  const size_t width = ways_.piece_bytes();
  const Pieces pieces(buffer.bytes(), size_, width, merge.cuts);
  char* const all = boxes(2 * kRing * size_ * width);
  const auto box = [&](size_t round, int member, bool is_staging) {
    return all + ((is_staging * kRing + round % kRing) * size_ + member) * width;
  };
  HostSum sum(merge, opening_.weights());
  std::vector<char*> contributions(size_);
  std::array<Transfers, kRing> before_merge, before_collect;
  const bool adds = merge.needs(me_), gathers = merge.reaches(me_);

  const auto place = [&](size_t round, int owner) {
    char* direct = buffer.contiguous(pieces.at(round, owner));
    return direct != nullptr ? direct : box(round, owner, true);
  };
  const auto is_staged = [&](Range piece) { return piece.bytes > 0 && !buffer.contiguous(piece); };

  const auto post = [&](size_t round) {
    const Range own = pieces.at(round, me_);
    for (int step = 1; step < size_; ++step) {
      // Each member starts with a different peer, so that they do not all send to one.
      const int peer = (me_ + step) % size_;
      if (own.bytes > 0 && adds) {
        before_merge[round % kRing].push_back(
            wires_.receive(peer, tag(round, false), box(round, peer, false), own.bytes));
      }
      const Range piece = pieces.at(round, peer);
      if (piece.bytes == 0) continue;
      char* data = place(round, peer);
      Transfers& transfers = before_collect[round % kRing];
      // The result may land where the contribution lies: it cannot come before that has left.
      if (gathers) transfers.push_back(wires_.receive(peer, tag(round, true), data, piece.bytes));
      if (!adds) continue;
      if (is_staged(piece)) buffer.read(piece, data);
      transfers.push_back(wires_.send(peer, tag(round, false), data, piece.bytes));
    }
  };
  const auto merge_own = [&](size_t round) {
    if (round == 0) opening_.finish(), sum.settle();
    const Range own = pieces.at(round, me_);
    if (own.bytes == 0) return;
    wires_.await(before_merge[round % kRing]);
    for (int peer = 0; peer < size_; ++peer) contributions[peer] = box(round, peer, false);
    if (adds) add_piece(sum, buffer, own, contributions);
    if (!gathers) return;
    char* data = place(round, me_);
    if (is_staged(own)) buffer.read(own, data);
    for (int step = 1; step < size_; ++step) {
      before_collect[round % kRing].push_back(
          wires_.send((me_ + step) % size_, tag(round, true), data, own.bytes));
    }
  };
  const auto collect = [&](size_t round) {
    wires_.await(before_collect[round % kRing]);
    for (int owner = 0; gathers && owner < size_; ++owner) {
      const Range piece = pieces.at(round, owner);
      if (owner != me_ && is_staged(piece)) buffer.write(piece, place(round, owner));
    }
  };
  pieces.pipeline(post, merge_own, collect);
}

// A slice takes a stage for each distance, in which partners add up half of what each still has,
// and then the same back, in which they swap their sums. Each stage has a slice of its own.
void NetGroup::merge_by_halving(const Buffer& buffer, const Merge& merge) {
  const size_t levels = wires_.pattern().levels(), stages = 2 * levels;
  const size_t width = ways_.slice_bytes();
  const Pieces slices(buffer.bytes(), 1, width);
  char* const all = boxes((1 + stages) * width);
  const auto box = [&](size_t level) { return all + width - (width >> level); };
  const auto place = [&](size_t slice) {
    char* const direct = buffer.contiguous(slices.at(slice, 0));
    return Span{direct ? direct : all + (1 + slice % stages) * width, slices.at(slice, 0).bytes};
  };
  // What this member keeps at that level, or gives away.
  const auto half = [&](size_t slice, size_t level, bool is_kept) {
    const Span whole = place(slice);
    Range range{0, size_ * Pieces::piece_bytes(whole.bytes, size_)};
    for (size_t at = 0; at <= level; ++at) {
      range.bytes /= 2;
      if (bool(me_ >> at & 1) == (is_kept || at < level)) range.offset += range.bytes;
    }
    return whole.within(range);
  };
  HostSum sum(merge, opening_.weights());
  std::vector<Transfers> transfers(stages);

  const auto post = [&](size_t slice, size_t stage) {
    const bool adds = stage < levels;
    const size_t level = adds ? stage : stages - 1 - stage;
    const int partner = me_ ^ 1 << level;
    const uint64_t own_tag = opening_.tag(slice * stages + stage);
    const Span in = half(slice, level, adds), out = half(slice, level, !adds);
    if (in.bytes > 0)
      transfers[stage].push_back(
          wires_.receive(partner, own_tag, adds ? box(level) : in.data, in.bytes));
    if (out.bytes > 0)
      transfers[stage].push_back(wires_.send(partner, own_tag, out.data, out.bytes));
  };
  for (size_t turn = 0; turn < slices.rounds() + stages; ++turn) {
    if (turn == 1) opening_.finish(), sum.settle();
    for (size_t slice = turn - std::min(turn, stages); slice < std::min(turn + 1, slices.rounds());
         ++slice) {
      const size_t stage = turn - slice;
      const Range range = slices.at(slice, 0);
      if (stage > 0) wires_.await(transfers[stage - 1]);
      if (stage == 0 && !buffer.contiguous(range)) buffer.read(range, place(slice).data);
      if (stage > 0 && stage <= levels) {
        const Span kept = half(slice, stage - 1, true);
        sum.add(me_, 1 << (stage - 1), kept.data, box(stage - 1), kept.bytes);
      }
      if (stage < stages) post(slice, stage);
      if (stage == stages && !buffer.contiguous(range)) buffer.write(range, place(slice).data);
    }
  }
}

// Members count from the root. In the tree, one at a depth of d feeds those that are 2^d and
// 2^(d+1) further, which are near.
void NetGroup::pass_down(const Buffer& buffer, int root, Way::Name way) {
  const int own = (me_ - root + size_) % size_;
  int parent = own - 1;
  std::vector<int> children{own + 1};
  if (way == Way::Name::kBinaryTree) {
    const int breadth = 1 << (31 - __builtin_clz(own + 1));
    parent = own - (own + 1 < breadth + breadth / 2 ? breadth / 2 : breadth);
    children = {own + breadth, own + 2 * breadth};
  }
  const size_t width = ways_.broadcast_piece_bytes();
  const Pieces pieces(buffer.bytes(), 1, width);
  char* const all = boxes(kRing * width);
  const auto place = [&](size_t round) {
    char* const direct = buffer.contiguous(pieces.at(round, 0));
    return direct ? direct : all + round % kRing * width;
  };
  std::array<Transfers, kRing> transfers;

  const auto post = [&](size_t round) {
    if (own == 0) return;
    transfers[round % kRing].push_back(wires_.receive((root + parent) % size_, tag(round, false),
                                                      place(round), pieces.at(round, 0).bytes));
  };
  const auto pass_on = [&](size_t round) {
    const Range piece = pieces.at(round, 0);
    if (own > 0) opening_.finish();
    wires_.await(transfers[round % kRing]);
    if (!buffer.contiguous(piece))
      own == 0 ? buffer.read(piece, place(round)) : buffer.write(piece, place(round));
    for (const int child : children) {
      if (child >= size_) break;
      transfers[round % kRing].push_back(
          wires_.send((root + child) % size_, tag(round, false), place(round), piece.bytes));
    }
  };
  pieces.pipeline(post, pass_on, [&](size_t round) {
    opening_.finish();
    wires_.await(transfers[round % kRing]);
  });
}

}  // namespace pdc
