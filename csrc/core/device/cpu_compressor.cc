#include "core/codecs/packed_mean.h"
#include "core/device/compressor.h"

namespace pdc {
namespace {

// What a thread offers to its team.
struct Contribution {
  std::vector<Tensor> floats;
  Residual state;
  std::shared_ptr<void> state_owner;
};

void convert(const Tensor& from, const Tensor& to) {
  if (from.data == to.data) return;
  with_float_type(from.dtype, [&](auto source) {
    with_float_type(to.dtype, [&](auto target) {
      using From = decltype(source);
      using To = decltype(target);
      const From* const values = from.values<From>();
      std::transform(values, values + from.count(), to.values<To>(),
                     [](From value) { return static_cast<To>(static_cast<float>(value)); });
    });
  });
}

Tensor as_floats(const Tensor& tensor) {
  if (tensor.dtype == DType::kFloat32) return tensor;
  const Tensor floats = new_tensor(tensor.count() * sizeof(float), DType::kFloat32);
  convert(tensor, floats);
  return floats;
}

Team::Stages packed_mean(const std::shared_ptr<Codec>& codec, const Call& call, const Buffer& first,
                         const std::vector<std::shared_ptr<void>>& owners) {
  Workers workers;
  for (const std::shared_ptr<void>& owner : owners) {
    const auto& contribution = *static_cast<const Contribution*>(owner.get());
    Worker& worker = workers.emplace_back(Worker{{}, contribution.state});
    for (const Tensor& each : contribution.floats) worker.values.push_back(each.values<float>());
  }
  const auto mean =
      std::make_shared<PackedMean>(codec, std::move(workers), first,
                                   std::make_shared<std::vector<std::shared_ptr<void>>>(owners));
  return {[mean] { mean->begin_encoding(); },
          [mean, call](Hierarchy& ranks) { mean->run(ranks, call); }};
}

class CpuCompressor : public Compressor {
 public:
  CpuCompressor(HostGroup& host, Setup setup) : Compressor(std::move(setup)), host_(host) {
    host.team().expect_codecs();
    size_t place = 0;
    for (const CodecSetup& each : setup_.buckets) {
      buckets_.push_back({make_codec(each), place});
      place += buckets_.back().codec->state_size();
    }
  }

  int64_t steps() override { return *setup_.steps.values<int64_t>(); }

  void start(Call call, int index, Tensors tensors, Group::Waiting waiting) override {
    Bucket& bucket = buckets_.at(index);
    setup_.buckets[index].require_fit(tensors);
    bucket.given = std::move(tensors);
    bucket.floats.clear();
    for (const Tensor& each : bucket.given) bucket.floats.push_back(as_floats(each));
    const Buffer values = buffer_over(bucket.floats);
    call.kind = Call::Kind::kCompressedAllReduce;
    call.dtype = DType::kFloat32;
    call.count = values.bytes() / sizeof(float);
    const Contribution own{bucket.floats, state_of(bucket), setup_.state.owner};
    bucket.ticket = host_.start(call, values, std::make_shared<Contribution>(own), waiting,
                                [codec = bucket.codec, call](const auto&... offered) {
                                  return packed_mean(codec, call, offered...);
                                });
  }

  void wait(int index) override {
    Bucket& bucket = buckets_.at(index);
    host_.wait(bucket.ticket);
    for (size_t i = 0; i < bucket.given.size(); ++i) {
      const Tensor& mean = bucket.floats[i];
      // If one is NaN, all are.
      is_spoiled_ |= mean.bytes > 0 && std::isnan(*mean.values<float>());
      convert(mean, bucket.given[i]);
    }
    bucket.given.clear();
    bucket.floats.clear();
  }

  void end_step(bool is_spoiled) override {
    if (!std::exchange(is_spoiled_, false) && !is_spoiled) ++*setup_.steps.values<int64_t>();
  }

 private:
  struct Bucket {
    std::shared_ptr<Codec> codec;
    size_t place;  // in a copy of the state
    // While it is under way: the given tensors, and the same as float32.
    Tensors given = {}, floats = {};
    Team::Ticket ticket = 0;
  };

  Residual state_of(const Bucket& bucket) {
    const Tensor& state = setup_.state;
    if (state.bytes == 0) return {};
    const auto copy = [&](int64_t step) {
      return state.values<float>() + step % 2 * (state.count() / 2) + bucket.place;
    };
    return {copy(steps()), copy(steps() + 1)};
  }

  HostGroup& host_;
  std::vector<Bucket> buckets_;
  bool is_spoiled_ = false;
};

}  // namespace

std::unique_ptr<Compressor> make_cpu_compressor(HostGroup& host, Compressor::Setup setup) {
  return std::make_unique<CpuCompressor>(host, std::move(setup));
}

}  // namespace pdc
