// The collectives in which ranks give or get different parts of the data.
#include "core/collectives/hierarchy.h"

namespace pdc {

Routes Hierarchy::inside(const Routes& routes) const {
  const std::vector<int>& ranks = hosts_[host_];
  Routes local(ranks.size(), routes.longest);
  local.same_to_all = routes.same_to_all;
  for (size_t member = 0; member < ranks.size(); ++member) {
    local.to[member] = routes.to[ranks[member]];
    local.from[member] = routes.from[ranks[member]];
  }
  return local;
}

void Hierarchy::exchange(const Call& call, const Routes& routes) {
  if (size() == 1) return routes.from[0].copy_from(routes.to[0].data);
  if (!spans_hosts()) return shm_->exchange(call, routes);
  if (largest_host_ == 1) return net_->exchange(call, routes);
  // Ranks in any other collective would not come to these connections to compare calls.
  barrier(call);
  Routes remote = routes;
  if (shm_) {
    shm_->exchange(call, inside(routes));
    for (int rank : hosts_[host_]) remote.to[rank] = remote.from[rank] = {};
  }
  among_all_ranks().exchange(call, remote);
}

void Hierarchy::all_gather(const Call& call, Span own, Span all) {
  const auto routes_for = [&](Range range) {
    Routes routes(size(), range.bytes);
    routes.same_to_all = true;
    for (int rank = 0; rank < size(); ++rank) {
      routes.to[rank] = own.within(range);
      routes.from[rank] = all.part(rank, size()).within(range);
    }
    return routes;
  };
  if (!spans_hosts() || largest_host_ == 1) return exchange(call, routes_for({0, own.bytes}));

  const Pieces slices(own.bytes, 1, Pieces::piece_bytes(sizes_.slice, size()));
  for (size_t slice = 0; slice < slices.rounds(); ++slice) {
    const Routes routes = routes_for(slices.at(slice, 0));
    if (shm_) {
      shm_->exchange(call, inside(routes));
    } else {
      routes.from[rank()].copy_from(routes.to[rank()].data);
    }
    // In turn k, the hosts swap the parts of their k-th ranks.
    for (size_t turn = 0; net_ && turn < largest_host_; ++turn) {
      Routes between(hosts_.size(), routes.longest);
      for (size_t host = 0; host < hosts_.size(); ++host) {
        if (turn < hosts_[host].size()) between.from[host] = routes.from[hosts_[host][turn]];
      }
      between.same_to_all = true;
      std::fill(between.to.begin(), between.to.end(), between.from[host_]);
      net_->exchange(call, between);
    }
    Buffer remote;
    for (int rank = 0; rank < size(); ++rank) {
      if (host_of_[rank] != host_) remote.append(routes.from[rank].data, routes.from[rank].bytes);
    }
    share_from_first(call, remote);
  }
}

void Hierarchy::reduce_scatter(const Call& call, Span all, Span own) {
  if (size() == 1) return own.copy_from(all.data);
  if (!spans_hosts()) {
    Routes routes(size(), own.bytes);
    for (int rank = 0; rank < size(); ++rank) routes.to[rank] = all.part(rank, size());
    return shm_->reduce_scatter(call, routes, inside(call), own);
  }

  // A slice has the same range of every rank's part, and lies in `sorted` host by host.
  const std::vector<int>& ranks = hosts_[host_];
  const size_t position = std::find(ranks.begin(), ranks.end(), rank()) - ranks.begin();
  const Pieces slices(own.bytes, 1, Pieces::piece_bytes(sizes_.slice / 4, size()));
  const size_t width = slices.at(0, 0).bytes;
  const std::unique_ptr<char[]> sorted(new char[width * size()]);
  for (size_t slice = 0; slice < slices.rounds(); ++slice) {
    const Range range = slices.at(slice, 0);
    std::vector<size_t> cuts{0};
    char* end = sorted.get();
    for (const std::vector<int>& of_host : hosts_) {
      for (int rank : of_host)
        end = std::copy_n(all.part(rank, size()).within(range).data, range.bytes, end);
      cuts.push_back(end - sorted.get());
    }
    const Buffer buffer(sorted.get(), cuts.back());
    merge_inside(call, buffer, inside(call));
    if (net_) net_->run(call, buffer, across(call).only(Merge::Half::kReduce, cuts));
    const Span ours{sorted.get() + cuts[host_], cuts[host_ + 1] - cuts[host_]};
    share_from_first(call, Buffer(ours.data, ours.bytes));
    own.within(range).copy_from(ours.part(position, ranks.size()).data);
  }
}

}  // namespace pdc
