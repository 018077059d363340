#include "core/swap/swap_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <filesystem>
#include <numeric>

#include "core/base/error.h"
#include "core/base/hash.h"
#include "core/kernels/avx2.h"
#include "core/swap/relay.h"

namespace pdc {
namespace {

// Direct I/O takes only whole sectors, and no disk has larger ones.
constexpr size_t kSectorBytes = 4096;

int open_without_name(const std::string& folder) {
  const int file = ::open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
  if (file >= 0 || errno != EOPNOTSUPP) return file;
  std::string path = folder + "/paddle-collective-swap-XXXXXX";
  const int named = mkostemp(path.data(), O_CLOEXEC);
  if (named >= 0) unlink(path.c_str());
  return named;
}

std::shared_ptr<char> map_buffers(size_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  // The kernel pins a transfer's pages one by one, and a fork meanwhile must not move them.
  madvise(start, bytes, MADV_HUGEPAGE);
  madvise(start, bytes, MADV_DONTFORK);
  return {static_cast<char*>(start), [bytes](char* mapped) { munmap(mapped, bytes); }};
}

// Of whole sectors. Each step of mix() is one to one, so a change within one word always shows.
// In lanes, because one chain of products, as in std::hash, is slower than a fast disk.
uint64_t checksum_of(const char* data, size_t bytes) {
  std::array<uint64_t, 8> lanes{1, 2, 3, 4, 5, 6, 7, 8};
  const auto* word = reinterpret_cast<const uint64_t*>(data);
  for (const auto* const end = word + bytes / sizeof *word; word < end;) {
    prefetch_ahead(word);
    for (uint64_t& lane : lanes) lane = mix(lane, *word++);
  }
  return std::accumulate(lanes.begin(), lanes.end(), uint64_t{0}, mix);
}

}  // namespace

size_t SwapFile::add(size_t bytes) {
  chunks_.push_back({bytes_, (bytes + kSectorBytes - 1) / kSectorBytes * kSectorBytes, {}});
  bytes_ += chunks_.back().bytes;
  return chunks_.size() - 1;
}

void SwapFile::open() {
  std::error_code not_made;
  std::filesystem::create_directories(folder_, not_made);
  file_ = Fd([&] { return open_without_name(folder_); });
  if (!file_) {
    throw CommunicationError(text("cannot make a swap file in ", folder_, ": ",
                                  not_made ? not_made.message() : errno_text(),
                                  ". Give offload_dir a folder that every rank can write to."));
  }
  reserve();
  buffers_ = map_buffers(kBuffers * kChunkBytes);
  // Some file systems take the flag, and refuse the first transfer.
  if (fcntl(file_.get(), F_SETFL, O_DIRECT) < 0 ||
      pwrite(file_.get(), buffers_.get(), kSectorBytes, 0) < 0) {
    log(text(folder_, " refuses direct I/O (", errno_text(),
             "), so swapping goes through the page ",
             "cache. That is slower, and the cache counts towards a container's memory."));
    checked(fcntl(file_.get(), F_SETFL, 0), "turn off direct I/O");
  }
}

void SwapFile::reserve() {
  struct statfs disk;
  checked(fstatfs(file_.get(), &disk), "ask for the free space in offload_dir");
  const size_t free = disk.f_bavail * disk.f_bsize;
  // One that does not know its size has no blocks. Not all can set space aside, either.
  const bool is_too_small = disk.f_blocks > 0 && free < bytes_;
  if (is_too_small || (fallocate(file_.get(), 0, 0, bytes_) < 0 && errno != EOPNOTSUPP)) {
    throw CommunicationError(
        text("no room for a swap file of ", (bytes_ + (1 << 20) - 1) >> 20, " MiB in ", folder_,
             ": ", is_too_small ? text("only ", free >> 20, " MiB are free") : errno_text(),
             ". Each rank has such a file. Make room, or give offload_dir a larger disk."));
  }
  if (disk.f_type == TMPFS_MAGIC || disk.f_type == RAMFS_MAGIC) {
    log(text(folder_, " is itself in memory, so swapping to it saves none."));
  }
}

void SwapFile::pass(const std::vector<size_t>& chunks, Access access, const Visit& visit) {
  const auto buffer = [&](size_t at) { return buffers_.get() + at % kBuffers * kChunkBytes; };
  relay(
      chunks.size(), kBuffers, [&](size_t at) { read(chunks_.at(chunks[at]), buffer(at)); },
      [&](size_t at) { visit(at, buffer(at)); },
      [&](size_t at) {
        if (access == Access::kUpdate) write(chunks_[chunks[at]], buffer(at));
      });
}

void SwapFile::set_to_zeros(const std::vector<size_t>& chunks) {
  for (const size_t chunk : chunks) chunks_.at(chunk).checksum.reset();
}

void SwapFile::read(const Chunk& chunk, char* data) const {
  if (!chunk.checksum) {
    std::memset(data, 0, chunk.bytes);
    return;
  }
  transfer_all(chunk, data, "read", pread);
  if (checksum_of(data, chunk.bytes) != chunk.checksum) {
    fail(text("is damaged: the checksum of the ", chunk.bytes, " bytes from byte ", chunk.offset,
              " is wrong"));
  }
}

void SwapFile::write(Chunk& chunk, char* data) const {
  chunk.checksum = checksum_of(data, chunk.bytes);
  transfer_all(chunk, data, "written", pwrite);
}

template <typename Transfer>
void SwapFile::transfer_all(const Chunk& chunk, char* data, const char* action,
                            Transfer transfer) const {
  for (size_t done = 0; done < chunk.bytes;) {
    const ssize_t bytes =
        transfer(file_.get(), data + done, chunk.bytes - done, chunk.offset + done);
    if (bytes == 0) fail(text("is truncated: it has no byte ", chunk.offset + done));
    if (bytes < 0 && errno != EINTR) fail(text("cannot be ", action, ": ", errno_text()));
    done += std::max<ssize_t>(bytes, 0);
  }
}

void SwapFile::fail(const std::string& fault) const {
  throw CommunicationError(text("the swap file in ", folder_, " (/proc/", getpid(), "/fd/",
                                file_.get(), ") ", fault,
                                ". Check the disk, and restart the job from a checkpoint."));
}

}  // namespace pdc
