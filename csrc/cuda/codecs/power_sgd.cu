#include <climits>

#include "core/codecs/power_sgd_layout.h"
#include "cuda/codecs/codec.h"
#include "cuda/kernels/factors.h"

namespace pdc::gpu {

// cuBLAS goes column by column. So it sees a factor as it is, and a matrix transposed.
class Products {
 public:
  Products(const Lookup& find, cudaStream_t stream) : cublas_(find) {
    require_success(cublas_.create(&handle_));
    require_success(cublas_.set_stream(handle_, stream));
  }
  ~Products() { cublas_.destroy(handle_); }
  Products(const Products&) = delete;

  void find_left(const Factored& matrix, float weight) const {
    const auto [rows, columns, rank] = matrix.shape;
    multiply(Cublas::kTransposed, matrix, rows, columns, weight, matrix.right, matrix.left);
  }
  void find_own_right(const Factored& matrix) const {
    const auto [rows, columns, rank] = matrix.shape;
    multiply(Cublas::kAsItIs, matrix, columns, rows, 1, matrix.left, matrix.own_right);
  }

 private:
  static void require_success(Cublas::Status status) {
    if (status == Cublas::kSuccess) return;
    throw CommunicationError(text("cuBLAS failed in PowerSGD, with status ", int{status}, "."));
  }

  void multiply(Cublas::Operation operation, const Factored& matrix, int made_length,
                int given_length, float weight, const float* given, float* made) const {
    const float zero = 0;
    require_success(cublas_.sgemm(
        handle_, operation, Cublas::kAsItIs, made_length, matrix.shape.rank, given_length, &weight,
        matrix.values, matrix.shape.columns, given, given_length, &zero, made, made_length));
  }

  const Cublas cublas_;
  Cublas::Handle handle_ = nullptr;
};

namespace {

std::shared_ptr<Products> products_in(CodecContext context) {
  if (!context.shared) context.shared = std::make_shared<Products>(context.cublas, context.stream);
  return std::static_pointer_cast<Products>(context.shared);
}

class PowerSgdCodec : public Codec {
 public:
  PowerSgdCodec(const CodecSetup& setup, CodecContext context)
      : stream_(context.stream),
        workers_(*context.codec_groups.workers),
        weight_(context.codec_groups.weights[workers_.member()]),
        products_(products_in(context)),
        layout_(setup),
        lefts_(stream_, layout_.lefts_size),
        rights_(stream_, layout_.rights_size),
        own_rights_(stream_, layout_.rights_size),
        columns_(stream_, layout_.lefts_size) {
    for (const PowerSgdLayout::Matrix& each : layout_.matrices) {
      if (std::max(each.shape.rows, each.shape.columns) > INT_MAX) {
        throw CommunicationError("on a GPU, PowerSGD takes at most 2,147,483,647 rows or columns.");
      }
      matrices_.push_back({each.shape, each.shape.rows * each.shape.columns, nullptr, each.residual,
                           each.last_right, lefts_.data() + each.left, rights_.data() + each.right,
                           own_rights_.data() + each.right, columns_.data() + each.left});
    }
  }

  void run(const std::vector<Floats>& values, CodecState state, int* flag) override {
    for (size_t i = 0; i < matrices_.size(); ++i) {
      matrices_[i].values = values[layout_.matrices[i].tensor].values;
    }
    std::vector<Scaling> there, back;
    for (const auto& [tensor, count, place] : layout_.wholes) {
      there.push_back({values[tensor].values, lefts_.data() + place, count});
      back.push_back({lefts_.data() + place, values[tensor].values, count});
    }
    begin_factoring(stream_, matrices_, state);
    for (const Factored& matrix : matrices_) products_->find_left(matrix, weight_);
    scale(stream_, there, weight_);
    add_up(lefts_, flag);
    scale(stream_, back, 1);

    make_lefts_orthonormal(stream_, matrices_);
    for (const Factored& matrix : matrices_) products_->find_own_right(matrix);
    scale(stream_, {{own_rights_.data(), rights_.data(), rights_.size()}}, weight_);
    add_up(rights_, flag);
    end_factoring(stream_, matrices_, state);
  }

 private:
  // A value that is not finite has spoiled its row's products, even those with zero.
  void add_up(const Array<float>& factors, int* flag) {
    if (factors.size() == 0) return;
    char* const data = reinterpret_cast<char*>(factors.data());
    workers_.all_reduce({data, factors.size() * sizeof(float), DType::kFloat32, nullptr}, Op::kSum);
    flag_non_finite(stream_, {{factors.data(), factors.size()}}, flag);
  }

  const cudaStream_t stream_;
  NcclGroup& workers_;
  const float weight_;
  const std::shared_ptr<Products> products_;
  const PowerSgdLayout layout_;
  const Array<float> lefts_, rights_, own_rights_;
  const Array<double> columns_;
  std::vector<Factored> matrices_;
};

[[maybe_unused]] const bool kHasPowerSgd = add_codec<PowerSgdCodec>("powersgd");

}  // namespace
}  // namespace pdc::gpu
