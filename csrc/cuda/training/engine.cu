#include "core/kernels/checksum.h"
#include "cuda/kernels/checksum.h"
#include "cuda/kernels/outer_step.h"
#include "cuda/training/engine.h"
#include "cuda/training/own_update.h"
#include "cuda/training/sharded_update.h"

namespace pdc::gpu {
namespace {

class DeviceEngine : public Engine {
 public:
  DeviceEngine(Seat& seat, int buckets, Device device)
      : fabric_(seat, std::move(device)), staging_(fabric_), buckets_(buckets) {}

  int device() const override { return fabric_.device().number; }
  void on_host(const Tensors& tensors, const Staging::Work& work) override {
    staging_.on_host(tensors, work);
  }
  std::vector<uint64_t> checksums(const Tensors& tensors, Extent) override {
    std::vector<uint64_t> sums(tensors.size());
    if (sums.empty()) return sums;
    Tensors on_device = tensors;
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (tensors[i].device != Tensor::kHost) continue;
      sums[i] = checksum(tensors[i].data, std::exchange(on_device[i].bytes, 0));
    }
    fabric_.finish();
    const size_t bytes = sums.size() * sizeof(uint64_t);
    uint64_t* const added = scratch_.take<uint64_t>(fabric_.stream(), sums.size());
    carry(fabric_.stream(), sums.data(), added, bytes);
    add_checksums(fabric_.stream(), on_device, added);
    carry(fabric_.stream(), added, sums.data(), bytes);
    synchronize(fabric_.stream());
    return sums;
  }
  // There is only LocalSGD's.
  int64_t count_in(const Tensor& counter) override {
    if (!count_) count_ = staging_.read<int64_t>(counter);
    return *count_;
  }
  void set_count(const Tensor& counter, int64_t count) override {
    staging_.require_on_device({counter});
    set_counter(fabric_.compute_stream(), counter.values<int64_t>(), count);
    count_ = count;
  }
  void forget_counts() override {
    count_.reset();
    if (compressor_) compressor_->forget_count();
    for (OwnUpdate& update : updates_) update.forget_verdicts();
  }
  void connect() override {
    fabric_.connect();
    for (OwnUpdate& update : updates_) update.fetch_verdicts();
  }
  void finish() override { fabric_.finish(); }
  void close() override { fabric_.close(); }

  void add_to_sums(int bucket, const Tensors& gradients) override {
    finish_sums(bucket, gradients, 0);
  }
  // On the compute stream, which would otherwise have to wait for earlier buckets' transfers.
  void finish_sums(int bucket, const Tensors& gradients, int runs) override {
    staging_.require_on_device(gradients);
    size_t bytes = 0;
    for (const Tensor& each : gradients) bytes += each.count() * size_of(wide_type(each.dtype));
    Array<char>& sums = buckets_.at(bucket).sums;
    if (sums.size() == 0) sums = {fabric_.compute_stream(), bytes};
    require_declared_size(sums.size() == bytes);
    accumulate(fabric_.compute_stream(), gradients, sums.data(), runs);
  }
  std::string sums(int bucket) override {
    std::string sums(buckets_.at(bucket).sums.size(), 0);
    carry_now(buckets_[bucket].sums.data(), sums.data(), sums.size());
    return sums;
  }
  void set_sums(int bucket, std::string_view sums) override {
    fabric_.finish();
    buckets_.at(bucket).sums = {fabric_.stream(), sums.size()};
    carry_now(sums.data(), buckets_[bucket].sums.data(), sums.size());
  }

  void start(Call call, Tensors gradients, Waiting) override {
    begin_bucket(call, std::move(gradients),
                 [&](const Tensors& held) { all_reduce(held, call.op); });
  }
  void wait(int bucket) override {
    fabric_.await(buckets_.at(bucket).transfer);
    buckets_.at(bucket).end.hold_back(fabric_.compute_stream());
    // The framework reuses memory in its own stream's order, which is now safe.
    buckets_[bucket].held.clear();
  }

  void compress(const pdc::Compressor::Options& options, Tensor steps, Tensor state,
                const std::vector<std::vector<UpdateRule>>& rules) override {
    compressor_.emplace(fabric_, staging_, options, std::move(steps), std::move(state));
    for (const auto& each : rules) updates_.emplace_back(fabric_, staging_, each);
  }
  bool is_warm() override { return compressor_->is_warm(); }
  void start_packed(const Call& call, Tensors gradients, Waiting) override {
    begin_bucket(packed(call), std::move(gradients),
                 [&](const Tensors& held) { compressor_->run(call.bucket, held); });
  }
  void wait_packed(int bucket) override { wait(bucket); }
  void end_packed_step(bool is_spoiled) override { compressor_->end_step(is_spoiled); }

