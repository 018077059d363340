#include "core/collectives/net/riders.h"

namespace pdc {

void Riders::make_blocks(size_t count, size_t width) {
  width_ = width;
  blocks_.resize(std::max({blocks_.size(), count * width, size_t{1}}));
}

void Riders::gather(const Call& call, double weight) {
  const auto bytes_at = [this](int distance) { return pattern_.news_at(distance) * width_; };
  opening_.run(
      call, weight,
      [&](int distance, char* room) {
        return std::copy_n(block(0), bytes_at(distance), room) - room;
      },
      [&](int distance, char* data) { std::copy_n(data, bytes_at(distance), block(distance)); });
}

void Riders::route(const Call& call, double weight, HostSum* sum) {
  const auto for_each_moved = [&](int distance, char* at, auto visit) {
    for (int offset = distance; offset < pattern_.size; offset += sum ? 2 * distance : 1) {
      if (offset & distance) visit(offset, std::exchange(at, at + width_));
    }
    return at;
  };
  const auto fill = [&](int distance, char* room) {
    return for_each_moved(distance, room,
                          [&](int offset, char* at) { std::copy_n(block(offset), width_, at); }) -
           room;
  };
  opening_.run(call, weight, fill, [&](int distance, char* data) {
    for_each_moved(distance, data, [&](int offset, char* at) {
      if (sum) return sum->add(pattern_.me, distance, block(offset - distance), at, width_);
      std::copy_n(at, width_, block(offset));
    });
  });
}

void Riders::spread(const Call& call, int root) {
  const int offset = pattern_.offset_of(root);
  const auto fill = [&](int distance, char* room) {
    return std::copy_n(block(0), offset < pattern_.news_at(distance) ? width_ : 0, room) - room;
  };
  opening_.run(call, 1, fill, [&](int distance, char* data) {
    if (offset / distance == 1) std::copy_n(data, width_, block(0));
  });
}

void Riders::add_blocks(HostSum& sum) {
  std::vector<char*> inputs;
  for (int member = 0; member < pattern_.size; ++member)
    inputs.push_back(block(pattern_.offset_of(member)));
  sum.add_all(inputs, block(0), width_);
}

void Riders::run(Way::Name way, const Call& call, const Buffer& buffer, const Merge& merge,
                 size_t width) {
  if (merge.cuts || way == Way::Name::kHalving || way == Way::Name::kByOwners) {
    return merge_in_parts(way, call, buffer, merge, width);
  }
  const Range all{0, buffer.bytes()};
  const double weight = merge.weighing ? merge.weighing->weight : 1;
  HostSum sum(merge, opening_.weights());
  make_blocks(way == Way::Name::kToAll ? pattern_.size : 1, all.bytes);
  if (merge.needs(pattern_.me)) buffer.read(all, block(0));
  if (way == Way::Name::kFromRoot) {
    spread(call, merge.root);
  } else if (way == Way::Name::kDoubling) {
    opening_.run(
        call, weight, [&](int, char* room) { return std::copy_n(block(0), width_, room) - room; },
        [&](int distance, char* data) {
          if (width_ > 0) sum.add(pattern_.me, distance, block(0), data, width_);
        });
    sum.settle();
  } else {
    gather(call, weight);
    sum.settle();
    add_blocks(sum);
  }
  if (merge.reaches(pattern_.me)) buffer.write(all, block(0));
}

void Riders::merge_in_parts(Way::Name way, const Call& call, const Buffer& buffer,
                            const Merge& merge, size_t width) {
  const Pieces parts(buffer.bytes(), pattern_.size, SIZE_MAX, merge.cuts);
  const auto part_of = [&](int member) {
    const std::vector<size_t>* const cuts = merge.cuts;
    return cuts ? Range{(*cuts)[member], (*cuts)[member + 1] - (*cuts)[member]}
                : parts.at(0, member);
  };
  make_blocks(pattern_.size,
              merge.cuts ? width : Pieces::piece_bytes(buffer.bytes(), pattern_.size));
  if (merge.half == Merge::Half::kGather) {
    buffer.read(part_of(pattern_.me), block(0));
  } else {
    for (int offset = 0; offset < pattern_.size; ++offset) {
      const Range part = part_of(pattern_.behind(offset));
      buffer.read(part, block(offset));
      std::fill(block(offset) + part.bytes, block(offset + 1), 0);
    }
    HostSum sum(merge, opening_.weights());
    route(call, merge.weighing ? merge.weighing->weight : 1,
          way == Way::Name::kHalving ? &sum : nullptr);
    sum.settle();
    if (way != Way::Name::kHalving) add_blocks(sum);
  }
  if (merge.half != Merge::Half::kReduce) gather(call, 1);
  for (int offset = 0; offset < (merge.half == Merge::Half::kReduce ? 1 : pattern_.size);
       ++offset) {
    buffer.write(part_of(pattern_.ahead(offset)), block(offset));
  }
}

void Riders::exchange(Way::Name way, const Call& call, const Routes& routes) {
  const bool is_gather = way == Way::Name::kToAll;
  make_blocks(pattern_.size, routes.longest);
  for (int offset = 1; offset < (is_gather ? 2 : pattern_.size); ++offset) {
    const Span part = routes.to[pattern_.behind(offset)];
    std::copy_n(part.data, part.bytes, block(is_gather ? 0 : offset));
  }
  is_gather ? gather(call, 1) : route(call, 1, nullptr);
  routes.from[pattern_.me].copy_from(routes.to[pattern_.me].data);
  for (int offset = 1; offset < pattern_.size; ++offset)
    routes.from[pattern_.ahead(offset)].copy_from(block(offset));
}

}  // namespace pdc
