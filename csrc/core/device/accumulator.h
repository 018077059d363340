#pragma once

#include <string>
#include <string_view>

#include "core/base/tensor.h"
#include "core/swap/chunk_store.h"

namespace pdc {

// The weighted sum of some tensors over several runs. Half floats are summed in float32.
class Accumulator {
 public:
  virtual ~Accumulator() = default;

  // Lets it keep sums of so many bytes in a store that is not open yet.
  virtual void swap_to(std::shared_ptr<ChunkStore>, size_t /*bytes*/) {}
  // With a `factor` of 0 the tensors are not read.
  virtual void add(const Tensors& tensors, double factor) = 0;
  // Adds them too, replaces them by the sum over the `total` of all factors, and starts anew.
  virtual void finish(const Tensors& tensors, double factor, double total) = 0;
  // The sums' bytes. None stand for zeros.
  virtual std::string sums() = 0;
  virtual void set_sums(std::string_view sums) = 0;
};

std::unique_ptr<Accumulator> make_cpu_accumulator();

}  // namespace pdc
