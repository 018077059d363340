// Each kernel alone, against the CPU's: odd sizes, unaligned pointers and values that are not
// finite.
#include <numeric>

#include "core/kernels/checksum.h"
#include "core/kernels/subnormals.h"
#include "cuda/kernels/blocks.h"
#include "cuda/kernels/checksum.h"
#include "cuda/kernels/descent.h"
#include "cuda/kernels/pack.h"
#include "cuda/kernels/sums.h"
#include "memory.h"

namespace {

using pdc::DType;
using pdc::Tensor;

constexpr size_t kCounts[] = {0, 1, 3, 31, 33, 129, 255, 256, 257, 1000, 2048, 2053};

// Each block has a magnitude of its own, from subnormal to beyond float16. Some have only zeros.
Values of_many_magnitudes(size_t count, std::mt19937& random) {
  constexpr double kScales[] = {1, 40000, 1e-7, 0, 1e-39, 1e30};
  Values values = normal(count, random);
  const size_t first = random();
  for (size_t i = 0; i < count; ++i) values[i] *= kScales[(first + i / 256) % std::size(kScales)];
  return values;
}

// A worker's state with one residual, at an odd count of steps.
struct OddState {
  OddState(const Memory& on, const Values& residual, size_t skew)
      : steps(on.zeros(DType::kInt64, 1)), count(residual.size()) {
    Values both(count);
    both.insert(both.end(), residual.begin(), residual.end());
    copies = on.make(DType::kFloat32, both, skew);
    on.write(steps, {3});
  }

  pdc::gpu::CodecState on_device() const {
    return {copies.values<float>(), count, steps.values<int64_t>()};
  }
  pdc::Residual on_host() const { return {copies.values<float>() + count, copies.values<float>()}; }

  Tensor steps, copies{};
  size_t count;
};

}  // namespace

TEST(many_tensors_are_packed_and_unpacked_at_any_alignment) {
  const Memory gpu(0);
  std::mt19937 random(1);
  std::vector<Tensor> given, made;
  std::string all;
  for (int i = 0; i < 500; ++i) {  // more than one launch takes
    std::string bytes(kCounts[random() % std::size(kCounts)] << random() % 3, 0);
    for (char& byte : bytes) byte = random();
    given.push_back(gpu.zeros(DType::kByte, bytes.size(), 4 * (random() % 5) >> random() % 3));
    made.push_back(gpu.zeros(DType::kByte, bytes.size(), i % 2 * (random() % 17)));
    gpu.write(given.back(), bytes);
    all += bytes;
  }
  const Tensor flat = gpu.zeros(DType::kByte, all.size());
  pdc::gpu::pack(gpu.stream(), buffer_over(given), flat.data);
  CHECK(gpu.bytes_of(flat) == all);
  pdc::gpu::unpack(gpu.stream(), flat.data, buffer_over(made));
  for (size_t i = 0; i < made.size(); ++i) CHECK(gpu.bytes_of(made[i]) == gpu.bytes_of(given[i]));
}

TEST(conversions_round_as_on_the_cpu) {
  const Memory gpu(0), cpu(Tensor::kHost);
  std::mt19937 random(2);
  Values values = normal(777, random, 100);
  values.insert(values.end(), {INFINITY, NAN, 65519.9, 65520, 1 + 0x1p-11, 1 + 0x3p-11, 1 + 0x1p-8,
                               1e-7, 0x1p-25});
  for (const DType dtype : kFloatTypes) {
    for (const size_t skew : {0, 1}) {
      const Tensor floats = gpu.make(DType::kFloat32, values, skew),
                   other = gpu.zeros(dtype, values.size(), skew);
      const Values expected = cpu.values_of(cpu.make(dtype, gpu.values_of(floats)));
      pdc::gpu::copy(gpu.stream(), {floats}, {other});
      CHECK(are_alike(gpu.values_of(other), expected));
      pdc::gpu::copy(gpu.stream(), {other}, {floats});
      CHECK(are_alike(gpu.values_of(floats), expected));
    }
  }
}

TEST(block_kernels_give_the_cpus_bytes_and_residuals) {
  using pdc::BlockFormat;
  const Memory gpu(0), cpu(Tensor::kHost);
  std::mt19937 random(3);
  for (const BlockFormat format :
       {BlockFormat::kFp16, BlockFormat::kBf16, BlockFormat::kInt8, BlockFormat::kOneBit}) {
    const pdc::BlockKernels& reference = pdc::portable_block_kernels(format);
    for (size_t trial = 0; trial < 4 * std::size(kCounts); ++trial) {
      const size_t count = kCounts[trial / 4], skew = trial % 2 * (1 + random() % 3),
                   bytes = reference.bytes(count);
      const bool is_finite = trial % 4 < 3 || count == 0,
                 has_residual = format >= BlockFormat::kInt8;
      Values values = of_many_magnitudes(count, random);
      if (!is_finite) values[random() % count] = random() % 2 ? NAN : -INFINITY;
      const Values residual = trial % 4 == 0 ? Values(count) : normal(count, random, 0.1);

      const Tensor own = cpu.make(DType::kFloat32, values), wire = cpu.zeros(DType::kByte, bytes);
      const OddState own_state(cpu, residual, 0), state(gpu, residual, skew);
      bool were_finite;
      {
        [[maybe_unused]] const pdc::NoSubnormals mode;
        reference.encode(own.values<float>(), has_residual ? own_state.on_host() : pdc::Residual(),
                         wire.data, count, pdc::Stores::kCached);
        were_finite = reference.decode(wire.data, own.values<float>(), count, pdc::Stores::kCached);
      }

      const Tensor given = gpu.make(DType::kFloat32, values, skew),
                   flag = gpu.zeros(DType::kInt64, 1);
      const Tensor words = gpu.zeros(DType::kFloat32, (bytes + 3) / 4, skew);
      const std::vector<pdc::gpu::BlockRun> runs{{given.values<float>(), words.data, 0, count}};
      pdc::gpu::encode(gpu.stream(), format, runs,
                       has_residual ? state.on_device() : pdc::gpu::CodecState());
      pdc::gpu::decode(gpu.stream(), format, runs, flag.values<int>());
      CHECK(gpu.values_of(flag)[0] == !were_finite);
      CHECK(were_finite == (is_finite || format == BlockFormat::kBf16));
      if (were_finite) CHECK(are_alike(gpu.values_of(given), cpu.values_of(own)));
      if (!is_finite) continue;
      CHECK(gpu.bytes_of(words).substr(0, bytes) == cpu.bytes_of(wire));
      CHECK(are_alike(gpu.values_of(state.copies), cpu.values_of(own_state.copies)));
    }
  }
}

