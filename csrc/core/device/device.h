#pragma once

#include "core/device/accumulator.h"
#include "core/device/compressor.h"
#include "core/kernels/descent.h"
#include "core/kernels/momentum_first.h"
#include "core/kernels/outer_step.h"

namespace pdc {

// Where one replica's tensors lie, and what computes on them: the CPU, or a GPU.
//
// A kernel may return before its work is done. It runs in one order with the framework's own work.
class Device {
 public:
  struct Traits {
    int number;             // or Tensor::kHost
    size_t alignment;       // at which its kernels are fastest
    size_t transfer_bytes;  // the most that a transfer should have, to overlap with kernels
  };
  using Work = std::function<bool(const Tensors&)>;
  // Where reading is cheap, a sample may be the whole.
  enum class Extent { kSample, kWhole };

  virtual ~Device() = default;

  virtual Traits traits() const = 0;
  bool is_cpu() const { return traits().number == Tensor::kHost; }
  virtual Group& group() = 0;

  // For what is rare or small. `work` gets the same values in the host's memory, and returns
  // whether it has changed any. It may call this again.
  virtual void on_host(const Tensors& tensors, const Work& work) = 0;
  // Throws unless kernels can be given these.
  virtual void require_near(const Tensors&) {}
  // Memory that is not filled. Where `transfer_bytes` has no limit, the next call may reuse it.
  virtual Tensor scratch(size_t bytes, DType dtype) = 0;
  // For what is kept outside the host's memory: on the device, or else in a folder. May be null.
  virtual std::shared_ptr<ChunkStore> make_store(const std::string& folder) = 0;

  virtual void copy(const Tensors& from, const Tensors& to) = 0;
  // A factor of 0 leaves zeros, whatever was there.
  virtual void scale(const Tensors& tensors, double factor) = 0;
  virtual std::vector<uint64_t> checksums(const Tensors& tensors, Extent extent) = 0;
  // `sums` has a float64 for each tensor.
  virtual void add_up_squares(const Tensors& tensors, const Tensor& sums) = 0;
  virtual void set_scalars(const Tensor& sums, const Tensors& scalars) = 0;
  virtual void measure_deltas(const OuterOperands& operands, const Tensors& deltas) = 0;
  virtual void apply_deltas(const OuterOperands& operands, const Tensors& deltas,
                            OuterOptimizer outer) = 0;

  // Kernels that keep something from one call to the next. They must not outlive the device.
  virtual std::unique_ptr<Accumulator> make_accumulator() = 0;
  virtual std::unique_ptr<Compressor> make_compressor(Compressor::Setup setup) = 0;
  virtual std::unique_ptr<DescentKernel> make_descent_kernel(size_t parameters) = 0;
  virtual std::unique_ptr<MomentumKernel> make_momentum_kernel(std::vector<MomentumRule> rules) = 0;
};

// The device must not outlive the group.
using DeviceFactory = std::function<std::unique_ptr<Device>(HostGroup& host)>;

std::unique_ptr<Device> make_cpu_device(HostGroup& host);

}  // namespace pdc
