#include "core/algorithms/grad_all_reduce/row_exchange.h"

namespace pdc {
namespace {

// Of the tables' memory. Each part is longer than the last, because rows travel faster than the
// update goes through all the others, and every message costs time.
constexpr size_t kFirstPartBytes = 8 << 20, kPartGrowth = 8;

Span span_over(std::vector<double>& numbers) {
  return {reinterpret_cast<char*>(numbers.data()), numbers.size() * sizeof(double)};
}

}  // namespace

RowExchange::RowExchange(Tensors gradients, std::vector<Table> tables, Group::Weight weight)
    : gradients_(std::move(gradients)), weight_(weight) {
  // In the order in which a fused update takes them.
  std::stable_sort(tables.begin(), tables.end(), [&](const Table& left, const Table& right) {
    return gradients_.at(left.position).bytes > gradients_.at(right.position).bytes;
  });
  size_t room = 0, next_room = kFirstPartBytes;
  for (const auto& [position, rows, ids] : tables) {
    const Tensor& all = gradients_.at(position);
    require_declared_size(all.bytes > 0 && all.count() % rows == 0);
    const auto from = [&ids = ids](size_t id) {
      return std::lower_bound(ids.begin(), ids.end(), id);
    };
    const size_t row_bytes = all.bytes / rows;
    for (RowId first = 0, end; first < rows; first = end) {
      if (room == 0) parts_.push_back(0), room = std::exchange(next_room, next_room * kPartGrowth);
      // So many rows are whole cache lines.
      end = std::min(rows, first + divide_up(room, row_bytes * kLineBytes) * kLineBytes);
      room -= std::min(room, (end - first) * row_bytes);
      stretches_.push_back(
          {position, row_bytes, all.data, first, end, {from(first), from(end)}, parts_.size() - 1});
    }
  }
}

Group::Ticket RowExchange::start(const std::shared_ptr<RowExchange>& exchange, Team& team,
                                 Call call, size_t stride, Group::Waiting waiting) {
  call.dtype = exchange->gradients_.front().dtype;
  call.count = 0;
  exchange->first_ =
      team.start(call, [=](Hierarchy& ranks) { exchange->share_counts(ranks, call); }, waiting);
  for (size_t part = 0; part < exchange->parts_.size(); ++part) {
    const auto share = [=](Hierarchy& ranks) { exchange->share_part(ranks, call, part); };
    exchange->parts_[part] = team.start(call, share, waiting);
  }
  call.count = buffer_over(exchange->gradients_).bytes() / size_of(call.dtype);
  return team.start(
      call, [=](Hierarchy& ranks) { exchange->share_rest(ranks, call, stride); }, waiting);
}

size_t RowExchange::await(HostGroup& host, const char* address) const {
  for (const Stretch& each : stretches_) {
    if (std::less()(address, each.row(each.first)) || !std::less()(address, each.row(each.end)))
      continue;
    host.wait(parts_[each.part]);
    return each.goes_whole ? 0 : each.row(each.end) - address;
  }
  return 0;
}

// The rows, and then their ids.
size_t RowExchange::Stretch::message_bytes() const {
  const size_t most = *std::max_element(counts.begin(), counts.end());
  return divide_up(most * (row_bytes + sizeof(RowId)), sizeof(double)) * sizeof(double);
}

void RowExchange::Stretch::pack(char* message) const {
  for (const RowId id : ids) message = std::copy_n(row(id), row_bytes, message);
  std::copy_n(reinterpret_cast<const char*>(ids.data()), ids.size() * sizeof(RowId), message);
}

void RowExchange::share_counts(Hierarchy& ranks, const Call& call) {
  std::vector<double> own{weight_.value_or(1)}, weights;
  for (Stretch& each : stretches_) {
    // So the choice depends on the values alone, and a resumed job makes the same.
    const auto is_zero = [&](RowId id) {
      return std::all_of(each.row(id), each.row(id + 1), [](char byte) { return byte == 0; });
    };
    each.ids.erase(std::remove_if(each.ids.begin(), each.ids.end(), is_zero), each.ids.end());
    own.push_back(each.ids.size());
  }
  std::vector<double> all(own.size() * ranks.size());
  ranks.all_gather(call, span_over(own), span_over(all));
  for (auto next = all.begin(); next != all.end();) {
    weights.push_back(*next++);
    for (Stretch& each : stretches_) each.counts.push_back(*next++);
  }
  weighing_.settle(std::move(weights));
  std::vector<size_t> gathered(gradients_.size());
  for (const Stretch& each : stretches_)
    gathered[each.position] += each.message_bytes() * ranks.size();
  for (Stretch& each : stretches_)
    each.goes_whole = gathered[each.position] > gradients_[each.position].bytes;
}

void RowExchange::share_part(Hierarchy& ranks, const Call& call, size_t part) const {
  std::vector<std::pair<const Stretch*, size_t>> placed;
  size_t bytes = 0;
  for (const Stretch& each : stretches_) {
    if (each.part != part || each.goes_whole) continue;
    placed.emplace_back(&each, std::exchange(bytes, bytes + each.message_bytes()));
  }
  if (bytes == 0) return;
  std::vector<char> memory(bytes * ranks.size());
  const Span messages{memory.data(), memory.size()},
      own = messages.part(ranks.rank(), ranks.size());
  for (const auto& [stretch, offset] : placed) stretch->pack(own.data + offset);
  ranks.all_gather(call, own, messages);
  for (const auto& [stretch, offset] : placed) add_up(*stretch, messages, offset, call);
}

void RowExchange::add_up(const Stretch& stretch, Span messages, size_t offset,
                         const Call& call) const {
  struct Arrived {
    RowId id;
    size_t rank;
    const char* values;
    bool operator<(const Arrived& other) const { return id < other.id; }
  };
  const size_t ranks = stretch.counts.size(), row_bytes = stretch.row_bytes;
  std::vector<Arrived> all;
  for (size_t rank = 0; rank < ranks; ++rank) {
    const char* const rows = messages.part(rank, ranks).data + offset;
    const size_t count = stretch.counts[rank];
    for (size_t i = 0; i < count; ++i) {
      Arrived& each = all.emplace_back(Arrived{0, rank, rows + i * row_bytes});
      std::memcpy(&each.id, rows + count * row_bytes + i * sizeof(RowId), sizeof(RowId));
      require_declared_size(each.id < stretch.end);
    }
    std::inplace_merge(all.begin(), all.end() - count, all.end());
  }
  Reduction sum{call.dtype, call.share_of(ranks), {}, {nullptr}};
  for (size_t i = 0; i < all.size();) {
    constexpr size_t kRowsAhead = 16;
    __builtin_prefetch(stretch.row(all[std::min(i + kRowsAhead, all.size() - 1)].id), 1);
    const RowId id = all[i].id;
    sum.inputs.clear(), sum.factors.clear(), sum.outputs[0] = stretch.row(id);
    for (; i < all.size() && all[i].id == id; ++i) {
      sum.inputs.push_back(all[i].values);
      if (!weighing_.factors.empty()) sum.factors.push_back(weighing_.factors[all[i].rank]);
    }
    reduce(sum, row_bytes / size_of(call.dtype));
  }
}

void RowExchange::share_rest(Hierarchy& ranks, const Call& call, size_t stride) const {
  Tensors rest = gradients_;
  for (const Stretch& each : stretches_) {
    if (each.goes_whole) continue;
    rest[each.position].bytes = stride = 0;
  }
  Buffer whole = buffer_over(rest);
  whole.weight = weight_;
  if (stride == 0) return ranks.run(call, whole);
  ranks.reduce_shards(call, parts_of(whole, call, stride, ranks.size()));
}

}  // namespace pdc
