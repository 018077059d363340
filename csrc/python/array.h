#pragma once

#include <nanobind/nanobind.h>

#include <vector>

#include "core/base/dtype.h"
#include "core/collectives/routes.h"

namespace pdc::python {

namespace nb = nanobind;

using Shape = std::vector<Py_ssize_t>;

// The memory of a user's array, which stays valid while this lives. Needs the GIL.
// Plain NumPy arrays are read here, for speed. ops/arrays.py converts or refuses all others.
class Array {
 public:
  enum class Use { kRead, kWrite };

  Array() = default;
  // `name` is that of the argument.
  Array(nb::handle given, Use use, const char* name);
  Array(Array&& other) noexcept { *this = std::move(other); }
  Array& operator=(Array&& other) noexcept;
  ~Array() { PyBuffer_Release(&view_); }

  DType dtype() const { return dtype_; }
  Span span() const { return {static_cast<char*>(view_.buf), static_cast<size_t>(view_.len)}; }
  size_t count() const { return view_.len / size_of(dtype_); }
  Shape shape() const { return {view_.shape, view_.shape + view_.ndim}; }
  const nb::object& given() const { return given_; }

  // An array of this one's kind and dtype, for a result: `out` if that fits, or with None a new
  // one.
  Array result(const Shape& shape, nb::handle out) const;
  void require(DType dtype, const Shape& shape, const char* name) const;
  bool overlaps(const Array& other) const;
  // Takes a copy of the data, if writing to `other` would change it.
  void separate_from(const Array& other);

 private:
  bool take(nb::handle array, Use use);

  nb::object given_;
  Py_buffer view_{};
  DType dtype_ = DType::kByte;
};

}  // namespace pdc::python
