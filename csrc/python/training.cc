#include "python/training.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "core/training/handles.h"

namespace pdc::python {
namespace {

// For each bucket and tensor: rows, columns and momentum.
using Buckets = std::vector<std::vector<std::tuple<size_t, size_t, float>>>;

std::vector<CodecSetup> setups_of(const std::string& name, double setting, size_t members,
                                  const Buckets& buckets) {
  std::vector<CodecSetup> setups(buckets.size(), {name, setting, members, {}});
  for (size_t i = 0; i < buckets.size(); ++i) {
    for (const auto& [rows, columns, momentum] : buckets[i]) {
      setups[i].shapes.push_back({rows, columns, momentum});
    }
  }
  return setups;
}

auto codec_sizes(const std::string& name, double setting, size_t members, const Buckets& buckets) {
  return Compressor::sizes(setups_of(name, setting, members, buckets));
}

auto codec_pieces(const std::string& name, double setting, size_t members, const Buckets& buckets,
                  size_t member) {
  std::vector<std::tuple<std::string, size_t, size_t, size_t, size_t>> pieces;
  for (const auto& each : Compressor::pieces(setups_of(name, setting, members, buckets), member)) {
    pieces.emplace_back(each.kind, each.tensor, each.first, each.count, each.place);
  }
  return pieces;
}

nanobind::bytes gather_between_steps(int64_t handle, Call::Kind kind, const nanobind::bytes& own) {
  std::string data(own.c_str(), own.size());
  {
    nanobind::gil_scoped_release released;
    data = find_replica(handle)->gather_from_ranks(kind, std::move(data));
  }
  return nanobind::bytes(data.data(), data.size());
}

nanobind::bytes accumulated(int64_t handle, int bucket) {
  const std::string sums = find_replica(handle)->accumulated(bucket);
  return nanobind::bytes(sums.data(), sums.size());
}

// For each variable of the shard, the first of this rank's values and their count.
std::vector<std::pair<size_t, size_t>> shard_ranges(int64_t handle) {
  std::vector<std::pair<size_t, size_t>> ranges;
  for (const Shard::Parameter& each : find_replica(handle)->sharded().shard().parameters()) {
    ranges.insert(ranges.end(), each.variables.size(), {each.first, each.count});
  }
  return ranges;
}

// A variable's number, a first value, and an array of the state's dtype.
using ShardPiece = std::tuple<size_t, size_t, nanobind::ndarray<nanobind::c_contig>>;

void copy_shard(int64_t handle, const std::vector<ShardPiece>& arrays, bool into_shard) {
  const auto replica = find_replica(handle);
  Shard& shard = replica->sharded().shard();
  std::vector<Shard::Piece> pieces;
  for (const auto& [variable, first, array] : arrays) {
    const DType dtype = shard.parameter_of(variable).dtype;
    pieces.push_back(
        {variable, first, {static_cast<char*>(array.data()), array.nbytes(), dtype, {}}});
  }
  nanobind::gil_scoped_release released;
  into_shard ? shard.write(pieces) : shard.read(pieces);
}

void resume(int64_t handle, uint64_t steps, const std::vector<nanobind::bytes>& sums) {
  std::vector<std::string_view> views;
  for (const nanobind::bytes& each : sums) views.emplace_back(each.c_str(), each.size());
  find_replica(handle)->resume(steps, views);
}

}  // namespace

void define_training(nanobind::module_& module) {
  nanobind::enum_<Stage>(module, "Stage")
      .value("NOT_STARTED", Stage::kNotStarted)
      .value("STARTED", Stage::kStarted)
      .value("TRAINING", Stage::kTraining);
  nanobind::enum_<Call::Kind>(module, "Occasion")
      .value("SAVE", Call::Kind::kSaveCheckpoint)
      .value("LOAD", Call::Kind::kLoadCheckpoint)
      .value("SYNCHRONIZE", Call::Kind::kSynchronize)
      .value("STARTUP", Call::Kind::kInit)
      .value("JOIN", Call::Kind::kJoin);
  module.def("begin_join", [](int64_t handle) { find_replica(handle)->begin_join(); });
  module.def("abandon_join", [](int64_t handle, const std::string& cause) {
    find_replica(handle)->abandon_join(cause);
  });
  module.def("stage_of", &stage_of);
  module.def("expect_threads", &expect_threads);
  module.def("set_threads_run", &set_threads_run);
  module.def("ops_begun", &ops_begun);
  module.def("fail_team", &fail_team);
  module.def("codec_sizes", &codec_sizes);
  module.def("codec_pieces", &codec_pieces);
  module.def("gather_between_steps", &gather_between_steps);
  module.def("steps_begun", [](int64_t handle) { return find_replica(handle)->steps(); });
  module.def("note_feed", &note_feed);
  module.def("close_plan", &close_plan);
  module.def("accumulated", &accumulated);
  module.def("shard_ranges", &shard_ranges);
  module.def("shard_history",
             [](int64_t handle) { return find_replica(handle)->sharded().shard().history(); });
  module.def("copy_shard", &copy_shard);
  module.def("resume", &resume);
}

}  // namespace pdc::python
