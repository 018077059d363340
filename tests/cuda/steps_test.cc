// Whole steps on the GPU, against the same on the CPU. Ranks are streams of one GPU.
#include "core/algorithms/sharded_optimizer/sharded_optimizer.h"
#include "replicas.h"

namespace {

// In the last, hosts have 2 and 4 replicas, so that their means of coarse values are exact.
const Layout kLayouts[] = {{{0}, 1}, {{0, 0, 0}, 1}, {{0, 0}, 2}, {{0, 1}, 1}, {{0, 1, 1}, 2}};
const Layout kPair{{0, 0}, 1};
const NamedCodec kCodecs[] = {{"fp16", 0},   {"bf16", 0},    {"int8", 0},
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

Fields over_runs(int runs) { return {{"accumulate_steps", runs}}; }

void share(Trainee& trainee, const std::vector<Tensors>& buckets, const Tensors& weight = {}) {
  trainee.begin_step();
  if (!weight.empty()) trainee.run("weigh", weight, 1);
  for (size_t i = 0; i < buckets.size(); ++i) trainee.start(i, buckets[i]);
  for (size_t i = 0; i < buckets.size(); ++i) trainee.wait(i);
  // From the last, whose transfer ends latest.
  for (size_t i = buckets.size(); i-- > 0;) trainee.note(buckets[i]);
  trainee.end_step();
}

void check_means(const Layout& layout, const Site& site) {
  const Fields weighting{{"source", "given"}, {"number", pdc::Spec()}, {"crosses", false}};
  for (const int runs : {1, 2}) {
    const Fields spec =
        with_buckets({1, 1, 1, 1}) | over_runs(runs) | Fields{{"weighting", weighting}};
    compare_devices(layout, site, spec, 0x1p-6, [&](Trainee& trainee) {
      for (int step = 0; step < 2 * runs; ++step) {
        std::vector<Tensors> buckets;
        for (const DType dtype : kFloatTypes) {
          buckets.push_back(coarse_tensors(
              trainee.memory, kBuckets[(step / runs + buckets.size()) % 2 * (runs == 1)], dtype,
              trainee.random));
        }
        // Equal in the first update.
        const float count = step < runs ? 3 : (trainee.replica.host().replica() + step) % 3;
        share(trainee, buckets, {trainee.memory.make(DType::kFloat32, {count}, 0)});
      }
    });
  }
}

void check_codec(const Layout& layout, const Site& site, const NamedCodec& codec,
                 DType dtype = DType::kFloat32) {
  compare_devices(
      layout, site, with_codec(layout, codec, kBuckets), tolerance_of(codec.first),
      [&](Trainee& trainee) {
        const pdc::HostGroup& host = trainee.replica.host();
        for (int step = 0; step < 4; ++step) {
          std::vector<Tensors> buckets;
          for (const Shapes& shapes : kBuckets)
            buckets.push_back(coarse_tensors(trainee.memory, shapes, dtype, trainee.random));
          if (step == 1 && codec.first != "bf16" && host.replica() + 1 == host.replicas()) {
            Values spoiled(buckets[1][0].count(), 1);
            spoiled[300] = INFINITY;
            buckets[1][0] = trainee.memory.make(dtype, spoiled);
          }
          share(trainee, buckets);
          // On the CPU, only a rank's first thread keeps PowerSGD's factor.
          if (codec.first != "powersgd" || host.thread() == 0) trainee.note_codec_state();
        }
      });
}

Fields sharded(DType dtype, const std::string& kind) {
  const size_t variables = (kind == "adam") + (kind != "sgd") + (size_of(dtype) == 2);
  const Fields settings{{"l1", 0},       {"l2", 0.01},      {"beta1", 0.9},
                        {"beta2", 0.99}, {"epsilon", 1e-6}, {"shrink", 0.1}};
  pdc::Spec::List rules;
  for (const Shapes& shapes : kBuckets) {
    for (const pdc::Shape& shape : shapes) {
      rules.push_back(Fields{{"kind", kind},
                             {"settings", settings},
                             {"elements", shape.count()},
                             {"rate", 0},
                             {"factor", 1},
                             {"skip", 2},
                             {"state", pdc::Spec::List(variables, "state")}});
    }
  }
  using List = pdc::Spec::List;
  return Fields{{"algorithm", "sharded_optimizer"},
                {"updated_by", rules},
                {"scattered", List{true, true}},
                {"normed", List{4, 1}},
                {"offload_dir", ""}} |
         with_buckets({4, 1}, dtype);
}

void check_sharded(const Layout& layout, const Site& site, DType dtype, const std::string& kind,
                   double tolerance) {
  const bool is_adam = kind == "adam";
  compare_devices(layout, site, sharded(dtype, kind), tolerance, [&](Trainee& trainee) {
    const Memory &memory = trainee.memory, host(Tensor::kHost);
    Tensors operands;
    for (const Shapes& shapes : kBuckets) {
      for (const Tensor& parameter : coarse_tensors(memory, shapes, dtype, trainee.shared_random)) {
        operands.push_back(parameter);
        // Paddle keeps the powers on either side.
        if (is_adam)
          operands.insert(operands.end(), {host.make(DType::kFloat32, {0.9}),
                                           memory.make(DType::kFloat64, {0.99})});
      }
    }
    pdc::Shard& shard = static_cast<pdc::ShardedOptimizer&>(trainee.replica.algorithm()).shard();
    Tensors shown = shard.variables();
    for (Tensor& each : shown) each.dtype = DType::kByte;  // as integers reach an op
    for (int step = 0; step < 4; ++step) {
      trainee.begin_step(shown);
      Tensors all;
      for (size_t i = 0; i < kBuckets.size(); ++i) {
        const Tensors gradients = coarse_tensors(memory, kBuckets[i], dtype, trainee.random);
        trainee.start(i, gradients);
        all.insert(all.end(), gradients.begin(), gradients.end());
      }
      const Tensors norms{memory.zeros(DType::kFloat32, 1), memory.zeros(DType::kFloat64, 1)};
      trainee.run("share_norms", norms);
      trainee.note(norms);
      const Tensor skip = memory.zeros(DType::kByte, 1);
      memory.write(skip, {static_cast<char>(step == 1)});
      all.insert(all.end(), operands.begin(), operands.end());
      all.insert(all.end(), {(step % 2 ? host : memory).make(DType::kFloat32, {0.1}),
                             memory.make(dtype, {0.5}), skip});
      trainee.run("update_shards", all);
      trainee.note(operands);
      trainee.end_step();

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
  compare_devices(
      alone, kOnOneGpu, with_codec(alone, kCodecs[2], buckets), 0, [&](Trainee& trainee) {
        share(trainee,
              {coarse_tensors(trainee.memory, buckets[0], DType::kFloat32, trainee.random)});
        trainee.note_codec_state();
      });
}

TEST(top_k_takes_the_first_of_equal_entries_and_never_a_zero) {
  const Layout alone{{0}, 1};
  const std::vector<Shapes> buckets{{{523, 257}, {100, 50}, {70, 71}, {20, 20}}};
  compare_devices(alone, kOnOneGpu, with_codec(alone, {"topk", 0.1}, buckets), 0,
                  [&](Trainee& trainee) {
                    Values few(5000);
                    few[0] = 1, few[4999] = -2;
                    const auto make = [&](const Values& values) {
                      return trainee.memory.make(DType::kFloat32, values);
                    };
                    share(trainee, {{make(coarse(523 * 257, trainee.random)), make(few),
                                     make(normal(70 * 71, trainee.random)), make(Values(400))}});
                    trainee.note_codec_state();
                  });
}

TEST(power_sgd_comes_through_gradients_of_zero_and_of_rank_one) {
  const std::vector<Shapes> buckets{{{300, 20}}};
  compare_devices(kPair, kOnOneGpu, with_codec(kPair, {"powersgd", 3}, buckets), 2e-4,
                  [&](Trainee& trainee) {
                    Values one_row(6000);
                    std::fill_n(one_row.begin() + 5600, 20, 1);
                    for (const Values& values :
                         {Values(6000), one_row, Values(6000), normal(6000, trainee.random)}) {
                      share(trainee, {{trainee.memory.make(DType::kFloat32, values)}});
                    }
                    trainee.note_codec_state();
                  });
}

TEST(power_sgd_matches_on_one_rank) { check_codec({{0}, 1}, kOnOneGpu, kCodecs[5]); }

TEST(updates_that_take_the_momentum_before_the_codec_match) {
  for (const std::string kind : {"momentum", "codec momentum", "frozen adam"}) {
    for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
      const Shapes shapes{{37, 21, kind == "codec momentum" ? 0.9f : 0},
                          {13, 30, kind == "codec momentum" ? 0.9f : 0}};
      // A refresh adds up a tensor's values, each device in an order of its own.
      const double tolerance = kind == "frozen adam" && dtype == DType::kFloat64 ? 1e-12 : 0;
      const Fields settings{
          {"beta1", 0.9}, {"beta2", 0.99}, {"epsilon", 1e-6}, {"l2", 0.01}, {"shrink", 0.01}};
      const pdc::Spec rule = Fields{{"kind", kind}, {"settings", settings}, {"rate", 0}};
      const Fields spec =
          Fields{{"algorithm", kind == "frozen adam" ? "one_bit_adam" : "momentum_first"},
                 {"updated_by", pdc::Spec::List(2, rule)}} |
          with_codec(kPair, kCodecs[kind == "codec momentum" ? 4 : 3], {shapes}, 1);
      compare_devices(kPair, kOnOneGpu, spec, tolerance, [&](Trainee& trainee) {
        const Memory &memory = trainee.memory, host(Tensor::kHost);
        Tensors operands;
        for (const pdc::Shape& shape : shapes) {
          for (const Tensor& each :
               coarse_tensors(memory, {shape, shape}, dtype, trainee.shared_random))
            operands.push_back(each);
          if (kind != "frozen adam") continue;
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
                       {static_cast<char>(step == 1 && trainee.replica.host().replica() == 1)});
          Tensors all = gradients;
          all.insert(all.end(), operands.begin(), operands.end());
          all.push_back(memory.make(dtype, {0.1}));
          trainee.begin_step();
          trainee.start(0, gradients);
          trainee.wait(0);
          trainee.run("share_overflow", {overflow});
          trainee.run("late_update_start", all);
          trainee.run("late_update_wait", all);
          trainee.note(operands);
          trainee.end_step();
          CHECK(memory.bytes_of(overflow)[0] == (step == 1));
          trainee.note_codec_state();
        }
      });
    }
  }
}

TEST(averages_of_local_sgd_match) {
  for (const bool is_packed : {false, true}) {
    for (const double momentum : {0.0, 0.9}) {
      const Shapes shapes{{1, 7}, {37, 21}, {9, 61}, {2, 256}, {1, 300}};
      const Fields spec = local_sgd(2, 1, {0.7, momentum}) |
                          (is_packed ? with_codec(kPair, kCodecs[2], {shapes}) : Fields());
      compare_devices(kPair, kOnOneGpu, spec, 0, [&](Trainee& trainee) {
        const Memory& memory = trainee.memory;
        Tensors parameters, snapshots, velocities;
        for (const pdc::Shape& shape : shapes) {
          const DType dtype = kFloatTypes[parameters.size() % 4];
          parameters.push_back(memory.make(dtype, normal(shape.count(), trainee.shared_random)));
          snapshots.push_back(memory.zeros(dtype, shape.count()));
          if (momentum != 0) velocities.push_back(memory.zeros(dtype, shape.count(), 1));
        }
        Tensors kept = snapshots;
        kept.insert(kept.end(), velocities.begin(), velocities.end());
        trainee.run("keep_snapshots", kept);
        for (int step = 0; step < 5; ++step) {
          trainee.run("begin_local_step", parameters);
          for (const Tensor& each : parameters) {
            memory.write(each, memory.bytes_of(
                                   memory.make(each.dtype, normal(each.count(), trainee.random))));
          }
          trainee.run("end_local_step", parameters);
          for (const Tensors& each : {parameters, snapshots, velocities}) trainee.note(each);
        }
        if (is_packed) trainee.note_codec_state();
      });
    }
  }
}

TEST(sharded_updates_match_and_their_state_can_be_read_and_written) {
  for (const DType dtype : kFloatTypes) check_sharded(kPair, kOnOneGpu, dtype, "adam", 0);
  check_sharded({{0}, 1}, kOnOneGpu, DType::kFloat32, "sgd", 0);
  check_sharded({{0, 1, 1}, 1}, kOnOneGpu, DType::kFloat64, "nesterov", 1e-6);
}

TEST(what_goes_through_the_host_reaches_the_device) {
  const Fields spec = Fields{{"algorithm", "update_in_turns"}} | watching({"small", "large"});
  compare_devices(kPair, kOnOneGpu, spec, 0, [&](Trainee& trainee) {
    const auto tensors = [&] {
      return coarse_tensors(trainee.memory, {{1, 5}, {1, 300000}}, DType::kFloat32, trainee.random);
    };
    const Tensors weights = tensors(), statistics = tensors(), gradients = tensors();
    try {
      trainee.begin_step(weights);
      CHECK(false);
    } catch (const pdc::CommunicationError& error) {
      CHECK(contains(error.what(), "`small` differs"));
    }
    trainee.run("broadcast", weights, 1);
    trainee.run("average", {statistics[0]});
    trainee.begin_step(weights);
    trainee.run("gather_turns", gradients);
    trainee.run("take_turn", gradients, 1);
    trainee.end_step();
    for (const Tensors& each : {weights, statistics, gradients}) trainee.note(each);
  });
}

TEST(one_changed_value_on_the_device_stops_the_next_update) {
  const auto errors = on_every_replica(kPair, [&](pdc::HostGroup& host) {
    Trainee trainee(host, kOnOneGpu, watching({"weight"}));
    Values values(30000, 1);
    for (int step = 1; step <= 6; ++step) {
      if (step == 6 && host.replica() == 1) values[12345] = 2;
      trainee.begin_step({trainee.memory.make(DType::kFloat32, values)});
      trainee.end_step();
    }
  });
  for (const std::string& error : errors) CHECK(contains(error, "before step 6, `weight` differs"));
}

TEST(sums_that_a_checkpoint_has_kept_count_in_the_next_update) {
  compare_devices(kPair, kOnOneGpu, over_runs(2), 0, [&](Trainee& trainee) {
    const auto step = [&] {
      share(trainee,
            {coarse_tensors(trainee.memory, kBuckets[0], DType::kFloat16, trainee.random)});
    };
    step();
    const std::string sums = trainee.replica.algorithm().sums(0);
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
  check_sharded(ranks, site, DType::kFloat64, "adam", 1e-6);
}
#endif
