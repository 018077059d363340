// What checkpoints ask of a sharded optimizer.
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "core/algorithms/sharded_optimizer/sharded_optimizer.h"
#include "core/replica/plans.h"
#include "python/module.h"

namespace pdc::python {
namespace {

std::shared_ptr<Shard> shard_of(int64_t handle) {
  const auto replica = find_replica(handle);
  return {replica, &dynamic_cast<ShardedOptimizer&>(replica->algorithm()).shard()};
}

// For each variable of the shard, the first of this rank's values and their count.
std::vector<std::pair<size_t, size_t>> shard_ranges(int64_t handle) {
  std::vector<std::pair<size_t, size_t>> ranges;
  const auto shard = shard_of(handle);
  for (const Shard::Parameter& each : shard->parameters()) {
    ranges.insert(ranges.end(), each.variables.size(), {each.first, each.count});
  }
  return ranges;
}

// A variable's number, a first value, and an array of the state's dtype.
using ShardPiece = std::tuple<size_t, size_t, nanobind::ndarray<nanobind::c_contig>>;

void copy_shard(int64_t handle, const std::vector<ShardPiece>& arrays, bool into_shard) {
  const auto shard = shard_of(handle);
  std::vector<Shard::Piece> pieces;
  for (const auto& [variable, first, array] : arrays) {
    const DType dtype = shard->parameter_of(variable).dtype;
    pieces.push_back(
        {variable, first, {static_cast<char*>(array.data()), array.nbytes(), dtype, {}}});
  }
  nanobind::gil_scoped_release released;
  into_shard ? shard->write(pieces) : shard->read(pieces);
}

}  // namespace

void define_shards(nanobind::module_& module) {
  module.def("shard_ranges", &shard_ranges);
  module.def("shard_history", [](int64_t handle) { return shard_of(handle)->history(); });
  module.def("copy_shard", &copy_shard);
}

}  // namespace pdc::python
