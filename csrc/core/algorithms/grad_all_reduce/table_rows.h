#pragma once

#include "core/algorithms/grad_all_reduce/row_exchange.h"

namespace pdc {

// Remembers which rows of the embedding tables have been looked up since the last update.
class TableRows {
 public:
  explicit TableRows(const Spec& tables);

  // The op: the ids of one lookup.
  void note(Operands& ids, int table);
  // The op for a caller that does not know the ids: those of the gradient's rows that are not zero.
  void find(Operands& gradient, int table);
  // For sums that come from a checkpoint.
  void note_all();
  // Those of one bucket, which start anew.
  std::vector<RowExchange::Table> take(int bucket);

 private:
  struct Table {
    int bucket;
    size_t position, rows;
    std::vector<uint64_t> used;  // a bit for each row
  };

  std::vector<Table> tables_;
};

}  // namespace pdc
