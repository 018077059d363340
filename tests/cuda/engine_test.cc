// Whole steps on the GPU's engine, against the same on the host's. Ranks are streams of one GPU.
#include "replicas.h"

namespace {

using Shapes = std::vector<pdc::Shape>;

// In the last, hosts have 2 and 4 replicas, so that their means of coarse values are exact.
const Layout kLayouts[] = {{{0}, 1}, {{0, 0, 0}, 1}, {{0, 0}, 2}, {{0, 1}, 1}, {{0, 1, 1}, 2}};
const Layout kPair{{0, 0}, 1};
const std::pair<std::string, double> kCodecs[] = {{"fp16", 0},   {"bf16", 0},    {"int8", 0},
                                                  {"onebit", 0}, {"topk", 0.05}, {"powersgd", 2}};
const std::vector<Shapes> kBuckets{{{1, 7}, {37, 21}, {0, 3}, {3, 2}}, {{9, 61}}};

// cuBLAS adds in an order of its own.
double tolerance_of(const std::string& codec) { return codec == "powersgd" ? 2e-4 : 0; }

Tensors coarse_tensors(const Memory& on, const Shapes& shapes, DType dtype, std::mt19937& random) {
  Tensors tensors;
  for (const pdc::Shape& shape : shapes)
    tensors.push_back(on.make(dtype, coarse(shape.count(), random), shape.count() % 2));
  return tensors;
}

// What the startup program hands over, and a checkpoint has.
class Packing {
 public:
  Packing(Trainee& trainee, const Layout& layout, const std::pair<std::string, double>& codec,
          const std::vector<Shapes>& buckets, int64_t warmup_steps,
          std::vector<std::vector<pdc::UpdateRule>> rules = {})
      : trainee_(trainee), steps_(trainee.memory.zeros(DType::kInt64, 1)) {
    const size_t hosts = layout.host_of.back() + 1;
    pdc::Compressor::Options options{{}, warmup_steps};
    for (const Shapes& shapes : buckets) {
      options.buckets.push_back(
          {codec.first, codec.second, hosts > 1 ? hosts : layout.host_of.size(), shapes});
    }
    state_ =
        trainee.memory.zeros(DType::kFloat32, 2 * pdc::Compressor::sizes(options.buckets).first);
    trainee.replica.compress(options, steps_, state_, std::move(rules));
    // On the CPU, only a rank's first thread keeps PowerSGD's factor.
    has_same_state_ = codec.first != "powersgd" || trainee.replica.seat().thread() == 0;
  }

  // The other copy is of no use after a spoiled step.
  void note() {
    trainee_.note({steps_});
    Tensor copy = state_;
    copy.bytes /= 2;
    copy.data += static_cast<int>(trainee_.notes.back()[0]) % 2 * copy.bytes;
    if (has_same_state_) trainee_.note({copy});
  }

