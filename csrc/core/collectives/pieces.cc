#include "core/collectives/pieces.h"

#include "core/kernels/copy.h"

namespace pdc {
namespace {

// Pieces start on a multiple of this: a cache line, and a whole number of any element.
constexpr size_t kAlignment = 64;

}  // namespace

size_t Pieces::piece_bytes(size_t round_bytes, size_t members) {
  return std::max<size_t>(1, divide_up(round_bytes, members * kAlignment)) * kAlignment;
}

Pieces::Pieces(size_t total_bytes, size_t members, size_t max_piece_bytes,
               const std::vector<size_t>* cuts)
    : total_bytes_(total_bytes),
      members_(members),
      piece_bytes_(std::min(piece_bytes(total_bytes, members), max_piece_bytes)),
      rounds_(std::max<size_t>(1, divide_up(total_bytes, members * piece_bytes_))),
      cuts_(cuts) {
  for (size_t member = 0; cuts && member < members; ++member) {
    rounds_ = std::max(rounds_, divide_up((*cuts)[member + 1] - (*cuts)[member], piece_bytes_));
  }
}

Range Pieces::at(size_t round, size_t member) const {
  if (cuts_) {
    const size_t end = (*cuts_)[member + 1];
    const size_t offset = std::min(end, (*cuts_)[member] + round * piece_bytes_);
    return {offset, std::min(piece_bytes_, end - offset)};
  }
  const size_t offset = std::min(total_bytes_, (round * members_ + member) * piece_bytes_);
  return {offset, std::min(piece_bytes_, total_bytes_ - offset)};
}

void Merge::prepare(Reduction& reduction) const {
  reduction.dtype = dtype;
  reduction.scale = scale;
  reduction.op = op;
  weighing ? void(reduction.factors = weighing->factors) : reduction.factors.clear();
  reduction.inputs.clear();
  reduction.outputs.clear();
}

Merger::Merger(const Merge& merge, const Buffer& buffer, int me, Results results,
               Reduction& scratch)
    : merge_(merge), buffer_(buffer), me_(me), results_(results), reduction_(scratch) {}

void Merger::operator()(Range piece, const std::vector<char*>& boxes) {
  buffer_.for_each(piece, [&](char* own, size_t at, size_t bytes) {
    merge_.prepare(reduction_);
    for (int member = 0; member < static_cast<int>(boxes.size()); ++member) {
      char* data = member == me_ ? own : boxes[member] + at;
      reduction_.inputs.push_back(data);
      if (member == me_ || results_ == Results::kToBufferAndBoxes) {
        reduction_.outputs.push_back(data);
      }
    }
    const int root = merge_.half == Merge::Half::kGather ? me_ : merge_.root;
    if (root < 0) return reduce(reduction_, bytes / size_of(reduction_.dtype));
    const char* source = reduction_.inputs[root];
    for (char* output : reduction_.outputs) {
      copy_piece(source, output, bytes,
                 output == own ? stores_for(buffer_.bytes()) : Stores::kCached);
    }
  });
}

}  // namespace pdc
