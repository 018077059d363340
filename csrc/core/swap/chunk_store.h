#pragma once

#include <cstddef>
#include <functional>
#include <vector>

namespace pdc {

// Chunks of data that live outside the host's memory: on a disk or a device. All start as zeros.
class ChunkStore {
 public:
  static constexpr size_t kChunkBytes = 4 << 20;  // the largest
  enum class Access { kRead, kUpdate };
  // Gets a position in the list of chunks, and that chunk's data.
  using Visit = std::function<void(size_t, char*)>;

  virtual ~ChunkStore() = default;

  // Returns the new chunk's number. All are added before any is used.
  virtual size_t add(size_t bytes) = 0;
  // Takes the space for all chunks.
  virtual void open() = 0;
  // Brings the chunks to the host's memory, and visits them in order on this thread.
  virtual void pass(const std::vector<size_t>& chunks, Access access, const Visit& visit) = 0;
  // The same for the optimizer's update, which on a device gets the addresses there.
  virtual void update(const std::vector<size_t>& chunks, const Visit& visit) {
    pass(chunks, Access::kUpdate, visit);
  }
  virtual void set_to_zeros(const std::vector<size_t>& chunks) = 0;
};

}  // namespace pdc
