#include "core/kernels/reduce.h"
#include "cuda/kernels/lanes.h"
#include "cuda/kernels/sums.h"

namespace pdc::gpu {
namespace {

constexpr size_t kSummedValues = 32 * kBlockValues;

struct Summation {
  DType dtype;
  const char* values;
  size_t count;
  double *parts, *sum;  // a part for each span
};

template <typename T>
struct AddUpSpans : ByLane {
  static constexpr size_t kSpan = kSummedValues;
  Term term;

  __device__ void operator()(const Summation& of, size_t first) const {
    double sum = 0;
    for (size_t at = first; at < first + kSpan && at < of.count; at += kBlockValues) {
      const Lane lane(at, of.count);
      const Eight<T> values = lane.load<T>(of.values);
      each([&](int k) {
        const double value = wide(values[k]);
        sum += term == Term::kSquare ? value * value : value;
      });
    }
    sum = warp_sum(sum);
    if (lane_number() == 0) of.parts[first / kSpan] = sum;
  }
};

struct AddUpParts : ByItem<kWarp> {
  __device__ void operator()(const Summation& of, size_t) const {
    double sum = 0;
    for (size_t i = lane_number(); i * kSummedValues < of.count; i += kWarp) sum += of.parts[i];
    sum = warp_sum(sum);
    if (lane_number() == 0) *of.sum = sum;
  }
};

struct RunningSum {
  DType dtype;
  char *gradient, *sums;
  size_t count;
};

template <typename T>
struct AddRun : ByLane {
  double factor, total;

  __device__ void operator()(const RunningSum& of, size_t first) const {
    const Lane lane(first, of.count);
    Eight<T> gradient = lane.load<T>(of.gradient);
    Eight<Wide<T>> sums = lane.load<Wide<T>>(of.sums);
    each([&](int k) { sums[k] += weighed(wide(gradient[k]), factor); });
    if (total > 0) {
      each([&](int k) { gradient[k] = static_cast<T>(sums[k] / static_cast<Wide<T>>(total)); });
      lane.store(of.gradient, gradient);
      sums = {};
    }
    lane.store(of.sums, sums);
  }
};

template <typename T>
struct WeighRun : ByLane {
  double factor;

  __device__ void operator()(const RunningSum& of, size_t first) const {
    const Lane lane(first, of.count);
    Eight<T> gradient = lane.load<T>(of.gradient);
    each([&](int k) { gradient[k] = static_cast<T>(weighed(wide(gradient[k]), factor)); });
    lane.store(of.gradient, gradient);
  }
};

}  // namespace

void add_up(cudaStream_t stream, Term term, const std::vector<Tensor>& tensors, Scratch& scratch,
            double* sums) {
  size_t spans = 0;
  for (const Tensor& tensor : tensors) spans += divide_up(tensor.count(), kSummedValues);
  double* parts = scratch.take<double>(stream, spans);
  std::vector<Summation> summations;
  for (const Tensor& tensor : tensors) {
    summations.push_back({tensor.dtype, tensor.data, tensor.count(), parts, sums++});
    parts += divide_up(tensor.count(), kSummedValues);
  }
  launch_by_dtype<AddUpSpans>(stream, summations, term);
  launch(stream, AddUpParts{}, summations);
}

void accumulate(cudaStream_t stream, const std::vector<Tensor>& gradients, char* sums,
                double factor, double total) {
  std::vector<RunningSum> running;
  for (const Tensor& gradient : gradients) {
    running.push_back({gradient.dtype, gradient.data, sums, gradient.count()});
    sums += gradient.count() * size_of(wide_type(gradient.dtype));
  }
  launch_by_dtype<AddRun>(stream, running, factor, total);
}

void scale(cudaStream_t stream, const std::vector<Tensor>& tensors, double factor) {
  std::vector<RunningSum> all;
  for (const Tensor& each : tensors) all.push_back({each.dtype, each.data, nullptr, each.count()});
  launch_by_dtype<WeighRun>(stream, all, factor);
}

}  // namespace pdc::gpu
