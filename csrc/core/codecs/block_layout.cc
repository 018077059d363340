#include "core/codecs/block_layout.h"

namespace pdc {
namespace {

// A chunk is large enough to be worth a message, and small enough that the link soon has one.
constexpr size_t kChunkBytes = 128 << 10;
constexpr size_t kChunkBlocks = 2048;

}  // namespace

BlockLayout::BlockLayout(const CodecSetup& setup, BlockFormat format) : members_(setup.members) {
  cut_into_chunks(setup.shapes, block_kernels(format).bytes);
  if (format == BlockFormat::kFp16 || format == BlockFormat::kBf16) return;
  for (const Shape& shape : setup.shapes) {
    const size_t place = state_.take(shape.count());
    residuals_.push_back({"residual", residuals_.size(), 0, shape.count(), place});
  }
  server_residual_ = state_.take(slices() * chunk_values_);
}

std::vector<StatePiece> BlockLayout::pieces(size_t member) const {
  std::vector<StatePiece> pieces = residuals_;
  for (size_t slice = 0; !residuals_.empty() && slice < slices(); ++slice) {
    for (const Run& run : chunk_of(slice, member).runs) {
      pieces.push_back(
          {"server_residual", run.tensor, run.first, run.count, server_place(slice, run)});
    }
  }
  return pieces;
}

void BlockLayout::cut_into_chunks(const std::vector<Shape>& shapes, size_t (*bytes)(size_t)) {
  for (const Shape& shape : shapes) blocks_ += divide_up(shape.count(), kBlockValues);
  const size_t most = std::min(kChunkBlocks, kChunkBytes / bytes(kBlockValues));
  chunks_.resize(members_ * std::max<size_t>(1, divide_up(blocks_, members_ * most)));
  chunk_values_ = divide_up(blocks_, chunks_.size()) * kBlockValues;

  size_t position = 0;  // as if every block were full
  for (size_t tensor = 0; tensor < shapes.size(); ++tensor) {
    for (size_t first = 0, left = shapes[tensor].count(); left > 0;) {
      Chunk& chunk = chunks_[position / chunk_values_];
      const size_t count = std::min(left, chunk_values_ - position % chunk_values_);
      chunk.runs.push_back(
          {tensor, first, count, chunk.bytes, position % chunk_values_, shapes[tensor].kept});
      chunk.bytes += bytes(count);
      position += divide_up(count, kBlockValues) * kBlockValues;
      first += count;
      left -= count;
    }
  }
  size_t offset = 0;
  for (Chunk& chunk : chunks_) {
    chunk.offset = std::exchange(offset, offset + chunk.bytes);
    longest_ = std::max(longest_, chunk.bytes);
  }
}

}  // namespace pdc