 private:
  Trainee& trainee_;
  Tensor steps_, state_{};
  bool has_same_state_;
};

void share(Trainee& trainee, const std::vector<Tensors>& buckets) {
  trainee.replica.begin_step({});
  for (size_t i = 0; i < buckets.size(); ++i) trainee.replica.start(i, buckets[i]);
  for (size_t i = 0; i < buckets.size(); ++i) trainee.replica.wait(i);
  // From the last, whose transfer ends latest.
  for (size_t i = buckets.size(); i-- > 0;) trainee.note(buckets[i]);
  trainee.replica.end_step();
}

void check_means(const Layout& layout, const Site& site) {
  for (const int runs : {1, 2}) {
    compare_engines(layout, site, with_buckets(4, runs), 0x1p-6, [&](Trainee& trainee) {
      for (int step = 0; step < 2 * runs; ++step) {
        std::vector<Tensors> buckets;
        for (const DType dtype : kFloatTypes) {
          buckets.push_back(coarse_tensors(
              trainee.memory, kBuckets[(step / runs + buckets.size()) % 2 * (runs == 1)], dtype,
              trainee.random));
        }
        share(trainee, buckets);
      }
    });
  }
}

void check_codec(const Layout& layout, const Site& site,
                 const std::pair<std::string, double>& codec, DType dtype = DType::kFloat32) {
  compare_engines(layout, site, with_buckets(2), tolerance_of(codec.first), [&](Trainee& trainee) {
    Packing packing(trainee, layout, codec, kBuckets, 0);
    const pdc::Seat& seat = trainee.replica.seat();
    for (int step = 0; step < 4; ++step) {
      std::vector<Tensors> buckets;
      for (const Shapes& shapes : kBuckets)
        buckets.push_back(coarse_tensors(trainee.memory, shapes, dtype, trainee.random));
      if (step == 1 && codec.first != "bf16" && seat.replica() + 1 == seat.replicas()) {
        Values spoiled(buckets[1][0].count(), 1);
        spoiled[300] = INFINITY;
        buckets[1][0] = trainee.memory.make(dtype, spoiled);
      }
      share(trainee, buckets);
      packing.note();
    }
  });
}

void check_sharded(const Layout& layout, const Site& site, DType dtype, pdc::Descent::Kind kind,
                   double tolerance) {
  const bool is_adam = kind == pdc::Descent::Kind::kAdam;
  compare_engines(layout, site, with_buckets(2), tolerance, [&](Trainee& trainee) {
    const Memory &memory = trainee.memory, host(Tensor::kHost);
    pdc::ShardedUpdate::Options options{{}, {{4, true}, {1, true}}, ""};
    Tensors parameters, operands;
    for (const Shapes& shapes : kBuckets) {
      for (const Tensor& parameter : coarse_tensors(memory, shapes, dtype, trainee.shared_random)) {
        const pdc::Descent descent{kind, 1, 0, 0.01, 0.9, 0.99, 1e-6, 1, 0};
        const size_t variables = descent.moments() + (size_of(dtype) == 2);
        options.rules.push_back({dtype, parameter.count(), descent, 0.1, 0, 1, 2,
                                 std::vector<std::string>(variables, "state")});
        parameters.push_back(parameter);
        operands.push_back(parameter);
        // Paddle keeps the powers on either side.
        if (is_adam)
          operands.insert(operands.end(), {host.make(DType::kFloat32, {0.9}),
                                           memory.make(DType::kFloat64, {0.99})});
      }
    }
    trainee.replica.shard(options);
    pdc::Shard& shard = trainee.replica.sharded().shard();
    for (int step = 0; step < 4; ++step) {
      trainee.replica.begin_step({}, shard.variables());
      Tensors all;
      for (size_t i = 0; i < kBuckets.size(); ++i) {
        const Tensors gradients = coarse_tensors(memory, kBuckets[i], dtype, trainee.random);
        trainee.replica.start(i, gradients);
        all.insert(all.end(), gradients.begin(), gradients.end());
      }
      const Tensors norms{memory.zeros(DType::kFloat32, 1), memory.zeros(DType::kFloat64, 1)};
      trainee.replica.share_norms({4, 1}, norms);
      trainee.note(norms);
      const Tensor skip = memory.zeros(DType::kByte, 1);
      memory.write(skip, {static_cast<char>(step == 1)});
      all.insert(all.end(), operands.begin(), operands.end());
      all.insert(all.end(), {(step % 2 ? host : memory).make(DType::kFloat32, {0.1}),
                             memory.make(dtype, {0.5}), skip});
      trainee.replica.update_shards(all);
      trainee.note(operands);
      trainee.replica.end_step();

      // As a checkpoint reads the state, and writes it back to go on from.
      std::vector<pdc::Shard::Piece> pieces;
      for (size_t i = 0; i < shard.variables().size(); ++i) {
        const pdc::Shard::Parameter& of = shard.parameter_of(i);
        pieces.push_back({i, of.first, host.zeros(of.dtype, of.count)});
      }
      shard.read(pieces);
      for (const auto& piece : pieces) trainee.note({piece.values});
      shard.set_to_zeros();
      if (step != 2) shard.write(pieces);
    }
  });
}

}  // namespace

TEST(buckets_of_every_dtype_get_their_mean_also_over_several_runs) {
  for (const Layout& layout : kLayouts) check_means(layout, kOnOneGpu);
}

TEST(codecs_give_the_cpus_results_and_state_and_undo_a_spoiled_step) {
  for (const auto& codec : kCodecs) {
    for (const Layout& layout : kLayouts) check_codec(layout, kOnOneGpu, codec);
  }
  for (const DType dtype : kFloatTypes) check_codec(kPair, kOnOneGpu, kCodecs[2], dtype);
}

TEST(a_bucket_of_several_slices_keeps_its_server_residuals_where_the_cpu_does) {
  const Layout alone{{0}, 1};
  const std::vector<Shapes> buckets{{{1, 3}, {509, 257}}};
  compare_engines(alone, kOnOneGpu, with_buckets(1), 0, [&](Trainee& trainee) {
    Packing packing(trainee, alone, kCodecs[2], buckets, 0);
    share(trainee, {coarse_tensors(trainee.memory, buckets[0], DType::kFloat32, trainee.random)});
    packing.note();
  });
}

