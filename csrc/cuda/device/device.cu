#include <limits>

#include "core/kernels/checksum.h"
#include "cuda/device/device.h"
#include "cuda/kernels/checksum.h"
#include "cuda/kernels/descent.h"
#include "cuda/kernels/outer_step.h"
#include "cuda/kernels/pack.h"
#include "cuda/kernels/sums.h"

namespace pdc::gpu {
namespace {

class GpuChunks : public ChunkStore {
 public:
  GpuChunks(CommStream& comm) : comm_(comm) {}

  size_t add(size_t bytes) override {
    offsets_.push_back(offsets_.back() + bytes);
    return offsets_.size() - 2;
  }
  void open() override { memory_ = {comm_.compute_stream(), offsets_.back()}; }

  void pass(const std::vector<size_t>& chunks, Access access, const Visit& visit) override {
    for (size_t at = 0; at < chunks.size(); ++at) {
      comm_.on_host({chunk(chunks[at])}, [&](const Tensors& host) {
        visit(at, host[0].data);
        return access == Access::kUpdate;
      });
    }
  }
  void update(const std::vector<size_t>& chunks, const Visit& visit) override {
    for (size_t at = 0; at < chunks.size(); ++at) visit(at, chunk(chunks[at]).data);
  }
  void set_to_zeros(const std::vector<size_t>& chunks) override {
    for (const size_t number : chunks) {
      gpu::set_to_zeros(comm_.compute_stream(), chunk(number).data, chunk(number).bytes);
    }
  }

 private:
  Tensor chunk(size_t at) const {
    return tensor_over(comm_, memory_.data() + offsets_[at], offsets_[at + 1] - offsets_[at]);
  }

  CommStream& comm_;
  std::vector<size_t> offsets_{0};
  Array<char> memory_;
};

class GpuAccumulator : public Accumulator {
 public:
  explicit GpuAccumulator(CommStream& comm) : comm_(comm) {}

  void add(const Tensors& tensors, double factor) override { finish(tensors, factor, 0); }
  void finish(const Tensors& tensors, double factor, double total) override {
    comm_.require_on_device(tensors);
    size_t bytes = 0;
    for (const Tensor& each : tensors) bytes += each.count() * size_of(wide_type(each.dtype));
    if (sums_.size() == 0) sums_ = {comm_.compute_stream(), bytes};
    require_declared_size(sums_.size() == bytes);
    accumulate(comm_.compute_stream(), tensors, sums_.data(), factor, total);
  }
  std::string sums() override {
    std::string sums(sums_.size(), 0);
    carry_now(sums_.data(), sums.data());
    return sums;
  }
  void set_sums(std::string_view sums) override {
    comm_.finish();
    sums_ = {comm_.stream(), sums.size()};
    carry_now(sums.data(), sums_.data());
  }

 private:
  void carry_now(const void* from, void* to) {
    comm_.finish();
    carry(comm_.stream(), from, to, sums_.size());
    synchronize(comm_.stream());
  }

  CommStream& comm_;
  Array<char> sums_;
};

class GpuDescent : public DescentKernel {
 public:
  GpuDescent(CommStream& comm, size_t parameters)
      : comm_(comm), descents_(comm.compute_stream(), parameters) {}

  void begin(const std::vector<Step>& steps) override {
    std::vector<DescentRecipe> recipes;
    std::vector<std::pair<Tensor, double>> powers;
    for (const Step& step : steps) {
      const bool is_adam = step.descent.kind == Descent::Kind::kAdam;
      const auto power = [&](int at) { return is_adam ? Scalar::of(step.powers[at]) : Scalar(); };
      recipes.push_back({step.descent, step.shrink, Scalar::of(*step.rate),
                         step.factor ? Scalar::of(*step.factor) : Scalar(), power(0), power(1),
                         descents_.data() + step.parameter});
      if (!is_adam) continue;
      powers.emplace_back(step.powers[0], step.descent.beta1);
      powers.emplace_back(step.powers[1], step.descent.beta2);
    }
    prepare_descents(comm_.compute_stream(), recipes);
    scale_scalars(comm_.compute_stream(), powers);
  }
  void add(size_t parameter, const DescentValues& values, size_t count) override {
    runs_.push_back({values, count, descents_.data() + parameter});
  }
  void launch() override { descend(comm_.compute_stream(), std::exchange(runs_, {})); }

