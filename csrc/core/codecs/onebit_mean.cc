#include "core/codecs/onebit_mean.h"

#include <cmath>

#include "core/kernels/signs.h"

namespace pdc {
namespace {

// A scale and the signs of a chunk, for each of some ranks.
class SignMessages {
 public:
  SignMessages(size_t ranks, size_t chunk)
      : ranks_(ranks), each_(sizeof(float) + chunk / 8), bytes_(ranks * each_) {}

  Span all() { return {reinterpret_cast<char*>(bytes_.data()), bytes_.size()}; }
  Span of(size_t rank) { return all().part(rank, ranks_); }
  uint8_t* signs(size_t rank) { return bytes_.data() + rank * each_ + sizeof(float); }

  float scale(size_t rank) const {
    float value;
    std::memcpy(&value, &bytes_[rank * each_], sizeof value);
    return value;
  }
  // To the root mean square.
  void set_scales(double squares, size_t count) {
    const float value = std::sqrt(squares / std::max<size_t>(count, 1));
    for (size_t rank = 0; rank < ranks_; ++rank) std::memcpy(of(rank).data, &value, sizeof value);
  }
  bool are_finite() const {
    for (size_t rank = 0; rank < ranks_; ++rank) {
      if (!std::isfinite(scale(rank))) return false;
    }
    return true;
  }

 private:
  const size_t ranks_, each_;
  std::vector<uint8_t> bytes_;
};

// The caller's values with their padding. Only the last few are copied.
class PaddedValues {
 public:
  PaddedValues(float* values, size_t count, size_t chunk, size_t ranks)
      : values_(values), count_(count), chunk_(chunk), body_(count / 8 * 8) {
    tail_.assign(values + body_, values + count);
    tail_.resize(chunk * ranks - body_);
  }

  // Calls visit(values, position in the chunk, count) for the stretches of one chunk.
  template <typename Visit>
  void for_chunk(size_t rank, Visit visit) {
    const size_t begin = rank * chunk_, end = begin + chunk_;
    const size_t split = std::clamp(body_, begin, end);
    if (split > begin) visit(values_ + begin, 0, split - begin);
    if (split < end) visit(&tail_[split - body_], split - begin, end - split);
  }
  void write_back() { std::copy_n(tail_.begin(), count_ - body_, values_ + body_); }

 private:
  float* const values_;
  const size_t count_, chunk_, body_;
  std::vector<float> tail_;
};

}  // namespace

void onebit_mean(Hierarchy& ranks, const Call& call, float* values, float* worker_error,
                 float* server_error) {
  const SignKernels& kernels = sign_kernels();
  const size_t size = ranks.size(), chunk = onebit_chunk(call.count, size);
  PaddedValues padded(values, call.count, chunk, size);

  // Signs need no scale, so the first pass only reads, and the errors can wait for the outcome.
  SignMessages sent(size, chunk), received(size, chunk), served(1, chunk);
  Routes routes(size, served.all().bytes);
  double squares = 0;
  for (size_t rank = 0; rank < size; ++rank) {
    padded.for_chunk(rank, [&](float* own, size_t at, size_t count) {
      squares +=
          kernels.pack(own, worker_error + rank * chunk + at, sent.signs(rank) + at / 8, count);
    });
    routes.to[rank] = sent.of(rank);
    routes.from[rank] = received.of(rank);
  }
  sent.set_scales(squares, chunk * size);
  ranks.exchange(call, routes);

  // A scale that is not finite spoils every chunk's mean, and so the scales that all ranks gather.
  std::vector<float> mean(chunk);
  for (size_t rank = 0; rank < size; ++rank) {
    kernels.add(received.signs(rank), received.scale(rank) / size, mean.data(), chunk);
  }
  served.set_scales(kernels.pack(mean.data(), server_error, served.signs(0), chunk), chunk);
  ranks.all_gather(call, served.all(), received.all());
  if (!received.are_finite()) return (void)std::fill_n(values, call.count, NAN);

  kernels.settle(mean.data(), server_error, served.scale(0), served.signs(0), 0, chunk);
  for (size_t rank = 0; rank < size; ++rank) {
    padded.for_chunk(rank, [&](float* own, size_t at, size_t count) {
      kernels.settle(own, worker_error + rank * chunk + at, sent.scale(0),
                     received.signs(rank) + at / 8, received.scale(rank), count);
    });
  }
  padded.write_back();
}

}  // namespace pdc