TEST(top_k_takes_the_first_of_equal_entries_and_never_a_zero) {
  const Layout alone{{0}, 1};
  const std::vector<Shapes> buckets{{{523, 257}, {100, 50}, {70, 71}, {20, 20}}};
  compare_engines(alone, kOnOneGpu, with_buckets(1), 0, [&](Trainee& trainee) {
    Packing packing(trainee, alone, {"topk", 0.1}, buckets, 0);
    Values few(5000);
    few[0] = 1, few[4999] = -2;
    const auto make = [&](const Values& values) {
      return trainee.memory.make(DType::kFloat32, values);
    };
    share(trainee, {{make(coarse(523 * 257, trainee.random)), make(few),
                     make(normal(70 * 71, trainee.random)), make(Values(400))}});
    packing.note();
  });
}

TEST(power_sgd_comes_through_gradients_of_zero_and_of_rank_one) {
  const std::vector<Shapes> buckets{{{300, 20}}};
  compare_engines(kPair, kOnOneGpu, with_buckets(1), 2e-4, [&](Trainee& trainee) {
    Packing packing(trainee, kPair, {"powersgd", 3}, buckets, 0);
    Values one_row(6000);
    std::fill_n(one_row.begin() + 5600, 20, 1);
    for (const Values& values :
         {Values(6000), one_row, Values(6000), normal(6000, trainee.random)}) {
      share(trainee, {{trainee.memory.make(DType::kFloat32, values)}});
    }
    packing.note();
  });
}

TEST(updates_that_take_the_momentum_before_the_codec_match) {
  using Kind = pdc::UpdateRule::Kind;
  for (const Kind kind : {Kind::kMomentum, Kind::kCodecMomentum, Kind::kFrozenAdam}) {
    for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
      const Shapes shapes{{37, 21, kind == Kind::kCodecMomentum ? 0.9f : 0},
                          {13, 30, kind == Kind::kCodecMomentum ? 0.9f : 0}};
      // A refresh adds up a tensor's values, each engine in an order of its own.
      const double tolerance = kind == Kind::kFrozenAdam && dtype == DType::kFloat64 ? 1e-12 : 0;
      compare_engines(kPair, kOnOneGpu, with_buckets(1), tolerance, [&](Trainee& trainee) {
        const Memory &memory = trainee.memory, host(Tensor::kHost);
        const pdc::UpdateRule rule{kind, 0.9f, 0.99f, 1e-6f, 0.01f, 0};
        Packing packing(trainee, kPair, kCodecs[kind == Kind::kCodecMomentum ? 4 : 3], {shapes}, 1,
                        {{rule, rule}});
        Tensors operands;
        for (const pdc::Shape& shape : shapes) {
          for (const Tensor& each :
               coarse_tensors(memory, {shape, shape}, dtype, trainee.shared_random))
            operands.push_back(each);
          if (kind != Kind::kFrozenAdam) continue;
          Values second = coarse(shape.count(), trainee.shared_random);  // with some zeros
          for (double& each : second) each *= each;
          const Memory& side = shape.rows == 37 ? host : memory;
          operands.insert(operands.end(), {memory.make(dtype, second), side.make(dtype, {0.5}),
                                           side.make(dtype, {0.9})});
        }
        for (int step = 0; step < 5; ++step) {
          const Tensors gradients = coarse_tensors(memory, shapes, dtype, trainee.random);
          const Tensor overflow = memory.zeros(DType::kByte, 1);
          memory.write(overflow,
                       {static_cast<char>(step == 1 && trainee.replica.seat().replica() == 1)});
          Tensors with_rate = operands;
          with_rate.push_back(memory.make(dtype, {0.1}));
          trainee.replica.begin_step({});
          trainee.replica.start(0, gradients);
          trainee.replica.share_overflow(overflow);
          trainee.replica.start_update(0, gradients, operands);
          trainee.replica.wait(0);
          trainee.replica.finish_update(0, with_rate);
          trainee.note(operands);
          trainee.replica.end_step();
          CHECK(memory.bytes_of(overflow)[0] == (step == 1));
          packing.note();
        }
      });
    }
  }
}

