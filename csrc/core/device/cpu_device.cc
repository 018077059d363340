// For tensors in the host's memory, which travel through shared memory and a Transport.
#include "core/device/device.h"
#include "core/kernels/checksum.h"
#include "core/swap/swap_file.h"

namespace pdc {
namespace {

class CpuGroup : public Group {
 public:
  explicit CpuGroup(HostGroup& host) : host_(host) {}

  bool takes_weights() const override { return true; }
  Ticket all_reduce(Call call, Tensors tensors, Waiting waiting, Weight weight) override {
    call.dtype = tensors.front().dtype;
    Buffer buffer = buffer_over(tensors);
    buffer.weight = weight;
    return host_.start(call, std::move(buffer), std::make_shared<Tensors>(std::move(tensors)),
                       waiting);
  }
  Ticket reduce_scatter(const Call& call, Tensors tensors, size_t stride, Waiting how,
                        Weight weight) override {
    return start(&Hierarchy::reduce_shards, call, std::move(tensors), stride, how, weight);
  }
  Ticket all_gather(const Call& call, Tensors tensors, size_t stride, Waiting how) override {
    return start(&Hierarchy::gather_shards, call, std::move(tensors), stride, how, {});
  }
  void wait(Ticket ticket) override { host_.wait(ticket); }

 private:
  Ticket start(void (Hierarchy::*collective)(const Call&, const std::vector<Buffer>&),
               const Call& call, Tensors tensors, size_t stride, Waiting waiting, Weight weight) {
    Buffer all = buffer_over(tensors);
    all.weight = weight;
    std::vector<Buffer> parts = parts_of(all, call, stride, host_.replicas());
    auto work = [=, parts = std::move(parts), held = std::move(tensors)](Hierarchy& ranks) {
      (ranks.*collective)(call, parts);
    };
    return host_.team().start(call, std::move(work), waiting);
  }

  HostGroup& host_;
};

class CpuDescent : public DescentKernel {
 public:
  explicit CpuDescent(size_t parameters) : descents_(parameters) {}

  void begin(const std::vector<Step>& steps) override {
    for (const Step& step : steps) descents_.at(step.parameter) = advance(step);
  }
  void add(size_t parameter, const DescentValues& values, size_t count) override {
    descend(descents_[parameter], values, count);
  }

 private:
  std::vector<Descent> descents_;
};

// Calls visit(parameter, snapshot, velocity, delta, count) for each tensor.
template <typename Visit>
void for_each_delta(const OuterOperands& all, const Tensors& deltas, Visit visit) {
  for (size_t i = 0; i < deltas.size(); ++i) {
    with_float_type(all.parameters[i].dtype, [&](auto type) {
      using T = decltype(type);
      const auto with = [&](auto* delta) {
        visit(all.parameters[i].values<T>(), all.snapshots[i].values<T>(),
              all.velocities.empty() ? nullptr : all.velocities[i].values<T>(), delta,
              deltas[i].count());
      };
      deltas[i].dtype == DType::kFloat32 ? with(deltas[i].values<float>())
                                         : with(deltas[i].values<T>());
    });
  }
}

class CpuDevice : public Device {
 public:
  explicit CpuDevice(HostGroup& host) : host_(host), group_(host) {}

  Traits traits() const override { return {Tensor::kHost, 1, 1 << 20}; }
  Group& group() override { return group_; }

  void on_host(const Tensors& tensors, const Work& work) override { work(tensors); }
  Tensor scratch(size_t bytes, DType dtype) override { return new_tensor(bytes, dtype); }
  std::shared_ptr<ChunkStore> make_store(const std::string& folder) override {
    return folder.empty() ? nullptr : std::make_shared<SwapFile>(folder);
  }

  void copy(const Tensors& from, const Tensors& to) override {
    for (size_t i = 0; i < from.size(); ++i) std::copy_n(from[i].data, from[i].bytes, to[i].data);
  }
  void scale(const Tensors& tensors, double factor) override {
    for (const Tensor& each : tensors) pdc::scale(each.dtype, each.data, each.count(), factor);
  }
  std::vector<uint64_t> checksums(const Tensors& tensors, Extent extent) override {
    const auto of = extent == Extent::kWhole ? checksum : sampled_checksum;
    std::vector<uint64_t> sums;
    sums.reserve(tensors.size());
    for (const Tensor& each : tensors) sums.push_back(of(each.data, each.bytes));
    return sums;
  }
  void add_up_squares(const Tensors& tensors, const Tensor& sums) override {
    std::transform(tensors.begin(), tensors.end(), sums.values<double>(), [](const Tensor& each) {
      return sum_of_squares(each.dtype, each.data, each.count());
    });
  }
  void set_scalars(const Tensor& sums, const Tensors& scalars) override {
    for (size_t i = 0; i < scalars.size(); ++i) set_scalar(scalars[i], sums.values<double>()[i]);
  }
  void measure_deltas(const OuterOperands& operands, const Tensors& deltas) override {
    for_each_delta(operands, deltas, [](auto* parameter, auto* snapshot, auto*, auto... rest) {
      pdc::measure_deltas(parameter, snapshot, rest...);
    });
  }
  void apply_deltas(const OuterOperands& operands, const Tensors& deltas,
                    OuterOptimizer outer) override {
    for_each_delta(operands, deltas, [=](auto... each) { pdc::apply_deltas(each..., outer); });
  }

  std::unique_ptr<Accumulator> make_accumulator() override { return make_cpu_accumulator(); }
  std::unique_ptr<Compressor> make_compressor(Compressor::Setup setup) override {
    return make_cpu_compressor(host_, std::move(setup));
  }
  std::unique_ptr<DescentKernel> make_descent_kernel(size_t parameters) override {
    return std::make_unique<CpuDescent>(parameters);
  }
  std::unique_ptr<MomentumKernel> make_momentum_kernel(std::vector<MomentumRule> rules) override {
    return make_cpu_momentum_kernel(std::move(rules), host_.replicas());
  }

 private:
  HostGroup& host_;
  CpuGroup group_;
};

}  // namespace

std::unique_ptr<Device> make_cpu_device(HostGroup& host) {
  return std::make_unique<CpuDevice>(host);
}

}  // namespace pdc
