// The mean of a bucket over workers, through a lossy form on the wire.
//
// A worker is a replica if the job has one host, and otherwise a host. Each member serves the
// workers that it holds: its threads, or its host.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/base/spec.h"
#include "core/base/table.h"
#include "core/base/tensor.h"
#include "core/collectives/members.h"
#include "core/kernels/blocks.h"

namespace pdc {

// One tensor of a bucket, seen as a matrix. No codec mixes tensors, so a result does not depend
// on how they are put into buckets.
struct Shape {
  size_t rows, columns;
  float momentum = 0;  // for a codec that keeps each worker's velocity
  float kept = 1;      // of a block codec's residuals, from one step to the next

  size_t count() const { return rows * columns; }
  bool is_vector() const { return rows <= 1 || columns <= 1; }
};

struct CodecSetup {
  std::string name;
  double setting;  // its own to interpret, such as a ratio or a rank
  size_t members;
  std::vector<Shape> shapes;

  // By bucket, from a CodecSetup of transpiler/codecs/packing.py.
  static std::vector<CodecSetup> all_in(const Spec& spec);
  void require_fit(const Tensors& tensors) const;
};

struct Worker {
  std::vector<float*> values;  // by tensor
  Residual state;              // all that the codec keeps for this worker, at first zeros
};
using Workers = std::vector<Worker>;

// A stretch of a worker's state, and the values of a tensor, or of its factor, that it stands for.
struct StatePiece {
  const char* kind;  // "residual", "velocity", "server_residual" or "factor"
  size_t tensor, first, count;
  size_t place;
};

class Codec {
 public:
  // Returns when encode() has ended for a slice.
  using AwaitSlice = std::function<void(size_t slice)>;

  virtual ~Codec() = default;

  // The floats in a worker's state.
  virtual size_t state_size() const = 0;
  virtual std::vector<StatePiece> pieces(size_t member) const = 0;
  // What stands on the wire for one worker's values.
  virtual size_t packed_bytes() const = 0;

  // A step calls prepare(), and then encode() for each slice in turn, while another thread may be
  // in exchange(). Memory is first taken in prepare().
  virtual void prepare(size_t workers) = 0;
  virtual size_t slices() const { return 1; }
  virtual void encode(const Workers& workers, size_t slice) = 0;
  // Leaves the mean in the first worker's values. Returns false on all members if a value was not
  // finite on any. The new state is then of no use.
  virtual bool exchange(const Workers& workers, Members& members, const AwaitSlice& await) = 0;
};

Table<std::function<std::unique_ptr<Codec>(const CodecSetup&)>>& codecs();
inline std::unique_ptr<Codec> make_codec(const CodecSetup& setup) {
  return codecs().at(setup.name)(setup);
}

// Adds a codec to the table. It is made from its setup and the `arguments`.
template <typename Kind, typename... Arguments>
bool add_codec(const std::string& name, Arguments... arguments) {
  return codecs().add(
      name, [=](const CodecSetup& setup) { return std::make_unique<Kind>(setup, arguments...); });
}

// What is kept for a worker, in floats, and what is sent for each bucket.
std::pair<size_t, std::vector<size_t>> codec_sizes(const std::vector<CodecSetup>& buckets);
// Tensors and places are counted through all buckets.
std::vector<StatePiece> codec_pieces(const std::vector<CodecSetup>& buckets, size_t member);

// Hands out places in a worker's state. Each starts a cache line.
class StateLayout {
 public:
  size_t take(size_t floats) { return std::exchange(size_, size_ + (floats + 15) / 16 * 16); }
  size_t size() const { return size_; }

 private:
  size_t size_ = 0;
};

template <typename T>
bool are_finite(const T* values, size_t count) {
  return std::all_of(values, values + count,
                     [](T value) { return std::isfinite(static_cast<Wide<T>>(value)); });
}

}  // namespace pdc
