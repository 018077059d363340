// The engine for tensors in the host's memory, which travel through shared memory and Gloo.
#include "core/kernels/checksum.h"
#include "core/training/engine.h"

namespace pdc {
namespace {

class HostEngine : public Engine {
 public:
  HostEngine(Seat& seat, int buckets) : seat_(seat), buckets_(buckets) {}

  int device() const override { return Tensor::kHost; }
  void on_host(const Tensors& tensors, const std::function<bool(const Tensors&)>& work) override {
    work(tensors);
  }
  std::vector<uint64_t> checksums(const Tensors& tensors, Extent extent) override {
    const auto of = extent == Extent::kWhole ? checksum : sampled_checksum;
    std::vector<uint64_t> sums;
    sums.reserve(tensors.size());
    for (const Tensor& each : tensors) sums.push_back(of(each.data, each.bytes));
    return sums;
  }
  int64_t count_in(const Tensor& counter) override { return *counter.values<int64_t>(); }
  void set_count(const Tensor& counter, int64_t count) override {
    *counter.values<int64_t>() = count;
  }

  void add_to_sums(int bucket, const Tensors& gradients) override {
    buckets_.at(bucket).accumulator.add(gradients);
  }
  void finish_sums(int bucket, const Tensors& gradients, int runs) override {
    buckets_.at(bucket).accumulator.finish(gradients, runs);
  }
  std::string sums(int bucket) override { return buckets_.at(bucket).accumulator.sums(); }
  void set_sums(int bucket, std::string_view sums) override {
    buckets_.at(bucket).accumulator.set_sums(sums);
  }

  void start(Call call, Tensors gradients, Waiting waiting) override {
    Buffer buffer = buffer_over(gradients);
    buckets_.at(call.bucket).ticket = seat_.start(
        call, std::move(buffer), std::make_shared<Tensors>(std::move(gradients)), waiting);
  }
  void wait(int bucket) override { seat_.wait(buckets_.at(bucket).ticket); }

  void compress(const Compressor::Options& options, Tensor steps, Tensor state,
                const std::vector<std::vector<UpdateRule>>& rules) override {
    compressor_.emplace(seat_, options, std::move(steps), std::move(state));
    for (const auto& each : rules) updates_.emplace_back(each, seat_.replicas());
  }
  bool is_warm() override { return compressor_->is_warm(); }
  void start_packed(const Call& call, Tensors gradients, Waiting waiting) override {
    compressor_->start(seat_, call, call.bucket, std::move(gradients), waiting);
  }
  void wait_packed(int bucket) override { compressor_->wait(seat_, bucket); }
  void end_packed_step(bool is_spoiled) override {
    if (is_spoiled) compressor_->spoil_step();
    compressor_->end_step();
  }

  void start_update(const Call& call, Tensors gradients, const Tensors& operands,
                    Waiting waiting) override {
    const UpdateCount count{compressor_->steps(), compressor_->warmup_steps()};
    updates_.at(call.bucket).prepare(gradients, operands, count, [&](const Tensors& some) {
      Call exact = call;
      exact.dtype = some.front().dtype;
      seat_.run(exact, buffer_over(some));
    });
    buckets_.at(call.bucket).gradients = gradients;
    start_packed(call, std::move(gradients), waiting);
  }
  void finish_update(int bucket, const Tensors& operands) override {
    wait_packed(bucket);
    updates_.at(bucket).apply(std::exchange(buckets_.at(bucket).gradients, {}), operands);
  }

  void take_snapshots(const LocalState& state) override { pdc::take_snapshots(state); }
  void meet(const Call& call, const LocalState& state, OuterOptimizer outer,
            bool is_packed) override {
    is_packed ? meet_packed(seat_, call, state, outer, *compressor_)
              : pdc::meet(seat_, call, state, outer);
  }

  std::unique_ptr<ShardedUpdate> shard(const ShardedUpdate::Options& options,
                                       bool accumulates) override {
    std::vector<Accumulator*> accumulators;
    for (Bucket& bucket : buckets_) {
      if (accumulates) accumulators.push_back(&bucket.accumulator);
    }
    return make_host_update(seat_, options, accumulators);
  }

 private:
  struct Bucket {
    Accumulator accumulator;
    Team::Ticket ticket = 0;
    Tensors gradients;  // from start_update() to finish_update()
  };

  Seat& seat_;
  std::vector<Bucket> buckets_;
  std::optional<Compressor> compressor_;
  std::vector<OwnUpdate> updates_;
};

}  // namespace

std::unique_ptr<Engine> make_host_engine(Seat& seat, int buckets) {
  return std::make_unique<HostEngine>(seat, buckets);
}

}  // namespace pdc
