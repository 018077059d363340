#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <optional>
#include <vector>

namespace pdc {

struct Range {
  size_t offset;
  size_t bytes;
};

// Several stretches of the caller's memory, addressed as if they lay end to end. This is what lets
// a bucket travel without being flattened.
class Buffer {
 public:
  Buffer() = default;
  Buffer(void* data, size_t bytes) { append(data, bytes); }

  void append(void* data, size_t bytes) {
    if (bytes == 0) return;
    starts_.push_back(static_cast<char*>(data));
    offsets_.push_back(offsets_.back() + bytes);
  }

  // What the data counts for in a mean. Either all who take part have one, or none has.
  std::optional<double> weight;

  size_t bytes() const { return offsets_.back(); }

  bool is_cut_like(const Buffer& other) const { return offsets_ == other.offsets_; }

  // Calls visit(data, position within the range, bytes) for each stretch that the range touches.
  template <typename Visit>
  void for_each(Range range, Visit visit) const {
    size_t index = index_at(range.offset);
    for (size_t done = 0; done < range.bytes; ++index) {
      const size_t offset = range.offset + done;
      const size_t bytes = std::min(range.bytes - done, offsets_[index + 1] - offset);
      visit(starts_[index] + (offset - offsets_[index]), done, bytes);
      done += bytes;
    }
  }

  // The address of a range that lies within one stretch, or null. The range must not be empty.
  char* contiguous(Range range) const {
    const size_t index = index_at(range.offset);
    if (range.offset + range.bytes > offsets_[index + 1]) return nullptr;
    return starts_[index] + (range.offset - offsets_[index]);
  }

  void read(Range range, char* to) const {
    for_each(range,
             [&](char* data, size_t at, size_t bytes) { std::memcpy(to + at, data, bytes); });
  }

  void write(Range range, const char* from) const {
    for_each(range,
             [&](char* data, size_t at, size_t bytes) { std::memcpy(data, from + at, bytes); });
  }

  Buffer slice(Range range) const {
    Buffer part;
    part.weight = weight;
    for_each(range, [&](char* data, size_t, size_t bytes) { part.append(data, bytes); });
    return part;
  }

 private:
  size_t index_at(size_t offset) const {
    return std::upper_bound(offsets_.begin(), offsets_.end(), offset) - offsets_.begin() - 1;
  }

  std::vector<char*> starts_;
  std::vector<size_t> offsets_{0};
};

}  // namespace pdc
