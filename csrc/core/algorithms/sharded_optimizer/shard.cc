#include "core/algorithms/sharded_optimizer/shard.h"

#include "core/base/hash.h"

namespace pdc {
namespace {

// NaN in either dtype. transpiler/rewriters/sharded_optimizer/access.py knows it too.
constexpr uint64_t kStampMark = 0x7fff'6463'7fff'6864;
// In a chunk, each variable's stretch takes a multiple of this: whole cache lines in either dtype.
constexpr size_t kStretchValues = 16;

size_t in_whole_lines(size_t count) {
  return (count + kStretchValues - 1) / kStretchValues * kStretchValues;
}

// Some values of a tensor, as `dtype`.
Tensor values_of(const Tensor& tensor, size_t first, size_t count, DType dtype) {
  const size_t width = size_of(dtype);
  if (tensor.dtype == dtype)
    return {tensor.data + first * width, count * width, dtype, tensor.owner};
  const Tensor converted = new_tensor(count * width, dtype);
  with_float_type(tensor.dtype, [&](auto from) {
    with_float_type(dtype, [&](auto to) {
      using From = decltype(from);
      using To = Wide<decltype(to)>;
      std::transform(tensor.values<From>() + first, tensor.values<From>() + first + count,
                     converted.values<To>(),
                     [](From value) { return static_cast<To>(static_cast<Wide<From>>(value)); });
    });
  });
  return converted;
}

}  // namespace

// paddle.static.save writes these, so a change of this layout needs another mark.
struct Shard::Stamp {
  uint64_t mark, history, first;
  uint16_t rank, ranks;
  uint32_t is_swapped;
};

Shard::Shard(std::vector<Parameter> parameters, int rank, int ranks,
             std::shared_ptr<ChunkStore> swap)
    : parameters_(std::move(parameters)), rank_(rank), ranks_(ranks), swap_(std::move(swap)) {
  std::vector<Run> in_memory;
  for (size_t number = 0; number < parameters_.size(); ++number) {
    const Parameter& parameter = parameters_[number];
    const size_t bytes = swap_ ? 0 : parameter.count * size_of(parameter.dtype);
    Stretch all{number, parameter.first, parameter.count};
    for (size_t position = 0; position < parameter.variables.size(); ++position) {
      places_.push_back({number, position});
      variables_.push_back(new_tensor(bytes + sizeof(Stamp), parameter.dtype));
      all.values.at(position) = variables_.back().data;
    }
    if (parameter.count > 0) in_memory.push_back({all, 0});
  }
  if (swap_) {
    fill_chunks();
  } else {
    runs_.push_back(std::move(in_memory));
  }
}

void Shard::fill_chunks() {
  size_t used = 0;
  runs_.emplace_back();
  for (size_t number = 0; number < parameters_.size(); ++number) {
    const Parameter& parameter = parameters_[number];
    const size_t width = parameter.variables.size() * size_of(parameter.dtype);
    for (size_t done = 0; done < parameter.count;) {
      if (used + kStretchValues * width > ChunkStore::kChunkBytes) {
        chunks_.push_back(swap_->add(std::exchange(used, 0)));
        runs_.emplace_back();
      }
      size_t count = parameter.count - done;
      if (const size_t room = ChunkStore::kChunkBytes - used;
          in_whole_lines(count) * width > room) {
        count = room / width / kStretchValues * kStretchValues;
      }
      runs_.back().push_back({{number, parameter.first + done, count}, used});
      used += in_whole_lines(count) * width;
      done += count;
    }
  }
  chunks_.push_back(swap_->add(used));
}

void Shard::visit_memory(const Visit& visit) const {
  for (const Run& run : runs_[0]) visit(run.stretch);
}

ChunkStore::Visit Shard::visiting(const std::vector<size_t>& chunks, const Visit& visit) const {
  return [&](size_t at, char* data) {
    for (auto [stretch, offset] : runs_[chunks[at] - chunks_[0]]) {
      const Parameter& parameter = parameters_[stretch.parameter];
      for (size_t position = 0; position < parameter.variables.size(); ++position) {
        stretch.values[position] =
            data + offset + position * in_whole_lines(stretch.count) * size_of(parameter.dtype);
      }
      visit(stretch);
    }
  };
}

void Shard::update(uint64_t event, const std::function<void(const Stretch&)>& visit) {
  swap_ ? swap_->update(chunks_, visiting(chunks_, visit)) : visit_memory(visit);
  stamp(mix(history_, event));
}

void Shard::set_to_zeros() {
  if (swap_) swap_->set_to_zeros(chunks_);
  for (const Tensor& variable : variables_) std::memset(variable.data, 0, variable.bytes);
  stamp(mix(history_, 1));
}

void Shard::copy(const std::vector<Piece>& pieces, ChunkStore::Access access) {
  std::multimap<size_t, const Piece*> by_parameter;
  for (const Piece& piece : pieces)
    by_parameter.emplace(places_.at(piece.variable).parameter, &piece);
  // Calls overlap(piece, first, count) for what a stretch has in common with each.
  const auto match = [&](const Stretch& stretch, auto overlap) {
    for (auto [at, end] = by_parameter.equal_range(stretch.parameter); at != end; ++at) {
      const Piece& piece = *at->second;
      const size_t first = std::max(stretch.first, piece.first);
      const size_t last =
          std::min(stretch.first + stretch.count, piece.first + piece.values.count());
      if (first < last) overlap(piece, first, last - first);
    }
  };
  std::vector<size_t> touched;
  for (size_t at = 0; at < chunks_.size(); ++at) {
    bool is_touched = false;
    for (const Run& run : runs_[at]) match(run.stretch, [&](auto&&...) { is_touched = true; });
    if (is_touched) touched.push_back(chunks_[at]);
  }
  const Visit move = [&](const Stretch& stretch) {
    match(stretch, [&](const Piece& piece, size_t first, size_t count) {
      const size_t width = size_of(piece.values.dtype);
      char* from =
          stretch.values[places_[piece.variable].position] + (first - stretch.first) * width;
      char* to = piece.values.data + (first - piece.first) * width;
      if (access == ChunkStore::Access::kUpdate) std::swap(from, to);
      std::memmove(to, from, count * width);  // Paddle loads into a tensor's memory if it fits
    });
  };
  swap_ ? swap_->pass(touched, access, visiting(touched, move)) : visit_memory(move);
}

void Shard::stamp(uint64_t history) {
  history_ = history;
  for (size_t variable = 0; variable < variables_.size(); ++variable) {
    const Stamp stamp{kStampMark,
                      history_,
                      parameter_of(variable).first,
                      static_cast<uint16_t>(rank_),
                      static_cast<uint16_t>(ranks_),
                      swap_ != nullptr};
    const Tensor& tensor = variables_[variable];
    std::memcpy(tensor.data + tensor.bytes - sizeof stamp, &stamp, sizeof stamp);
  }
}

std::optional<Shard::Stamp> Shard::stamp_on(const Tensor& tensor) {
  Stamp stamp{};
  if (tensor.bytes < sizeof stamp) return {};
  std::memcpy(&stamp, tensor.data + tensor.bytes - sizeof stamp, sizeof stamp);
  return stamp.mark == kStampMark ? std::optional(stamp) : std::nullopt;
}

bool Shard::is_whole(size_t variable, const Tensor& tensor) const {
  return is_float(tensor.dtype) && tensor.count() == parameter_of(variable).whole &&
         !stamp_on(tensor);
}

std::string Shard::fault_of(size_t variable, const Tensor& tensor) const {
  const Parameter& parameter = parameter_of(variable);
  const std::optional<Stamp> stamp = stamp_on(tensor);
  if (!stamp)
    return is_whole(variable, tensor) ? "" : "is neither a shard nor of its parameter's size";
  if (stamp->is_swapped && (!swap_ || stamp->history != history_)) {
    return "was saved while its values were in offload_dir or on a GPU, and has none of them";
  }
  if (stamp->rank != rank_ || stamp->ranks != ranks_) {
    return text("has been loaded with the shard of rank ", stamp->rank, " of ", stamp->ranks);
  }
  const size_t bytes = stamp->is_swapped ? 0 : parameter.count * size_of(parameter.dtype);
  const bool fits = stamp->first == parameter.first && tensor.bytes == bytes + sizeof(Stamp);
  return fits ? "" : "has been loaded with a shard that was cut for other buckets";
}

Shard::Finding Shard::examine(const std::vector<Tensor>& tensors) const {
  Finding finding;
  bool is_as_left = true;
  for (size_t variable = 0; variable < variables_.size(); ++variable) {
    if (const std::string fault = fault_of(variable, tensors.at(variable)); !fault.empty()) {
      const std::string& name = parameter_of(variable).variables[places_[variable].position];
      return {0, text("on rank ", rank_, " of ", ranks_, ", `", name, "` ", fault)};
    }
    const std::optional<Stamp> stamp = stamp_on(tensors[variable]);
    finding.history = mix(finding.history, stamp ? stamp->history : kStampMark);
    is_as_left &= stamp && stamp->history == history_;
  }
  if (is_as_left) finding.history = history_;
  return finding;
}

void Shard::adopt(const std::vector<Tensor>& tensors, uint64_t history) {
  std::vector<Piece> pieces;
  for (size_t variable = 0; variable < variables_.size(); ++variable) {
    const Parameter& parameter = parameter_of(variable);
    const Tensor& tensor = tensors[variable];
    const std::optional<Stamp> stamp = stamp_on(tensor);
    if (stamp && (stamp->is_swapped || tensor.data == variables_[variable].data)) continue;
    const Tensor own = stamp
                           ? Tensor{tensor.data, tensor.bytes - sizeof(Stamp), parameter.dtype, {}}
                           : values_of(tensor, parameter.first, parameter.count, parameter.dtype);
    pieces.push_back({variable, parameter.first, own});
  }
  if (!pieces.empty()) write(pieces);
  stamp(history);
}

}  // namespace pdc
