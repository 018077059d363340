#include "cuda/kernels/blocks.h"
#include "cuda/kernels/lanes.h"

namespace pdc::gpu {
namespace {

// One block on the wire, as its warp sees it. Codes go in and out as 32-bit words.
template <typename Format>
class Block {
 public:
  __device__ Block(const BlockRun& run, size_t first)
      : lane(first, run.count), start_(run.wire + packed_bytes<Format>(first)) {}

  __device__ __forceinline__ void encode(Eight<float> values, Residual residual) const {
    if (residual.after) {
      const Eight<float> unsent = lane.load<float>(residual.before);
      each([&](int k) { values[k] += residual.kept * unsent[k]; });
    }
    const float scale = scale_of(values), inverse_scale = 1 / scale;
    if (kHasScale && lane_number() == 0) *reinterpret_cast<float*>(start_) = scale;
    uint32_t word = 0;
    each([&](int k) {
      const int code = Format::code(values[k], inverse_scale);
      values[k] -= Format::value(code, scale);
      if (lane.has(k)) word |= (code & kMask) << shift_of(k);
      if ((k + 1) % kInWord != 0) return;
      if constexpr (kBits == 1) {
        word = over_warp(word, [](uint32_t one, uint32_t other) { return one | other; }, 8);
      }
      const int opening = k + 1 - kInWord;
      if (lane.has(opening) && Lane::position(opening) * kBits % 32 == 0) *word_of(k, 0) = word;
      word = 0;
    });
    if (residual.after) lane.store(residual.after, values);
  }

  // Of the block that lies `distance` bytes after this one.
  __device__ float scale(ptrdiff_t distance) const {
    return kHasScale ? *reinterpret_cast<const float*>(start_ + distance) : 1;
  }
  __device__ __forceinline__ Eight<float> decode(ptrdiff_t distance) const {
    const float its_scale = scale(distance);
    Eight<float> values;
    uint32_t word = 0;
    each([&](int k) {
      if (k % kInWord == 0 && lane.has(k)) word = *word_of(k, distance);
      values[k] = lane.has(k) ? Format::value(word >> shift_of(k) & kMask, its_scale) : 0;
    });
    return values;
  }

  const Lane lane;

 private:
  static constexpr unsigned kBits = Format::kBits;
  static constexpr uint32_t kMask = (1u << kBits) - 1;
  static constexpr int kInWord = kBits == 16 ? 2 : 4;  // of one lane's codes
  static constexpr bool kHasScale = kScaleBytes<Format> > 0;

  __device__ uint32_t* word_of(int k, ptrdiff_t distance) const {
    return reinterpret_cast<uint32_t*>(start_ + distance + kScaleBytes<Format>) +
           Lane::position(k) * kBits / 32;
  }
  // The low bytes come first, but of a byte's signs the first is the top bit.
  __device__ static unsigned shift_of(int k) {
    return (Lane::position(k) * kBits % 32) ^ (kBits == 1 ? 7 : 0);
  }

  __device__ __forceinline__ float scale_of(const Eight<float>& values) const {
    if constexpr (Format::kMeasure == Measure::kLargest) {
      const auto larger = [](uint32_t one, uint32_t other) { return one > other ? one : other; };
      uint32_t largest = 0;
      each([&](int k) { largest = larger(largest, magnitude_bits(values[k])); });
      return Format::scale(bit_cast<float>(over_warp(largest, larger)));
    } else if constexpr (Format::kMeasure == Measure::kMeanSquare) {
      double squares = 0;
      each([&](int k) { squares += static_cast<double>(values[k]) * values[k]; });
      return Format::scale(warp_sum(squares) / lane.values());
    } else {
      return 1;
    }
  }

  char* const start_;
};

template <typename Format>
struct Encode : ByLane {
  CodecState state;

  __device__ void operator()(const BlockRun& run, size_t first) const {
    const Block<Format> block(run, first);
    block.encode(block.lane.template load<float>(run.values),
                 state.at(run.place).keeping(run.kept));
  }
};

// A scale that is not finite spoils the sum of its block, and so the scale that all get.
template <typename Format>
struct Serve : ByLane {
  CodecState state;
  Contributions from;

  __device__ void operator()(const BlockRun& run, size_t first) const {
    const Block<Format> block(run, first);
    Eight<float> totals{};
    for (int worker = 0; worker < from.workers; ++worker) {
      const Eight<float> values = block.decode(from.distance + worker * from.stride);
      const float weight = from.weights[worker];
      each([&](int k) { totals[k] += weight * values[k]; });
    }
    block.encode(totals, state.at(run.place).keeping(run.kept));
  }
};

template <typename Format>
struct Decode : ByLane {
  int* flag;

  __device__ void operator()(const BlockRun& run, size_t first) const {
    const Block<Format> block(run, first);
    const bool is_sound = is_finite(block.scale(0));
    block.lane.store(run.values, block.decode(0));
    if (!is_sound) *flag = 1;
  }
};

template <template <typename> class Kernel, typename... Settings>
void launch_in(BlockFormat format, cudaStream_t stream, const std::vector<BlockRun>& runs,
               Settings... settings) {
  switch (format) {
    case BlockFormat::kFp16:
      return launch(stream, Kernel<Fp16Format>{{}, settings...}, runs);
    case BlockFormat::kBf16:
      return launch(stream, Kernel<Bf16Format>{{}, settings...}, runs);
    case BlockFormat::kInt8:
      return launch(stream, Kernel<Int8Format>{{}, settings...}, runs);
    case BlockFormat::kOneBit:
      return launch(stream, Kernel<OneBitFormat>{{}, settings...}, runs);
  }
}

}  // namespace

void encode(cudaStream_t stream, BlockFormat format, const std::vector<BlockRun>& runs,
            CodecState state) {
  launch_in<Encode>(format, stream, runs, state);
}

void serve(cudaStream_t stream, BlockFormat format, const std::vector<BlockRun>& runs,
           CodecState state, Contributions from) {
  launch_in<Serve>(format, stream, runs, state, from);
}

void decode(cudaStream_t stream, BlockFormat format, const std::vector<BlockRun>& runs, int* flag) {
  launch_in<Decode>(format, stream, runs, flag);
}

}  // namespace pdc::gpu
