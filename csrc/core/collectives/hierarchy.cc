#include "core/collectives/hierarchy.h"

#include <numeric>

namespace pdc {

std::atomic<size_t> ChunkSizes::usual_net_message{kNetMessage};

Hierarchy::Hierarchy(const std::shared_ptr<Channel>& channel, const std::vector<int>& host_of,
                     const TransportFactory& connect, ChunkSizes sizes)
    : channel_(channel),
      host_of_(host_of),
      host_(host_of.at(channel->job().rank)),
      connect_(connect),
      sizes_(sizes),
      hosts_(*std::max_element(host_of.begin(), host_of.end()) + 1) {
  for (size_t rank = 0; rank < host_of.size(); ++rank) hosts_[host_of[rank]].push_back(rank);
  std::vector<int> leaders;
  for (const auto& ranks : hosts_) {
    leaders.push_back(ranks.at(0));
    largest_host_ = std::max(largest_host_, ranks.size());
  }
  if (hosts_[host_].size() > 1)
    shm_.emplace(*channel, hosts_[host_], sizes.shm_round, sizes.shm_small, sizes.shm_pulled);
  if (spans_hosts() && leaders[host_] == channel->job().rank) {
    net_.emplace(channel, leaders, connect, Channel::kTransport, sizes.ways(leaders.size()));
  }
}

NetGroup& Hierarchy::among_all_ranks() {
  if (!direct_) {
    std::vector<int> ranks(size());
    std::iota(ranks.begin(), ranks.end(), 0);
    auto group = std::make_unique<NetGroup>(channel_, ranks, connect_, Channel::kDirect,
                                            sizes_.ways(size()));
    std::lock_guard lock(direct_mutex_);
    channel_->check_usable();  // an abort() until now has missed this transport
    direct_ = std::move(group);
  }
  return *direct_;
}

void Hierarchy::abort() {
  if (net_) net_->abort();
  std::lock_guard lock(direct_mutex_);
  if (direct_) direct_->abort();
}

void Hierarchy::run(const Call& call, const Buffer& buffer) {
  if (!spans_hosts() || largest_host_ == 1) return run_slice(call, buffer);
  const Pieces slices(buffer.bytes(), 1, sizes_.slice);
  for (size_t slice = 0; slice < slices.rounds(); ++slice) {
    run_slice(call, buffer.slice(slices.at(slice, 0)));
  }
}

void Hierarchy::reduce(const Call& call, Span data) {
  const Pieces slices(data.bytes, 1, sizes_.net_round);
  const bool is_root = rank() == call.root;
  const std::unique_ptr<char[]> copy(new char[is_root ? 0 : slices.at(0, 0).bytes]);
  for (size_t slice = 0; slice < slices.rounds(); ++slice) {
    const Span part = data.within(slices.at(slice, 0));
    const Span reduced = is_root ? part : Span{copy.get(), part.bytes};
    reduced.copy_from(part.data);
    run_slice(call, Buffer(reduced.data, reduced.bytes));
  }
}

// The mean is taken in two parts, so that a host's sum cannot overflow a half float.
Merge Hierarchy::inside(const Call& call) const {
  Merge merge{call.dtype, call.share_of(largest_host_), -1, call.op};
  if (const int source = call.source(); source >= 0) {
    const std::vector<int>& ranks = hosts_[host_];
    const bool is_here = host_of_[source] == host_;
    merge.root = is_here ? std::find(ranks.begin(), ranks.end(), source) - ranks.begin() : 0;
  }
  return merge;
}

Merge Hierarchy::across(const Call& call) const {
  const double scale = call.op == Op::kMean ? static_cast<double>(largest_host_) / size() : 1;
  return {call.dtype, scale, call.source() < 0 ? -1 : host_of_[call.source()], call.op};
}

std::optional<double> Hierarchy::merge_inside(const Call& call, const Buffer& buffer, Merge merge) {
  Weighing weighing{buffer.weight.value_or(1)};
  if (shm_) {
    if (buffer.weight) merge.weighing = &weighing;
    // Also where it has nothing to give to a broadcast: this is where its ranks compare calls.
    shm_->run(call, buffer, merge);
  } else if (call.source() < 0 && largest_host_ > 1) {
    Reduction scratch{};
    Merger(merge, buffer, 0, Merger::Results::kToBuffer, scratch)({0, buffer.bytes()}, {nullptr});
  }
  if (weighing.factors.empty()) return buffer.weight;
  has_unequal_weights_ = true;
  return weighing.weight;
}

void Hierarchy::merge_across(const Call& call, const Buffer& buffer, Merge merge,
                             std::optional<double> weight) {
  if (!weight) return net_->run(call, buffer, merge);
  Weighing weighing{*weight};
  for (const std::vector<int>& ranks : hosts_) weighing.sizes.push_back(ranks.size());
  merge.weighing = &weighing;
  net_->run(call, buffer, merge);
  if (!weighing.factors.empty()) has_unequal_weights_ = true;
}

void Hierarchy::share_from_first(const Call& call, const Buffer& buffer) {
  if (shm_) shm_->run(call, buffer, Merge{call.dtype, 1, 0});
}

void Hierarchy::run_slice(const Call& call, const Buffer& buffer) {
  const std::optional<double> weight = merge_inside(call, buffer, inside(call));
  if (net_) merge_across(call, buffer, across(call), weight);
  if (spans_hosts()) share_from_first(call, buffer);
}

}  // namespace pdc
