// Lets sharded.py and swapping.py call the fused Adam update as a sharded step does.
#include "core/kernels/descent.h"

#include <cmath>

#include "core/algorithms/sharded_optimizer/shard.h"
#include "core/swap/swap_file.h"

extern "C" void adam(int step, char* gradient, char* parameter, char* first, char* second,
                     size_t count) {
  const double root = std::sqrt(1 - std::pow(0.999, step));
  const double rate = 0.001 * root / (1 - std::pow(0.9, step));
  pdc::descend({pdc::Descent::Kind::kAdam, 1, 0, 0, 0.9, 0.999, 1e-8 * root, 1, rate},
               {pdc::DType::kFloat32, gradient, parameter, first, second, nullptr}, count);
}

extern "C" pdc::Shard* open_shard(const char* folder, size_t count) {
  const auto swap = std::make_shared<pdc::SwapFile>(folder);
  auto* shard = new pdc::Shard({{pdc::DType::kFloat32, count, 0, count, {"m", "v"}}}, 0, 1, swap);
  swap->open();
  shard->set_to_zeros();
  return shard;
}

extern "C" void swapped_adam(pdc::Shard* shard, int step, char* gradient, char* parameter) {
  shard->update(step, [&](const pdc::Shard::Stretch& each) {
    const size_t offset = each.first * sizeof(float);
    adam(step, gradient + offset, parameter + offset, each.values[0], each.values[1], each.count);
  });
}
