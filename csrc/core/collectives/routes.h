#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "core/base/buffer.h"

namespace pdc {

// One stretch of the caller's memory.
struct Span {
  char* data = nullptr;
  size_t bytes = 0;

  // What it has of a range, which may be nothing.
  Span within(Range range) const {
    const size_t offset = std::min(range.offset, bytes);
    return {data + offset, std::min(range.bytes, bytes - offset)};
  }
  // One of `parts` equal parts.
  Span part(size_t index, size_t parts) const {
    return {data + index * (bytes / parts), bytes / parts};
  }
  void copy_from(const char* source) const {
    if (source != data) std::copy_n(source, bytes, data);
  }
};

// What one member sends to each member and gets from each, itself included.
struct Routes {
  // `longest` is the longest span of any member. Like `same_to_all`, it is equal on all of them.
  Routes(size_t members, size_t longest) : to(members), from(members), longest(longest) {}

  std::vector<Span> to, from;
  size_t longest;
  bool same_to_all = false;
};

}  // namespace pdc
