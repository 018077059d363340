#include "core/algorithms/grad_all_reduce/table_rows.h"

#include <numeric>

namespace pdc {

TableRows::TableRows(const Spec& tables) {
  for (const Spec& each : tables.items()) {
    const size_t rows = each["rows"].whole();
    tables_.push_back({int(each["bucket"].whole()), size_t(each["position"].whole()), rows,
                       std::vector<uint64_t>(divide_up(rows, 64))});
  }
}

void TableRows::note(Operands& ids, int number) {
  Table& table = tables_.at(number);
  const Tensor given = ids.all().at(0);
  const std::vector<int64_t> shape = ids.shape_of(0);
  const size_t count = std::accumulate(shape.begin(), shape.end(), size_t{1}, std::multiplies());
  for (size_t i = 0; i < count; ++i) {
    const size_t id = given.bytes == count * sizeof(int64_t) ? given.values<int64_t>()[i]
                                                             : given.values<int32_t>()[i];
    if (id < table.rows) table.used[id / 64] |= uint64_t{1} << id % 64;
  }
}

void TableRows::find(Operands& gradient, int number) {
  Table& table = tables_.at(number);
  const Tensor values = gradient.all().at(0);
  const size_t row_bytes = values.bytes / table.rows;
  // As a rule few rows are used, so pass over long runs of zeros at the speed of memory.
  static const char kZeros[1024] = {};
  for (size_t at = 0; at < values.bytes;) {
    const char *const begin = values.data + at, *const end = begin + std::min(sizeof kZeros,
                                                                              values.bytes - at);
    at += end - begin;
    if (std::memcmp(begin, kZeros, end - begin) == 0) continue;
    const char* const found = std::find_if(begin, end, [](char byte) { return byte != 0; });
    const size_t id = (found - values.data) / row_bytes;
    table.used[id / 64] |= uint64_t{1} << id % 64;
    at = (id + 1) * row_bytes;
  }
}

void TableRows::note_all() {
  for (Table& table : tables_) std::fill(table.used.begin(), table.used.end(), ~uint64_t{0});
}

std::vector<RowExchange::Table> TableRows::take(int bucket) {
  std::vector<RowExchange::Table> taken;
  for (Table& table : tables_) {
    if (table.bucket != bucket) continue;
    taken.push_back({table.position, table.rows, {}});
    for (size_t word = 0; word < table.used.size(); ++word) {
      for (uint64_t& bits = table.used[word]; bits != 0; bits &= bits - 1) {
        const size_t id = word * 64 + __builtin_ctzll(bits);
        if (id < table.rows) taken.back().ids.push_back(id);
      }
    }
  }
  return taken;
}

}  // namespace pdc
