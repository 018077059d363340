#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/base/fd.h"
#include "core/swap/chunk_store.h"

namespace pdc {

// Chunks of data that live on disk, and come to memory a few at a time. The file has no name, so
// it goes when its process does, and jobs can share a folder.
class SwapFile : public ChunkStore {
 public:
  static constexpr size_t kBuffers = 24;

  explicit SwapFile(std::string folder) : folder_(std::move(folder)) {}

  size_t add(size_t bytes) override;
  // Makes the folder if need be.
  void open() override;

  // Other threads meanwhile read the chunks to come, and write those that are done.
  void pass(const std::vector<size_t>& chunks, Access access, const Visit& visit) override;
  void set_to_zeros(const std::vector<size_t>& chunks) override;

 private:
  struct Chunk {
    size_t offset, bytes;
    std::optional<uint64_t> checksum;  // none while it is all zeros
  };

  void reserve();
  void read(const Chunk& chunk, char* data) const;
  void write(Chunk& chunk, char* data) const;
  template <typename Transfer>
  void transfer_all(const Chunk& chunk, char* data, const char* action, Transfer transfer) const;
  [[noreturn]] void fail(const std::string& fault) const;

  std::vector<Chunk> chunks_;
  size_t bytes_ = 0;
  const std::string folder_;
  Fd file_;
  std::shared_ptr<char> buffers_;
};

}  // namespace pdc
