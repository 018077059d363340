// Every kernel works through a list of tensors, which travels among its launch's arguments.
//
// A kernel is a type with three members. `kCrew` threads, a warp or a whole block, take `kSpan`
// values of an item together, and each calls `operator()(item, first of those values)`.
#pragma once

#include <map>

#include "core/base/tensor.h"
#include "core/collectives/pieces.h"
#include "cuda/runtime.h"

namespace pdc::gpu {

constexpr unsigned kWarp = 32, kThreads = 256, kAllLanes = 0xffffffff;

// For a kernel in which one crew takes a whole item.
template <unsigned kThreadsInCrew>
struct ByItem {
  static constexpr unsigned kCrew = kThreadsInCrew;
  static constexpr size_t kSpan = 0;
};

template <typename Item>
struct List {
  // A launch may have 4 KiB of arguments.
  static constexpr uint32_t kMost = 3840 / (sizeof(Item) + sizeof(uint32_t));

  Item items[kMost];
  uint32_t ends[kMost];  // how many crews the items up to each one have
  uint32_t size;
};

template <typename Kernel, typename Item>
__global__ void __launch_bounds__(kThreads)
    run_list(const __grid_constant__ Kernel kernel, const __grid_constant__ List<Item> list) {
  const uint32_t crew = blockIdx.x * (kThreads / Kernel::kCrew) + threadIdx.x / Kernel::kCrew;
  uint32_t low = 0, high = list.size - 1;
  if (crew >= list.ends[high]) return;
  while (low < high) {
    const uint32_t middle = (low + high) / 2;
    crew < list.ends[middle] ? high = middle : low = middle + 1;
  }
  const Item item = list.items[low];
  kernel(item, (crew - (low > 0 ? list.ends[low - 1] : 0)) * Kernel::kSpan);
}

template <typename Kernel, typename Item>
void launch(cudaStream_t stream, const Kernel& kernel, const std::vector<Item>& items) {
  static_assert(sizeof(Kernel) + sizeof(List<Item>) <= 4096);
  for (auto item = items.begin(); item != items.end();) {
    List<Item> list{};
    size_t crews = 0;
    for (; item != items.end() && list.size < list.kMost; ++item) {
      if constexpr (Kernel::kSpan == 0) {
        ++crews;
      } else {
        if (item->count == 0) continue;
        crews += divide_up(item->count, Kernel::kSpan);
      }
      list.items[list.size] = *item;
      list.ends[list.size++] = crews;
    }
    if (crews == 0) return;
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(divide_up(crews, kThreads / Kernel::kCrew));
    config.blockDim = dim3(kThreads);
    config.stream = stream;
    check(cudaLaunchKernelEx(&config, run_list<Kernel, Item>, kernel, list), "launch a kernel");
  }
}

// Launches Kernel<T>{settings...} on the items of each dtype T.
template <template <typename> class Kernel, typename Item, typename... Settings>
void launch_by_dtype(cudaStream_t stream, const std::vector<Item>& items, Settings... settings) {
  std::map<DType, std::vector<Item>> lists;
  for (const Item& item : items) lists[item.dtype].push_back(item);
  for (const auto& list : lists) {
    with_float_type(list.first, [&](auto type) {
      launch(stream, Kernel<decltype(type)>{{}, settings...}, list.second);
    });
  }
}

}  // namespace pdc::gpu