TEST(meetings_of_local_sgd_match) {
  for (const bool is_packed : {false, true}) {
    for (const double momentum : {0.0, 0.9}) {
      compare_engines(kPair, kOnOneGpu, with_buckets(0), 0, [&](Trainee& trainee) {
        const Memory& memory = trainee.memory;
        const Shapes shapes{{1, 7}, {37, 21}, {9, 61}, {2, 256}, {1, 300}};
        Tensors parameters, snapshots, velocities;
        for (const pdc::Shape& shape : shapes) {
          const DType dtype = kFloatTypes[parameters.size() % 4];
          parameters.push_back(memory.make(dtype, normal(shape.count(), trainee.shared_random)));
          snapshots.push_back(memory.zeros(dtype, shape.count()));
          if (momentum != 0) velocities.push_back(memory.zeros(dtype, shape.count(), 1));
        }
        trainee.replica.keep(snapshots, velocities, pdc::Engine::Extent::kWhole);
        std::optional<Packing> packing;
        if (is_packed) packing.emplace(trainee, kPair, kCodecs[2], std::vector<Shapes>{shapes}, 0);
        const Tensor steps = memory.zeros(DType::kInt64, 1);
        for (int step = 0; step < 5; ++step) {
          trainee.replica.begin_local_step(steps, parameters);
          for (const Tensor& each : parameters) {
            memory.write(each, memory.bytes_of(
                                   memory.make(each.dtype, normal(each.count(), trainee.random))));
          }
          trainee.replica.end_local_step(steps, {2, 1, {0.7, momentum}}, parameters, {});
          for (const Tensors& each : {parameters, snapshots, velocities, {steps}})
            trainee.note(each);
        }
        if (packing) packing->note();
      });
    }
  }
}

TEST(sharded_updates_match_and_their_state_can_be_read_and_written) {
  using Kind = pdc::Descent::Kind;
  for (const DType dtype : kFloatTypes) check_sharded(kPair, kOnOneGpu, dtype, Kind::kAdam, 0);
  check_sharded({{0}, 1}, kOnOneGpu, DType::kFloat32, Kind::kSgd, 0);
  check_sharded({{0, 1, 1}, 1}, kOnOneGpu, DType::kFloat64, Kind::kNesterov, 1e-6);
}

TEST(what_goes_through_the_host_reaches_the_device) {
  pdc::Replica::Options options = with_buckets(1);
  options.watched = {"small", "large"};
  compare_engines(kPair, kOnOneGpu, options, 0, [&](Trainee& trainee) {
    const auto tensors = [&] {
      return coarse_tensors(trainee.memory, {{1, 5}, {1, 300000}}, DType::kFloat32, trainee.random);
    };
    const Tensors weights = tensors(), statistics = tensors(), gradients = tensors();
    try {
      trainee.replica.begin_step(weights);
      CHECK(false);
    } catch (const pdc::CommunicationError& error) {
      CHECK(contains(error.what(), "`small` differs"));
    }
    trainee.replica.broadcast(weights, 1);
    trainee.replica.average({statistics[0]});
    trainee.replica.begin_step(weights);
    trainee.replica.gather_turns(gradients);
    trainee.replica.take_turn(1, gradients);
    trainee.replica.end_step();
    for (const Tensors& each : {weights, statistics, gradients}) trainee.note(each);
  });
}

TEST(one_changed_value_on_the_device_stops_the_next_update) {
  pdc::Replica::Options options = with_buckets(1);
  options.watched = {"weight"};
  const auto errors = on_every_seat(kPair, [&](pdc::Seat& seat) {
    Trainee trainee(seat, kOnOneGpu, options);
    Values values(30000, 1);
    for (int step = 1; step <= 6; ++step) {
      if (step == 6 && seat.replica() == 1) values[12345] = 2;
      trainee.replica.begin_step({trainee.memory.make(DType::kFloat32, values)});
      trainee.replica.end_step();
    }
  });
  for (const std::string& error : errors) CHECK(contains(error, "before step 6, `weight` differs"));
}

TEST(sums_that_a_checkpoint_has_kept_count_in_the_next_update) {
  compare_engines(kPair, kOnOneGpu, with_buckets(1, 2), 0, [&](Trainee& trainee) {
    const auto step = [&] {
      share(trainee,
            {coarse_tensors(trainee.memory, kBuckets[0], DType::kFloat16, trainee.random)});
    };
    step();
    const std::string sums = trainee.replica.accumulated(0);
    step();
    trainee.replica.resume(1, {sums});
    step();
    step();
    trainee.replica.resume(1, {});
    step();
  });
}

#if !PDC_SIMULATED
TEST(nccl_itself_gives_the_same_on_as_many_ranks_as_there_are_gpus) {
  int gpus = 0;
  pdc::gpu::check(cudaGetDeviceCount(&gpus), "count the GPUs");
  const Site site{[](int replica) { return replica; }, library_in("NCCL")};
  const Layout ranks{std::vector<int>(std::min(gpus, 8)), 1};
  check_means(ranks, site);
  check_means({{0}, gpus}, site);
  for (const auto& codec : kCodecs) check_codec(ranks, site, codec);
  check_sharded(ranks, site, DType::kFloat64, pdc::Descent::Kind::kAdam, 1e-6);
}
#endif
