#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "core/collectives/net_group.h"
#include "core/collectives/shm_group.h"

namespace pdc {

// How much data each layer handles at a time. None of it changes a result.
struct ChunkSizes {
  size_t shm_round = 128 << 10;  // a few rounds stay in a core's own cache
  size_t net_round = 2 << 20;
  // A host's other ranks see no progress while its first one crosses the network with this much.
  size_t slice = 32 << 20;
};

// One collective over the whole job: merge inside each host, cross the network once, and share.
class Hierarchy {
 public:
  // `host_of` numbers each rank's host from 0. All ranks must call this together.
  Hierarchy(const std::shared_ptr<Channel>& channel, const std::vector<int>& host_of,
            const TransportFactory& connect, ChunkSizes sizes);

  bool spans_hosts() const { return hosts_.size() > 1; }
  // Blocks. A wait on the network ends only through abort(), so another thread must keep watch.
  void run(const Call& call, const Buffer& buffer);
  void abort();

 private:
  void run_slice(const Call& call, const Buffer& buffer);

  const std::vector<int> host_of_;
  const int host_;
  const size_t slice_bytes_;
  std::vector<std::vector<int>> hosts_;
  size_t largest_host_ = 0;
  std::optional<ShmGroup> shm_;  // if this host has several ranks
  std::optional<NetGroup> net_;  // on the first rank of each host, if there are several
};

}  // namespace pdc