TEST(fused_updates_give_the_cpus_bits) {
  const Memory gpu(0), cpu(Tensor::kHost);
  std::mt19937 random(4);
  for (const DType dtype : kFloatTypes) {
    for (int trial = 0; trial < 16; ++trial) {
      const auto kind = static_cast<pdc::Descent::Kind>(trial % 4);
      const double decay = trial / 4 % 2 * 0.01;
      const pdc::Descent descent{kind, 0.7, decay, 2 * decay, 0.9, 0.99, 1e-6, 0.999, 0.05};
      const size_t count = kCounts[trial < 8 ? 9 : random() % std::size(kCounts)];
      Values gradient = normal(count, random), parameter = normal(count, random),
             second = normal(count, random);
      const Values first = normal(count, random), master = parameter;
      for (double& each : second) each *= each;
      if (count > 3) {
        gradient[0] = NAN, gradient[1] = INFINITY;
        parameter[2] = 0;  // its master no longer counts
      }
      const auto operands_on = [&](const Memory& on, size_t skew) {
        const DType wide = pdc::wide_type(dtype);
        return std::vector<Tensor>{on.make(dtype, gradient, skew), on.make(dtype, parameter, skew),
                                   on.make(wide, first, skew), on.make(wide, second),
                                   on.make(wide, master, skew)};
      };
      const auto values_in = [&](const std::vector<Tensor>& all) {
        return pdc::DescentValues{dtype,       all[0].data, all[1].data,
                                  all[2].data, all[3].data, all[4].data};
      };
      const std::vector<Tensor> expected = operands_on(cpu, 0), found = operands_on(gpu, trial / 8);
      pdc::descend_portable(descent, values_in(expected), 0, count);
      const Tensor rule = gpu.zeros(DType::kByte, sizeof descent);
      gpu.write(rule, {reinterpret_cast<const char*>(&descent), sizeof descent});
      pdc::gpu::descend(gpu.stream(), {{values_in(found), count, rule.values<pdc::Descent>()}});
      for (size_t i = 0; i < found.size(); ++i)
        CHECK(are_alike(gpu.values_of(found[i]), cpu.values_of(expected[i])));
    }
  }
}

TEST(sums_take_every_value_once) {
  const Memory gpu(0);
  std::mt19937 random(5);
  std::vector<Tensor> tensors;
  Values sums, squares;
  for (const size_t count : {0, 1, 257, 8192, 8193, 33 * 8192 + 5}) {
    const Values values = coarse(count, random);
    tensors.push_back(gpu.make(kFloatTypes[tensors.size() % 4], values, count % 2));
    sums.push_back(std::accumulate(values.begin(), values.end(), 0.0));
    squares.push_back(std::inner_product(values.begin(), values.end(), values.begin(), 0.0));
  }
  pdc::gpu::Scratch scratch;
  const Tensor found = gpu.make(DType::kFloat64, Values(tensors.size(), NAN));
  using pdc::gpu::Term;
  for (const auto& [term, expected] : {std::pair{Term::kValue, sums}, {Term::kSquare, squares}}) {
    pdc::gpu::add_up(gpu.stream(), term, tensors, scratch, found.values<double>());
    CHECK(gpu.values_of(found) == expected);
  }
}

TEST(checksum_kernels_give_the_cpus_sums_at_any_size_and_alignment) {
  const Memory gpu(0), host(Tensor::kHost);
  std::mt19937 random(6);
  std::vector<Tensor> tensors;
  std::vector<uint64_t> expected;
  for (const size_t count : {0, 1, 3, 257, 4096, 8192, 8193, 5 * 8192 + 2, 9 * 8192 + 7}) {
    const Values values = coarse(count, random);
    const DType dtype = kFloatTypes[tensors.size() % 4];
    tensors.push_back(gpu.make(dtype, values, count % 2));
    const Tensor same = host.make(dtype, values);
    expected.push_back(pdc::checksum(same.data, same.bytes));
  }
  const Tensor sums = gpu.make(DType::kFloat64, Values(tensors.size(), 0));
  pdc::gpu::add_checksums(gpu.stream(), tensors, sums.values<uint64_t>());
  std::vector<uint64_t> found(tensors.size());
  pdc::gpu::carry(gpu.stream(), sums.data, found.data(), sums.bytes);
  pdc::gpu::synchronize(gpu.stream());
  CHECK(found == expected);
}
