#include "python/array.h"

#include <nanobind/stl/vector.h>

#include "core/base/error.h"

namespace pdc::python {
namespace {

nb::object helper(const char* name) {
  return nb::module_::import_("paddle_collective.ops.arrays").attr(name);
}

bool is_plain_array(nb::handle object) {
  static const nb::handle ndarray =
      nb::object(nb::module_::import_("numpy").attr("ndarray")).release();
  return object.type().is(ndarray);
}

// NumPy puts a character in front of the format of data that is unaligned or not in native order.
DType dtype_of(const Py_buffer& view) {
  switch (view.format[0]) {
    case 'e':
      return DType::kFloat16;
    case 'f':
      return DType::kFloat32;
    case 'd':
      return DType::kFloat64;
    case 'b':
      return DType::kInt8;
    case 'B':
      return DType::kUInt8;
    case 'i':
    case 'l':
    case 'q':
      return view.itemsize == 4 ? DType::kInt32 : DType::kInt64;
    case '?':
      return DType::kBool;
    default:
      return DType::kByte;
  }
}

std::string describe(DType dtype, const Shape& shape) {
  return text(name_of(dtype), " of shape ", nb::str(nb::tuple(nb::cast(shape))).c_str());
}

}  // namespace

Array::Array(nb::handle given, Use use, const char* name) : given_(nb::borrow(given)) {
  if (is_plain_array(given) && take(given, use)) return;
  const nb::object converted = helper("plain")(given, use == Use::kWrite, name);
  if (!take(converted[0], use)) throw std::logic_error("an array was not made plain");
  if (nb::cast<bool>(converted[1])) dtype_ = DType::kBFloat16;
}

bool Array::take(nb::handle array, Use use) {
  const int flags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (use == Use::kWrite ? PyBUF_WRITABLE : 0);
  if (PyObject_GetBuffer(array.ptr(), &view_, flags) != 0) {
    PyErr_Clear();
    return false;
  }
  dtype_ = dtype_of(view_);
  if (dtype_ == DType::kByte) PyBuffer_Release(&view_);
  return dtype_ != DType::kByte;
}

Array& Array::operator=(Array&& other) noexcept {
  std::swap(given_, other.given_);
  std::swap(view_, other.view_);
  std::swap(dtype_, other.dtype_);
  return *this;
}

Array Array::result(const Shape& shape, nb::handle out) const {
  Array array(out.is_none() ? helper("empty_like")(given_, shape) : nb::borrow(out), Use::kWrite,
              "out");
  array.require(dtype_, shape, "out");
  return array;
}

void Array::require(DType dtype, const Shape& shape, const char* name) const {
  const Py_ssize_t* own = view_.shape;
  if (dtype == dtype_ && std::equal(shape.begin(), shape.end(), own, own + view_.ndim)) return;
  throw std::invalid_argument(text(name, " must be ", describe(dtype, shape), ", not ",
                                   describe(dtype_, this->shape()), "."));
}

bool Array::overlaps(const Array& other) const {
  const Span own = span(), theirs = other.span();
  return own.data < theirs.data + theirs.bytes && theirs.data < own.data + own.bytes;
}

void Array::separate_from(const Array& other) {
  if (!overlaps(other)) return;
  const DType dtype = dtype_;
  *this = Array(nb::handle(view_.obj).attr("copy")(), Use::kRead, "a");
  dtype_ = dtype;
}

}  // namespace pdc::python
