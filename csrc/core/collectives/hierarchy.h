#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "core/collectives/net/net_group.h"
#include "core/collectives/shm_group.h"

namespace pdc {

// How much data each layer handles at a time. None of it changes a result.
struct ChunkSizes {
  size_t shm_round = 128 << 10;  // a few rounds stay in a core's own cache
  size_t net_round = 2 << 20;
  // A host's other ranks see no progress while its first one crosses the network with this much.
  size_t slice = 32 << 20;
  size_t shm_small = 16 << 10;  // up to this over all ranks, waiting costs more than copying
  size_t net_small = 384 << 10, net_message = usual_net_message;  // as in Ways
  size_t shm_pulled = 128 << 10;  // below it, a system call costs more than it could save

  // Measured at 1 Gbit. The profile, if there is one, puts its own in the second's place.
  static constexpr size_t kNetMessage = 16 << 10;
  static std::atomic<size_t> usual_net_message;

  Ways ways(int hosts) const { return {hosts, net_round, net_small, net_message}; }
};

// One collective over the whole job: merge inside each host, cross the network once, and share.
// Each blocks. A wait on the network ends only through abort(), so another thread must keep watch.
class Hierarchy {
 public:
  // `host_of` numbers each rank's host from 0. All ranks must call this together.
  Hierarchy(const std::shared_ptr<Channel>& channel, const std::vector<int>& host_of,
            const TransportFactory& connect, ChunkSizes sizes);

  bool spans_hosts() const { return hosts_.size() > 1; }
  const std::vector<int>& own_host() const { return hosts_[host_]; }
  int size() const { return host_of_.size(); }
  int rank() const { return channel_->job().rank; }
  void abort();
  // Whether this rank has seen a mean of unequal weights since it was last asked.
  bool take_unequal_weights() const { return has_unequal_weights_.exchange(false); }

  // Replaces the data by its reduction over ranks, or by that of the call's source.
  void run(const Call& call, const Buffer& buffer);
  void barrier(const Call& call) { run(call, {}); }
  // Changes only the root's data.
  void reduce(const Call& call, Span data);

  // These are in hierarchy_parts.cc. `all` has an equal part for each rank.
  void all_gather(const Call& call, Span own, Span all);
  void reduce_scatter(const Call& call, Span all, Span own);
  // Between hosts, each pair of ranks uses a connection of its own.
  void exchange(const Call& call, const Routes& routes);

  // These are in hierarchy_shards.cc. `shards` has one for each rank, of any size.
  // Replaces this rank's own by its reduction over ranks. The others may be overwritten.
  void reduce_shards(const Call& call, const std::vector<Buffer>& shards);
  // Replaces the others by their owners' data.
  void gather_shards(const Call& call, const std::vector<Buffer>& shards);

 private:
  friend class Members;

  struct ShardSlice;

  std::vector<ShardSlice> slices_of(const std::vector<Buffer>& shards) const;
  Merge inside(const Call& call) const;
  Merge across(const Call& call) const;
  // Returns the host's weight, if the buffer has one.
  std::optional<double> merge_inside(const Call& call, const Buffer& buffer, Merge merge);
  // On the first rank of each host.
  void merge_across(const Call& call, const Buffer& buffer, Merge merge,
                    std::optional<double> weight);
  void share_from_first(const Call& call, const Buffer& buffer);
  void run_slice(const Call& call, const Buffer& buffer);
  Routes inside(const Routes& routes) const;
  NetGroup& among_all_ranks();

  const std::shared_ptr<Channel> channel_;
  const std::vector<int> host_of_;
  const int host_;
  const TransportFactory connect_;
  const ChunkSizes sizes_;
  std::vector<std::vector<int>> hosts_;
  size_t largest_host_ = 0;
  std::optional<ShmGroup> shm_;  // if this host has several ranks
  std::optional<NetGroup> net_;  // on the first rank of each host, if there are several
  mutable std::atomic<bool> has_unequal_weights_{false};
  std::mutex direct_mutex_;
  std::unique_ptr<NetGroup> direct_;  // among all ranks, once an exchange has needed it
};

}  // namespace pdc
