// The one-number tensors through which ops find what they work on.
#pragma once

#include <map>

#include "core/base/global.h"
#include "core/control/handles.h"
#include "tensors.h"

namespace pdc {

// The numbers that lie on a GPU. To read one there would wait for the GPU.
struct NumbersOnGpus {
  std::map<const void*, int64_t> by_address;
};

inline int64_t number_in(const paddle::Tensor& handle) {
  if (!handle.initialized()) return 0;
  if (handle.is_cpu()) return *handle.data<int64_t>();
  if (const Global<NumbersOnGpus> known; known->by_address.count(dense(handle).data())) {
    return known->by_address[dense(handle).data()];
  }
  return *handle.copy_to(phi::CPUPlace(), true).data<int64_t>();
}

// It closes what it stands for when the scope goes, or the startup program runs again. It lies on
// the executor's device, or in PIR each step would begin by copying it there.
inline paddle::Tensor owning_handle(int64_t number, int device = Tensor::kHost) {
  const std::shared_ptr<int64_t> value(new int64_t(number), [](int64_t* owned) {
    close_handle(*owned);
    delete owned;
  });
  const paddle::Tensor on_host = tensor_over(value.get(), {1}, phi::DataType::INT64, value);
  if (device == Tensor::kHost) return on_host;

  const paddle::Tensor handle = on_host.copy_to(gpu_support->place_of(device), true);
  const void* const address = dense(handle).data();
  Global<NumbersOnGpus>()->by_address[address] = number;
  const auto forget = [value](const void* gone) {
    Global<NumbersOnGpus>()->by_address.erase(gone);
  };
  keep_alive(handle, std::shared_ptr<const void>(address, forget));
  return handle;
}

}  // namespace pdc
