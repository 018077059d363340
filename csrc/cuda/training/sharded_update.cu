#include "cuda/kernels/descent.h"
#include "cuda/kernels/pack.h"
#include "cuda/kernels/sums.h"
#include "cuda/training/sharded_update.h"

namespace pdc::gpu {
namespace {

class DeviceChunks : public ChunkStore {
 public:
  DeviceChunks(Fabric& fabric, Staging& staging) : fabric_(fabric), staging_(staging) {}

  size_t add(size_t bytes) override {
    offsets_.push_back(offsets_.back() + bytes);
    return offsets_.size() - 2;
  }
  void open() { memory_ = {fabric_.stream(), offsets_.back()}; }

  void pass(const std::vector<size_t>& chunks, Access access, const Visit& visit) override {
    for (size_t at = 0; at < chunks.size(); ++at) {
      staging_.on_host({chunk(chunks[at])}, [&](const std::vector<Tensor>& host) {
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
      gpu::set_to_zeros(fabric_.stream(), chunk(number).data, chunk(number).bytes);
    }
  }

 private:
  Tensor chunk(size_t number) const {
    return staging_.over(memory_.data() + offsets_[number],
                         offsets_[number + 1] - offsets_[number]);
  }

  Fabric& fabric_;
  Staging& staging_;
  std::vector<size_t> offsets_{0};
  Array<char> memory_;
};

class DeviceUpdate : public ShardedUpdate {
 public:
  DeviceUpdate(Fabric& fabric, Staging& staging, const Options& options,
               const std::shared_ptr<DeviceChunks>& chunks)
      : ShardedUpdate(fabric.seat(), options, chunks),
        fabric_(fabric),
        staging_(staging),
        descents_(fabric.stream(), rules_.size()),
        norms_(fabric.stream(), rules_.size()) {
    chunks->open();
    shard_.set_to_zeros();
  }

  void start(Call call, std::vector<Tensor> gradients, Team::Waiting) override {
    call.kind = Call::Kind::kReduceScatter;
    staging_.require_on_device(gradients);
    const Buffer all = describe(call, gradients);
    const Range own = range_of(buckets_[call.bucket], seat_.replica());
    hold(call.bucket, std::move(gradients));
    fabric_.transfer(call, [&] {
      const Tensor flat = flat_for(call);
      pack(fabric_.stream(), all, flat.data);
      fabric_.all().reduce_scatter(flat, call.op);
      unpack(fabric_.stream(), flat.data + own.offset, all.slice(own));
    });
  }

  void share_norms(const std::optional<Call>& call, const std::vector<int>& parameters,
                   const std::vector<Tensor>& norms) override {
    staging_.require_on_device(norms);
    std::vector<Tensor> gradients;
    for (const int number : parameters) gradients.push_back(gradient_of(number, call.has_value()));
    fabric_.follow_compute();
    add_up(fabric_.stream(), Term::kSquare, gradients, parts_, norms_.data());
    Tensor sums = staging_.over(norms_.data(), norms.size());
    sums.dtype = DType::kFloat64;
    if (call) fabric_.transfer(*call, [&] { fabric_.all().all_reduce(sums, Op::kSum); });
    fabric_.await_all();
    set_scalars(fabric_.stream(), norms_.data(), norms);
    fabric_.lead_compute();
  }

  void finish(Call call, const std::vector<Tensor>& given) override {
    const Operands operands = sort_out(given);
    staging_.require_on_device(operands.parameters);
    const std::vector<bool> is_skipped = find_skipped(operands);
    fabric_.await_all();
    fabric_.follow_compute();
    prepare(operands, is_skipped);
    std::vector<DescentRun> runs;
    shard_.update(sample_, [&](const Shard::Stretch& stretch) {
      if (is_skipped[stretch.parameter]) return;
      runs.push_back(
          {values_in(stretch, operands), stretch.count, descents_.data() + stretch.parameter});
    });
    descend(fabric_.stream(), runs);

    call.kind = Call::Kind::kAllGather;
    for (call.bucket = 0; call.bucket < static_cast<int>(buckets_.size()); ++call.bucket) {
      const InFlight& bucket = buckets_[call.bucket];
      const auto first = operands.parameters.begin() + bucket.first;
      const Buffer all = describe(call, {first, first + bucket.parameters});
      const Range own = range_of(bucket, seat_.replica());
      const Tensor flat = flat_for(call);
      fabric_.await(fabric_.transfer(call, [&] {
        pack(fabric_.stream(), all.slice(own), flat.data + own.offset);
        fabric_.all().all_gather(flat);
      }));
      unpack(fabric_.stream(), flat.data, all);
    }
    fabric_.lead_compute();
  }

 private:
  // NCCL takes only equal shards. Nothing reads what lies past the bucket's end.
  Tensor flat_for(const Call& call) {
    const size_t bytes = stride_of(buckets_[call.bucket]) * seat_.replicas() * size_of(call.dtype);
    return {flat_.take(fabric_.stream(), bytes), bytes, call.dtype, nullptr};
  }

  // Only loss scaling skips updates. Adam's powers may be on the host, so the host has to know.
  std::vector<bool> find_skipped(const Operands& operands) {
    std::map<int, bool> flags{{-1, false}};
    std::vector<bool> is_skipped;
    for (const Rule& rule : rules_) {
      if (!flags.count(rule.skip))
        flags[rule.skip] = staging_.read<bool>(operands.scalars[rule.skip]);
      is_skipped.push_back(flags[rule.skip]);
    }
    return is_skipped;
  }

  void prepare(const Operands& operands, const std::vector<bool>& is_skipped) {
    std::vector<DescentRecipe> recipes;
    std::vector<std::pair<Tensor, double>> powers;
    for (size_t i = 0; i < rules_.size(); ++i) {
      if (is_skipped[i]) continue;
      const Rule& rule = rules_[i];
      DescentRecipe& recipe =
          recipes.emplace_back(DescentRecipe{rule.descent,
                                             rule.shrink,
                                             Scalar::of(operands.scalars[rule.rate]),
                                             {},
                                             {},
                                             {},
                                             descents_.data() + i});
      if (rule.factor >= 0) recipe.factor = Scalar::of(operands.scalars[rule.factor]);
      if (rule.descent.kind != Descent::Kind::kAdam) continue;
      recipe.first_power = Scalar::of(operands.own[i][1]);
      recipe.second_power = Scalar::of(operands.own[i][2]);
      powers.emplace_back(operands.own[i][1], rule.descent.beta1);
      powers.emplace_back(operands.own[i][2], rule.descent.beta2);
    }
    prepare_descents(fabric_.stream(), recipes);
    scale_scalars(fabric_.stream(), powers);
  }

  Fabric& fabric_;
  Staging& staging_;
  const Array<Descent> descents_;  // by parameter
  const Array<double> norms_;
  Scratch flat_, parts_;
};

}  // namespace

std::unique_ptr<ShardedUpdate> make_sharded_update(Fabric& fabric, Staging& staging,
                                                   const ShardedUpdate::Options& options) {
  return std::make_unique<DeviceUpdate>(fabric, staging, options,
                                        std::make_shared<DeviceChunks>(fabric, staging));
}

}  // namespace pdc::gpu
