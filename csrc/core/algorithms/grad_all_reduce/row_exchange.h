#pragma once

#include "core/replica/replica.h"

namespace pdc {

// One mean of a bucket that has embedding tables, whose dense gradients are zero but for a few
// rows. Ranks gather those rows, and each adds them up in rank order. A table whose rows would be
// more bytes travels whole, with the rest of the bucket.
//
// The rows go in parts, so that the update of a large table can begin while most are on their way.
class RowExchange {
 public:
  using RowId = uint32_t;
  struct Table {
    size_t position, rows;   // the first is in the bucket
    std::vector<RowId> ids;  // ascending: all that may not be zero
  };

  RowExchange(Tensors gradients, std::vector<Table> tables, Group::Weight weight);

  // For ranks of one thread. Returns the ticket of its last collective. With a `stride`, each rank
  // needs only its part_of() the bucket.
  static Group::Ticket start(const std::shared_ptr<RowExchange>& exchange, Team& team, Call call,
                             size_t stride, Group::Waiting waiting);
  // Of its first collective.
  Group::Ticket first() const { return first_; }
  // Waits for the part that has this address, and returns how many bytes it has from there on.
  // That is 0 if no part has it.
  size_t await(HostGroup& host, const char* address) const;

 private:
  // Rows of one table that lie together.
  struct Stretch {
    size_t position, row_bytes;
    char* table;
    RowId first, end;
    std::vector<RowId> ids;
    size_t part;
    std::vector<size_t> counts = {};  // of all ranks' ids
    bool goes_whole = false;

    char* row(size_t id) const { return table + id * row_bytes; }
    size_t message_bytes() const;
    void pack(char* message) const;
  };

  void share_counts(Hierarchy& ranks, const Call& call);
  void share_part(Hierarchy& ranks, const Call& call, size_t part) const;
  void add_up(const Stretch& stretch, Span messages, size_t offset, const Call& call) const;
  void share_rest(Hierarchy& ranks, const Call& call, size_t stride) const;

  const Tensors gradients_;
  const Group::Weight weight_;
  std::vector<Stretch> stretches_;
  Weighing weighing_{1};
  Group::Ticket first_ = 0;
  std::vector<Group::Ticket> parts_;
};

}  // namespace pdc
