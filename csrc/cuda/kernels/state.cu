#include "cuda/kernels/lanes.h"
#include "cuda/kernels/state.h"

namespace pdc::gpu {
namespace {

// Has one thread carry out each item.
struct Chores : ByItem<kWarp> {
  template <typename Chore>
  __device__ void operator()(const Chore& chore, size_t) const {
    if (lane_number() == 0) chore();
  }
};

struct Product {
  Scalar to, from;
  double factor;

  __device__ void operator()() const { to.set(from.get() * factor); }
};

struct StepCount {
  int64_t* steps;
  int* flag;
  bool is_spoiled;

  __device__ void operator()() const {
    if (!is_spoiled && !*flag) ++*steps;
    *flag = 0;
  }
};

}  // namespace

void scale_scalars(cudaStream_t stream, const std::vector<std::pair<Tensor, double>>& scalars) {
  std::vector<Product> products;
  for (const auto& [tensor, factor] : scalars) {
    const Scalar scalar = Scalar::of(tensor);
    scalar.on_device ? products.push_back({scalar, scalar, factor})
                     : set_scalar(tensor, scalar.value * factor);
  }
  launch(stream, Chores{}, products);
}

void set_scalars(cudaStream_t stream, const double* values, const std::vector<Tensor>& tensors) {
  std::vector<Product> products;
  for (const Tensor& tensor : tensors) {
    products.push_back(
        {Scalar::of(tensor), {reinterpret_cast<char*>(const_cast<double*>(values++))}, 1});
  }
  launch(stream, Chores{}, products);
}

void count_step(cudaStream_t stream, int64_t* steps, int* flag, bool is_spoiled) {
  launch(stream, Chores{}, std::vector<StepCount>{{steps, flag, is_spoiled}});
}

}  // namespace pdc::gpu
