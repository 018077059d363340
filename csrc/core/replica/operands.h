#pragma once

#include "core/base/tensor.h"

namespace pdc {

// The tensors that one op is given, as the framework holds them. Only those that are asked for
// need have values. The methods that do nothing here are for a framework that manages memory.
class Operands {
 public:
  virtual ~Operands() = default;

  virtual size_t size() const = 0;
  virtual Tensors slice(size_t begin, size_t end) const = 0;
  Tensors all() const { return slice(0, size()); }

  // Gives the first `count`, which are a bucket's gradients, in memory that no other tensor shows.
  // They have their new values after take_back(), in this op or in a later one with the same.
  // With `reuse`, that memory is theirs again after the next step's reuse_memory().
  virtual Tensors lend(int /*bucket*/, size_t count, bool /*reuse*/) { return slice(0, count); }
  virtual void take_back(int /*bucket*/) {}
  virtual void reuse_memory() {}

  // Of one that need have no values.
  virtual std::vector<int64_t> shape_of(size_t i) const {
    return {static_cast<int64_t>(slice(i, i + 1)[0].count())};
  }
  // Throws unless its values lie in the order of its shape.
  virtual void require_plain_layout(size_t) const {}
  // The bytes of one value, and the size of the last axis.
  virtual std::pair<size_t, int64_t> row_of(size_t) const { return {}; }
  // Makes one of them stand for other memory, on the host. It keeps its dtype, unless that of
  // `values` is an integer.
  virtual void replace(size_t, const Tensor& /*values*/, const std::vector<int64_t>& /*shape*/) {}
  // Leaves a gradient with no values.
  virtual void clear(size_t) {}
};

}  // namespace pdc
