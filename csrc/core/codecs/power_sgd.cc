// PowerSGD (Vogels et al., 2019): one step of power iteration on the mean of each matrix.
//
// With M a worker's values plus its residual, and R the right factor of the last step:
// L = orthonormal(mean(M R)); R = mean(M' L); the result is L R'; and the worker keeps M - L L' M.
// Factors add up, so they go through an ordinary allreduce.
#include <numeric>

#include "core/codecs/power_sgd_layout.h"

namespace pdc {
namespace {

template <typename T>
void fill_with_noise(T* vector, size_t count, uint64_t seed) {
  for (size_t i = 0; i < count; ++i) vector[i] = factor_noise(seed, i);
}

template <typename T>
double norm_of(const T* vector, size_t count) {
  double squares = 0;
  for (size_t i = 0; i < count; ++i) squares += static_cast<double>(vector[i]) * vector[i];
  return std::sqrt(squares);
}

// Takes from a vector what the orthonormal ones can say of it. Returns the norm of the rest.
double remove_known(std::vector<double>& vector, const float* known, size_t how_many) {
  // Twice, because they are orthonormal only as far as float32 goes.
  for (size_t turn = 0; turn < 2 * how_many; ++turn) {
    const float* const other = known + turn % how_many * vector.size();
    const double along = std::inner_product(vector.begin(), vector.end(), other, 0.0);
    for (size_t i = 0; i < vector.size(); ++i) vector[i] -= along * other[i];
  }
  return norm_of(vector.data(), vector.size());
}

// A vector that says nothing new is replaced by noise, through which the next product can find
// directions that the last right factor had lost.
void make_orthonormal(float* vectors, size_t count, size_t rank) {
  for (size_t k = 0, seed = 0; k < rank; ++k) {
    std::vector<double> vector(vectors + k * count, vectors + (k + 1) * count);
    for (;; fill_with_noise(vector.data(), count, seed++)) {
      const double whole = norm_of(vector.data(), count), rest = remove_known(vector, vectors, k);
      if (rest <= kLeastNewPart * whole) continue;
      for (size_t i = 0; i < count; ++i) vectors[k * count + i] = vector[i] / rest;
      break;
    }
  }
}

class PowerSgdCodec : public Codec {
 public:
  explicit PowerSgdCodec(const CodecSetup& setup) : layout_(setup) {}

  size_t state_size() const override { return layout_.state.size(); }
  size_t packed_bytes() const override {
    return (layout_.lefts_size + layout_.rights_size) * sizeof(float);
  }

  std::vector<StatePiece> pieces(size_t) const override {
    std::vector<StatePiece> pieces;
    for (const Matrix& matrix : layout_.matrices) {
      const auto [rows, columns, rank] = matrix.shape;
      pieces.push_back({"residual", matrix.tensor, 0, rows * columns, matrix.residual});
      pieces.push_back({"factor", matrix.tensor, 0, rank * columns, matrix.last_right});
    }
    return pieces;
  }

  void prepare(size_t workers) override {
    own_lefts_.assign(workers, std::vector<float>(layout_.lefts_size));
    own_rights_.assign(workers, std::vector<float>(layout_.rights_size));
  }

  void encode(const Workers& workers, size_t) override {
    for (const Matrix& matrix : layout_.matrices) {
      const float* const right = last_right(matrix, workers[0].state);
      for (size_t worker = 0; worker < workers.size(); ++worker) {
        const auto& [values, state] = workers[worker];
        kernels_.find_left(matrix.shape, values[matrix.tensor], state.from(matrix.residual), right,
                           &own_lefts_[worker][matrix.left]);
      }
    }
    for (const Whole& whole : layout_.wholes) {
      for (size_t worker = 0; worker < workers.size(); ++worker) {
        std::copy_n(workers[worker].values[whole.tensor], whole.count,
                    own_lefts_[worker].data() + whole.place);
      }
    }
  }

  bool exchange(const Workers& workers, Members& members, const AwaitSlice& await) override {
    await(0);
    std::vector<float> lefts = mean_of(own_lefts_, members);
    // A value that is not finite has spoiled its row's products, even those with zero.
    if (!are_finite(lefts.data(), lefts.size())) return false;
    for (const Whole& whole : layout_.wholes) {
      std::copy_n(lefts.data() + whole.place, whole.count, workers[0].values[whole.tensor]);
    }
    if (layout_.matrices.empty()) return true;

    for (const Matrix& matrix : layout_.matrices) {
      make_orthonormal(&lefts[matrix.left], matrix.shape.rows, matrix.shape.rank);
      for (size_t worker = 0; worker < workers.size(); ++worker) {
        float* const own = workers[worker].state.after + matrix.residual;
        float* const right = &own_rights_[worker][matrix.right];
        kernels_.find_right(matrix.shape, own, &lefts[matrix.left], right);
        // At once, while the matrix may still be in a cache.
        kernels_.subtract(matrix.shape, &lefts[matrix.left], right, own);
      }
    }
    const std::vector<float> rights = mean_of(own_rights_, members);
    for (const Matrix& matrix : layout_.matrices) {
      kernels_.multiply(matrix.shape, &lefts[matrix.left], &rights[matrix.right],
                        workers[0].values[matrix.tensor]);
      keep_right(matrix, &rights[matrix.right], workers[0].state);
    }
    return are_finite(rights.data(), rights.size());
  }

 private:
  using Matrix = PowerSgdLayout::Matrix;
  using Whole = PowerSgdLayout::Whole;

  static std::vector<float> mean_of(const std::vector<std::vector<float>>& own, Members& members) {
    const float weight = members.weight(members.me()) / own.size();
    std::vector<float> mean(own[0].size());
    for (const std::vector<float>& each : own) {
      for (size_t i = 0; i < mean.size(); ++i) mean[i] += weight * each[i];
    }
    members.add_up(mean);
    return mean;
  }

  // Carries it over into the new state. At first it is noise.
  static const float* last_right(const Matrix& matrix, Residual state) {
    const float* const before = state.before + matrix.last_right;
    float* const after = state.after + matrix.last_right;
    const size_t count = matrix.shape.rank * matrix.shape.columns;
    std::copy_n(before, count, after);
    if (norm_of(after, count) == 0) fill_with_noise(after, count, 0);
    return after;
  }

  // At unit length, or the next product would square the gradient's scale. A vector of zeros would
  // stay zero, so there the last one is kept.
  static void keep_right(const Matrix& matrix, const float* right, Residual state) {
    const size_t count = matrix.shape.columns;
    float* kept = state.after + matrix.last_right;
    for (size_t k = 0; k < matrix.shape.rank; ++k, right += count, kept += count) {
      const double norm = norm_of(right, count);
      for (size_t i = 0; norm > 0 && i < count; ++i) kept[i] = right[i] / norm;
    }
  }

  const FactorKernels& kernels_ = factor_kernels();
  const PowerSgdLayout layout_;
  std::vector<std::vector<float>> own_lefts_, own_rights_;  // by worker
};

[[maybe_unused]] const bool kHasPowerSgd = add_codec<PowerSgdCodec>("powersgd");

}  // namespace
}  // namespace pdc
