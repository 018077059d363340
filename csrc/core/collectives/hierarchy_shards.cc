// The two halves of an allreduce, for data of which each rank owns one shard.
#include "core/collectives/hierarchy.h"

namespace pdc {

// The same range of every shard, host by host.
struct Hierarchy::ShardSlice {
  Buffer all, own_host, other_hosts;
  std::vector<size_t> by_host{0};  // cuts `all`
  std::vector<size_t> by_rank{0};  // cuts `own_host`
};

std::vector<Hierarchy::ShardSlice> Hierarchy::slices_of(const std::vector<Buffer>& shards) const {
  size_t longest = 1;
  for (const Buffer& shard : shards) longest = std::max(longest, shard.bytes());
  const bool is_sliced = spans_hosts() && largest_host_ > 1;
  const size_t width = is_sliced ? Pieces::piece_bytes(sizes_.slice, size()) : longest;
  std::vector<ShardSlice> slices;
  for (size_t offset = 0; offset < longest; offset += width) {
    ShardSlice& slice = slices.emplace_back();
    slice.all.weight = shards[rank()].weight;
    for (const std::vector<int>& ranks : hosts_) {
      Buffer& side = &ranks == &own_host() ? slice.own_host : slice.other_hosts;
      for (const int rank : ranks) {
        const size_t left = shards[rank].bytes() - std::min(offset, shards[rank].bytes());
        shards[rank].for_each({offset, std::min(width, left)},
                              [&](char* data, size_t, size_t bytes) {
                                slice.all.append(data, bytes);
                                side.append(data, bytes);
                              });
        if (&side == &slice.own_host) slice.by_rank.push_back(side.bytes());
      }
      slice.by_host.push_back(slice.all.bytes());
    }
  }
  return slices;
}

void Hierarchy::reduce_shards(const Call& call, const std::vector<Buffer>& shards) {
  constexpr auto kHalf = Merge::Half::kReduce;
  for (const ShardSlice& slice : slices_of(shards)) {
    if (spans_hosts()) {
      const std::optional<double> weight = merge_inside(call, slice.all, inside(call));
      if (net_) merge_across(call, slice.all, across(call).only(kHalf, slice.by_host), weight);
      share_from_first(call, slice.own_host);
    } else if (shm_) {
      merge_inside(call, slice.all, inside(call).only(kHalf, slice.by_rank));
    }
  }
}

void Hierarchy::gather_shards(const Call& call, const std::vector<Buffer>& shards) {
  constexpr auto kHalf = Merge::Half::kGather;
  for (const ShardSlice& slice : slices_of(shards)) {
    if (shm_) shm_->run(call, slice.own_host, Merge{call.dtype}.only(kHalf, slice.by_rank));
    if (net_) net_->run(call, slice.all, Merge{call.dtype}.only(kHalf, slice.by_host));
    if (spans_hosts()) share_from_first(call, slice.other_hosts);
  }
}

}  // namespace pdc
