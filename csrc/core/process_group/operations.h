// The collectives that users call, each as the call that ranks compare and the work that it does.
#pragma once

#include "core/collectives/hierarchy.h"

namespace pdc {

struct Operation {
  Call call;  // its count is that of one rank's part
  Span in = {}, out = {};
  // For an all_to_all that is split unevenly: the elements for each rank, and from each.
  std::vector<size_t> send_counts = {}, receive_counts = {};
  // For a compressed_all_reduce, whose `in` is the worker error.
  Span server_error = {};

  // Those that work in place use only `out`.
  void operator()(Hierarchy& ranks) const;
};

}  // namespace pdc
