#include "core/collectives/net/ways.h"

#include <algorithm>
#include <optional>

#include "core/collectives/net/pattern.h"
#include "core/collectives/pieces.h"

namespace pdc {
namespace {

// Past these many members, a direct round grows, and the opening's room.
constexpr int kFewMembers = 64, kManyMembers = 192;

class Cheapest {
 public:
  explicit Cheapest(const Ways& ways)
      : size(ways.size), levels(Pattern{ways.size, 0}.levels()), ways_(ways) {}

  // `longest` is the most data in a message of the opening.
  void offer(const Way& way, double longest = 0) {
    const auto cost = [this](const Way& each) {
      return (each.messages + each.beside / 2) * ways_.message_bytes + each.bytes;
    };
    if (longest <= ways_.room() && (!best_ || cost(way) < cost(*best_))) best_ = way;
  }
  void offer_direct(int phases, double part) {
    const double rounds = std::max<size_t>(1, divide_up(part, ways_.piece_bytes()));
    offer({Way::Name::kDirect, levels + phases - 1, phases * (size - 1) * part,
           phases * rounds * (size - 1)});
  }
  // How often a member's parts are passed on.
  double hops() const {
    int all = 0;
    for (int offset = 1; offset < size; ++offset) all += __builtin_popcount(offset);
    return all;
  }
  bool can_halve(bool is_tree) const { return is_tree && Pattern{ways_.size, 0}.has_pairs(); }
  operator Way() const { return *best_; }

  const double size, levels;

 private:
  const Ways& ways_;
  std::optional<Way> best_;
};

}  // namespace

size_t Ways::room() const { return small_bytes * divide_up(size, kManyMembers); }
size_t Ways::piece_bytes() const {
  return Pieces::piece_bytes(round_bytes, std::min(size, kFewMembers));
}
size_t Ways::broadcast_piece_bytes() const { return Pieces::piece_bytes(round_bytes, 8); }
// A member has two slices' bytes under way, which wait in the network's queues. So a slice is
// short, but grows with many members, so that the messages of the last halving stay large.
size_t Ways::slice_bytes() const {
  return size * Pieces::piece_bytes(round_bytes * std::clamp(size, 16, kFewMembers) / 32, size);
}

Way Ways::all_reduce(size_t bytes, bool is_tree) const {
  Cheapest best(*this);
  const double all = bytes, part = Pieces::piece_bytes(bytes, size), levels = best.levels;
  if (best.can_halve(is_tree)) {
    best.offer({Way::Name::kDoubling, levels, levels * all}, all);
    best.offer({Way::Name::kHalving, 2 * levels, 2 * (size - 1) * part}, size / 2 * part);
  }
  best.offer({Way::Name::kToAll, levels, (size - 1) * all}, size / 2 * all);
  best.offer({Way::Name::kByOwners, 2 * levels, (best.hops() + size - 1) * part}, size / 2 * part);
  // Its messages are larger than the direct ones, and it needs no far peer.
  if (best.can_halve(is_tree) && size > 2) {
    best.offer({Way::Name::kHalvingInRounds, 3 * levels - 1, 2 * (size - 1) * part});
  } else {
    best.offer_direct(size > 2 ? 2 : 1, size > 2 ? part : all);
  }
  return best;
}

Way Ways::broadcast(size_t bytes) const {
  Cheapest best(*this);
  const double all = bytes, piece = std::min(bytes, broadcast_piece_bytes()), levels = best.levels;
  best.offer({Way::Name::kFromRoot, levels, levels * all}, all);
  best.offer({Way::Name::kChain, levels + size - 1, all + (size - 2) * piece});
  best.offer({Way::Name::kBinaryTree, 2 * levels, 2 * all + 2 * std::max(levels - 2, 0.0) * piece});
  return best;
}

Way Ways::reduce_scatter(size_t bytes, bool is_tree) const {
  Cheapest best(*this);
  const double part = bytes;
  if (best.can_halve(is_tree))
    best.offer({Way::Name::kHalving, best.levels, (size - 1) * part}, size / 2 * part);
  best.offer(all_to_all(bytes));
  return best;
}

Way Ways::all_gather(size_t bytes) const {
  Cheapest best(*this);
  const double part = bytes;
  best.offer({Way::Name::kToAll, best.levels, (size - 1) * part}, size / 2 * part);
  best.offer_direct(1, part);
  return best;
}

Way Ways::all_to_all(size_t bytes) const {
  Cheapest best(*this);
  const double part = bytes;
  best.offer({Way::Name::kByOwners, best.levels, best.hops() * part}, size / 2 * part);
  best.offer_direct(1, part);
  return best;
}

}  // namespace pdc