  void start_update(const Call& call, Tensors gradients, const Tensors& operands,
                    Waiting) override {
    OwnUpdate& update = updates_.at(call.bucket);
    update.refresh(gradients, operands, compressor_->count(), [&](const Tensors& some) {
      fabric_.await(fabric_.transfer(call, [&] { all_reduce(some, call.op); }));
    });
    begin_bucket(packed(call), std::move(gradients), [&](const Tensors& held) {
      update.prepare(held, operands, *compressor_);
      compressor_->run(call.bucket, held);
    });
  }
  void finish_update(int bucket, const Tensors& operands) override {
    fabric_.await(buckets_.at(bucket).transfer);
    fabric_.follow_compute();
    updates_.at(bucket).apply(buckets_.at(bucket).held, operands);
    buckets_[bucket].end.record(fabric_.stream());
    wait(bucket);
  }

  void take_snapshots(const LocalState& state) override {
    require_usable(state);
    copy(fabric_.compute_stream(), state.parameters, state.snapshots);
  }
  void meet(const Call& call, const LocalState& state, OuterOptimizer outer,
            bool is_packed) override {
    require_usable(state);
    std::map<DType, LocalState> parts;  // by the dtype of their deltas
    for (size_t i = 0; i < state.parameters.size(); ++i) {
      LocalState& part = parts[is_packed ? DType::kFloat32 : state.parameters[i].dtype];
      part.parameters.push_back(state.parameters[i]);
      part.snapshots.push_back(state.snapshots[i]);
      if (!state.velocities.empty()) part.velocities.push_back(state.velocities[i]);
    }
    for (const auto& each : parts) {
      const LocalState& part = each.second;
      const Flat deltas(fabric_.stream(), scratch_, part.parameters, each.first);
      fabric_.await(fabric_.transfer(call, [&] {
        measure_deltas(fabric_.stream(), part, deltas.parts());
        is_packed ? compressor_->run(0, deltas.parts())
                  : fabric_.all().all_reduce(deltas.whole(), call.op);
      }));
      apply_deltas(fabric_.stream(), part, deltas.parts(), outer);
    }
    if (is_packed) compressor_->end_step(false);
    fabric_.lead_compute();
  }

  std::unique_ptr<ShardedUpdate> shard(const ShardedUpdate::Options& options, bool) override {
    return make_sharded_update(fabric_, staging_, options);
  }

 private:
  struct Bucket {
    uint64_t transfer = 0;
    Event end;
    Tensors held;  // while our stream may use them
    Array<char> sums;
  };

  static Call packed(Call call) {
    call.kind = Call::Kind::kCompressedAllReduce;
    return call;
  }

  // Within a transfer.
  void all_reduce(const Tensors& tensors, Op op) {
    if (tensors.size() == 1) return fabric_.all().all_reduce(tensors[0], op);
    const Flat flat(fabric_.stream(), scratch_, tensors);
    copy(fabric_.stream(), tensors, flat.parts());
    fabric_.all().all_reduce(flat.whole(), op);
    copy(fabric_.stream(), flat.parts(), tensors);
  }

  template <typename Enqueue>
  void begin_bucket(const Call& call, Tensors gradients, Enqueue enqueue) {
    staging_.require_on_device(gradients);
    Bucket& bucket = buckets_.at(call.bucket);
    bucket.held = std::move(gradients);
    bucket.transfer = fabric_.transfer(call, [&] { enqueue(bucket.held); });
    bucket.end.record(fabric_.stream());
  }

  void carry_now(const void* from, void* to, size_t bytes) {
    fabric_.finish();
    carry(fabric_.stream(), from, to, bytes);
    synchronize(fabric_.stream());
  }

  void require_usable(const LocalState& state) const {
    require_same_shapes(state);
    staging_.require_on_device(state.parameters);
    staging_.require_on_device(state.snapshots);
  }

  Fabric fabric_;
  Staging staging_;
  std::vector<Bucket> buckets_;
  Scratch scratch_;
  std::optional<int64_t> count_;
  std::optional<Compressor> compressor_;
  std::vector<OwnUpdate> updates_;
};

}  // namespace

std::unique_ptr<Engine> make_engine(Seat& seat, int buckets, Device device) {
  return std::make_unique<DeviceEngine>(seat, buckets, std::move(device));
}

}  // namespace pdc::gpu