 private:
  CommStream& comm_;
  const Array<Descent> descents_;  // by parameter
  std::vector<DescentRun> runs_;
};

class GpuDevice : public Device {
 public:
  GpuDevice(HostGroup& host, Gpu gpu) : comm_(host, std::move(gpu)), group_(make_group(comm_)) {}

  Traits traits() const override {
    return {comm_.device().number, 16, std::numeric_limits<size_t>::max()};
  }
  Group& group() override { return *group_; }

  void on_host(const Tensors& tensors, const Work& work) override { comm_.on_host(tensors, work); }
  void require_near(const Tensors& tensors) override { comm_.require_on_device(tensors); }
  Tensor scratch(size_t bytes, DType dtype) override {
    return tensor_over(comm_, lent_.take(stream(), bytes), bytes, dtype);
  }
  std::shared_ptr<ChunkStore> make_store(const std::string&) override {
    return std::make_shared<GpuChunks>(comm_);
  }

  void copy(const Tensors& from, const Tensors& to) override { gpu::copy(stream(), from, to); }
  void scale(const Tensors& tensors, double factor) override {
    comm_.require_on_device(tensors);
    if (factor != 1) gpu::scale(stream(), tensors, factor);
  }
  std::vector<uint64_t> checksums(const Tensors& tensors, Extent) override {
    std::vector<uint64_t> sums(tensors.size());
    if (sums.empty()) return sums;
    Tensors on_device = tensors;
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (tensors[i].device != Tensor::kHost) continue;
      sums[i] = checksum(tensors[i].data, std::exchange(on_device[i].bytes, 0));
    }
    comm_.finish();
    const size_t bytes = sums.size() * sizeof(uint64_t);
    uint64_t* const added = scratch_.take<uint64_t>(comm_.stream(), sums.size());
    carry(comm_.stream(), sums.data(), added, bytes);
    add_checksums(comm_.stream(), on_device, added);
    carry(comm_.stream(), added, sums.data(), bytes);
    synchronize(comm_.stream());
    return sums;
  }
  void add_up_squares(const Tensors& tensors, const Tensor& sums) override {
    add_up(stream(), Term::kSquare, tensors, scratch_, sums.values<double>());
  }
  void set_scalars(const Tensor& sums, const Tensors& scalars) override {
    comm_.require_on_device(scalars);
    gpu::set_scalars(stream(), sums.values<double>(), scalars);
  }
  void measure_deltas(const OuterOperands& operands, const Tensors& deltas) override {
    gpu::measure_deltas(stream(), operands, deltas);
  }
  void apply_deltas(const OuterOperands& operands, const Tensors& deltas,
                    OuterOptimizer outer) override {
    gpu::apply_deltas(stream(), operands, deltas, outer);
  }

  std::unique_ptr<Accumulator> make_accumulator() override {
    return std::make_unique<GpuAccumulator>(comm_);
  }
  std::unique_ptr<Compressor> make_compressor(Compressor::Setup setup) override {
    return gpu::make_compressor(comm_, std::move(setup));
  }
  std::unique_ptr<DescentKernel> make_descent_kernel(size_t parameters) override {
    return std::make_unique<GpuDescent>(comm_, parameters);
  }
  std::unique_ptr<MomentumKernel> make_momentum_kernel(std::vector<MomentumRule> rules) override {
    return gpu::make_momentum_kernel(comm_, std::move(rules));
  }

 private:
  cudaStream_t stream() const { return comm_.compute_stream(); }

  CommStream comm_;
  const std::unique_ptr<Group> group_;
  Scratch scratch_, lent_;
};

}  // namespace

std::unique_ptr<Device> make_device(HostGroup& host, Gpu gpu) {
  return std::make_unique<GpuDevice>(host, std::move(gpu));
}

}  // namespace pdc::gpu
