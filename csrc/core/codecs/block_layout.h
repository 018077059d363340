// How fp16, bf16, int8 and onebit cut a bucket. A slice has a chunk of blocks for each member.
#pragma once

#include "core/codecs/codec.h"

namespace pdc {

inline constexpr std::pair<const char*, BlockFormat> kBlockCodecs[] = {
    {"fp16", BlockFormat::kFp16},
    {"bf16", BlockFormat::kBf16},
    {"int8", BlockFormat::kInt8},
    {"onebit", BlockFormat::kOneBit}};

class BlockLayout {
 public:
  // Whole blocks of one tensor, of which only the tensor's last may be short.
  struct Run {
    size_t tensor, first, count;
    size_t offset, position;  // within the chunk's bytes, and its values if every block were full
    float kept;               // as its tensor's Shape has it
  };
  struct Chunk {
    std::vector<Run> runs;
    size_t offset = 0, bytes = 0;  // within one worker's packed bytes
  };

  BlockLayout(const CodecSetup& setup, BlockFormat format);

  size_t slices() const { return chunks_.size() / members_; }
  const Chunk& chunk_of(size_t slice, size_t member) const {
    return chunks_[slice * members_ + member];
  }
  size_t blocks() const { return blocks_; }
  size_t longest_chunk() const { return longest_; }
  size_t packed_bytes() const { return chunks_.back().offset + chunks_.back().bytes; }

  // The state: each tensor's residual, and for a member's first worker that of its sums.
  size_t state_size() const { return state_.size(); }
  std::vector<StatePiece> pieces(size_t member) const;
  size_t worker_place(const Run& run) const {
    return residuals_.empty() ? 0 : residuals_[run.tensor].place + run.first;
  }
  size_t server_place(size_t slice, const Run& run) const {
    return server_residual_ + slice * chunk_values_ + run.position;
  }

 private:
  void cut_into_chunks(const std::vector<Shape>& shapes, size_t (*bytes)(size_t));

  const size_t members_;
  std::vector<Chunk> chunks_;
  size_t blocks_ = 0, chunk_values_ = 0, longest_ = 0;
  StateLayout state_;
  std::vector<StatePiece> residuals_;
  size_t server_residual_ = 0;
};

}  // namespace pdc
