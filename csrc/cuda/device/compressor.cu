#include "cuda/codecs/codec.h"
#include "cuda/device/device.h"

namespace pdc::gpu {
namespace {

// Whether a step was spoiled is known only on the device, so that is where steps are counted. The
// host knows of every spoiled step that does not leave NaN in the weights.
class GpuCompressor : public Compressor {
 public:
  GpuCompressor(CommStream& comm, Setup setup)
      : Compressor(std::move(setup)),
        comm_(comm),
        groups_(comm.expect_codecs()),
        flags_(comm.stream(), kFlags) {
    const Tensor& state = setup_.state;
    comm.require_on_device({setup_.steps, state});
    std::shared_ptr<void> shared;
    size_t place = 0;
    for (const CodecSetup& each : setup_.buckets) {
      Bucket& bucket = buckets_.emplace_back();
      if (!groups_.workers) continue;
      bucket.codec =
          codecs.at(each.name)(each, {comm.stream(), groups_, comm.device().cublas, shared});
      if (state.bytes == 0) continue;
      bucket.state = {state.values<float>() + place, state.count() / 2,
                      setup_.steps.values<int64_t>()};
      place += make_codec(each)->state_size();
    }
  }

  int64_t steps() override {
    if (counted_) return *counted_;
    comm_.on_host({setup_.steps}, [&](const Tensors& count) {
      counted_ = *count[0].values<int64_t>();
      return false;
    });
    return *counted_;
  }
  void forget_steps() override { counted_.reset(); }

  void start(Call call, int index, Tensors tensors, Group::Waiting) override {
    Bucket& bucket = buckets_.at(index);
    comm_.require_on_device(tensors);
    setup_.buckets[index].require_fit(tensors);
    bucket.held = std::move(tensors);
    call.kind = Call::Kind::kCompressedAllReduce;
    bucket.transfer = comm_.transfer(call, [&] { enqueue(bucket); });
  }

  void wait(int index) override {
    comm_.await(buckets_.at(index).transfer);
    buckets_[index].held.clear();
  }

  void end_step(bool is_spoiled) override {
    counted_ = steps() + !is_spoiled;
    comm_.follow_compute();
    count_step(comm_.stream(), setup_.steps.values<int64_t>(), flags_.data() + kStepIsSpoiled,
               is_spoiled);
    comm_.lead_compute();
  }

 private:
  struct Bucket {
    std::unique_ptr<Codec> codec;  // none on a replica that is no worker
    CodecState state;
    uint64_t transfer;
    Tensors held;  // while our stream may use them
  };
  enum Flag { kBucketIsSpoiled, kStepIsSpoiled, kFlags };

  void enqueue(const Bucket& bucket) {
    const cudaStream_t stream = comm_.stream();
    bool goes_flat = groups_.host != nullptr;
    for (const Tensor& each : bucket.held) goes_flat |= each.dtype != DType::kFloat32;
    std::optional<Flat> flat;
    if (goes_flat) {
      flat.emplace(stream, floats_, bucket.held, DType::kFloat32);
      copy(stream, bucket.held, flat->parts());
    }
    std::vector<Floats> values, firsts;
    for (const Tensor& each : flat ? flat->parts() : bucket.held) {
      values.push_back({each.values<float>(), each.count()});
      if (firsts.empty() && each.bytes > 0) firsts.push_back({each.values<float>(), 1});
    }

    if (groups_.host) groups_.host->reduce_to_first(flat->whole(), Op::kMean);
    if (bucket.codec) {
      int* const flag = flags_.data() + kBucketIsSpoiled;
      set_to_zeros(stream, flag, sizeof *flag);
      bucket.codec->run(values, bucket.state, flag);
      fill_with_nan_if(stream, values, flag);
    }
    if (groups_.host) groups_.host->broadcast_from_first(flat->whole());
    // If one is NaN, all are.
    flag_non_finite(stream, firsts, flags_.data() + kStepIsSpoiled);
    if (flat) copy(stream, flat->parts(), bucket.held);
  }

  CommStream& comm_;
  const CodecGroups& groups_;
  std::optional<int64_t> counted_;
  std::vector<Bucket> buckets_;
  const Array<int> flags_;
  Scratch floats_;
};

}  // namespace

std::unique_ptr<Compressor> make_compressor(CommStream& comm, Compressor::Setup setup) {
  return std::make_unique<GpuCompressor>(comm, std::move(setup));
}

}  // namespace pdc::gpu
