// Tensors for tests, on the host or a device, and the ways to compare them.
#pragma once

#include <unistd.h>

#include <optional>
#include <random>

#include "../core/check.h"
#include "core/base/tensor.h"
#include "cuda/runtime.h"

using Values = std::vector<double>;
inline constexpr pdc::DType kFloatTypes[] = {pdc::DType::kFloat32, pdc::DType::kFloat64,
                                             pdc::DType::kFloat16, pdc::DType::kBFloat16};

// Multiples of 1/64 that bfloat16 can hold, so a few of them add up exactly in any order.
inline Values coarse(size_t count, std::mt19937& random) {
  Values values(count);
  for (double& value : values) value = (static_cast<int>(random() % 63) - 31) / 64.0;
  return values;
}

inline Values normal(size_t count, std::mt19937& random, double deviation = 1) {
  Values values(count);
  for (double& value : values) value = std::normal_distribution<double>(0, deviation)(random);
  return values;
}

// With no tolerance they must be equal. Otherwise it is a part of the largest. NaN is like NaN.
inline bool are_alike(const Values& found, const Values& expected, double tolerance = 0) {
  double largest = 0;
  for (const double value : expected) {
    if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
  }
  return std::equal(found.begin(), found.end(), expected.begin(), expected.end(),
                    [&](double one, double other) {
                      return one == other || (std::isnan(one) && std::isnan(other)) ||
                             std::abs(one - other) <= tolerance * largest;
                    });
}

// Plays the framework: it has a compute stream, and waits for no other.
class Memory {
 public:
  explicit Memory(int device) : device(device) {
    if (device == pdc::Tensor::kHost) return;
    pdc::gpu::select_device(device);
    stream_.emplace();
  }

  cudaStream_t stream() const { return *stream_; }

  // Zeros, which begin `skew` values past an aligned address. Nothing follows them, so that a
  // sanitizer sees an access past their end.
  pdc::Tensor zeros(pdc::DType dtype, size_t count, size_t skew = 0) const {
    const size_t bytes = (skew + count) * size_of(dtype);
    pdc::Tensor tensor = pdc::new_tensor(bytes, dtype);
    std::memset(tensor.data, 0, bytes);
    if (stream_) {
      const auto array = std::make_shared<pdc::gpu::Array<char>>(stream(), bytes);
      tensor = {array->data(), bytes, dtype, array, device};
#if PDC_SIMULATED
      // As Paddle's allocator does, it is given back in the compute stream's order.
      tensor.owner.reset(array.get(),
                         [array, on = stream()](void*) { simulator::enqueue(on, [array] {}); });
#endif
    }
    tensor.data += skew * size_of(dtype);
    tensor.bytes -= skew * size_of(dtype);
    return tensor;
  }

  pdc::Tensor make(pdc::DType dtype, const Values& values, size_t skew = 0) const {
    const pdc::Tensor tensor = zeros(dtype, values.size(), skew);
    const pdc::Tensor host = pdc::new_tensor(tensor.bytes, dtype);
    pdc::with_float_type(dtype, [&](auto type) {
      using T = decltype(type);
      for (size_t i = 0; i < values.size(); ++i)
        host.values<T>()[i] = static_cast<T>(static_cast<pdc::Wide<T>>(values[i]));
    });
    write(tensor, {host.data, host.bytes});
    return tensor;
  }

  void write(const pdc::Tensor& tensor, std::string bytes) const {
    if (tensor.device == pdc::Tensor::kHost) return (void)bytes.copy(tensor.data, bytes.size());
#if PDC_SIMULATED
    // Late, as a backward pass is. What does not wait for it reads zeros.
    simulator::enqueue(stream(), [=] {
      usleep(200);
      bytes.copy(tensor.data, bytes.size());
    });
#else
    pdc::gpu::carry(stream(), bytes.data(), tensor.data, bytes.size());
#endif
  }

  std::string bytes_of(const pdc::Tensor& tensor) const {
    if (tensor.device == pdc::Tensor::kHost) return {tensor.data, tensor.bytes};
    std::string bytes(tensor.bytes, 0);
    pdc::gpu::carry(stream(), tensor.data, bytes.data(), bytes.size());
    pdc::gpu::synchronize(stream());
    return bytes;
  }

  Values values_of(const pdc::Tensor& tensor) const {
    const pdc::Tensor host = pdc::new_tensor(tensor.bytes, tensor.dtype);
    bytes_of(tensor).copy(host.data, host.bytes);
    if (tensor.dtype == pdc::DType::kInt64) return {static_cast<double>(*host.values<int64_t>())};
    return pdc::with_float_type(tensor.dtype, [&](auto type) {
      Values values;
      for (size_t i = 0; i < host.count(); ++i)
        values.push_back(pdc::wide(host.values<decltype(type)>()[i]));
      return values;
    });
  }

  const int device;

 private:
  std::optional<pdc::gpu::Stream> stream_;
};
