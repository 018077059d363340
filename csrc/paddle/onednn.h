// What we call of the oneDNN 3 in Paddle's wheel, whose headers the wheel lacks.
#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>

#include "core/base/error.h"

namespace pdc::onednn {

using Handle = void*;
using Sizes = const int64_t*;

constexpr int kCpu = 1, kInOrder = 1, kFloat32 = 3, kAnyLayout = 1;
constexpr int kTraining = 64, kDirect = 1, kLayoutOfArgument = 255, kCallersScratchpad = 1;
constexpr int kSource = 1, kResult = 17, kWeights = 33, kScratchpad = 80;
constexpr int kGradientOf = 128;  // added to one of the first three

struct Argument {
  int role;
  Handle memory;
};

extern "C" {
int dnnl_engine_create(Handle*, int kind, size_t index);
int dnnl_engine_destroy(Handle);
int dnnl_stream_create(Handle*, Handle engine, unsigned flags);
int dnnl_stream_destroy(Handle);
int dnnl_memory_desc_create_with_strides(Handle*, int axes, Sizes, int type, Sizes);
int dnnl_memory_desc_create_with_tag(Handle*, int axes, Sizes, int type, int tag);
int dnnl_memory_desc_equal(Handle, Handle);
size_t dnnl_memory_desc_get_size(Handle);
int dnnl_memory_desc_destroy(Handle);
int dnnl_memory_create(Handle*, Handle layout, Handle engine, void* data);
int dnnl_memory_destroy(Handle);
int dnnl_primitive_attr_create(Handle*);
int dnnl_primitive_attr_set_scratchpad_mode(Handle, int mode);
int dnnl_primitive_attr_destroy(Handle);
int dnnl_reorder_primitive_desc_create(Handle*, Handle from, Handle engine, Handle to,
                                       Handle to_engine, Handle options);
int dnnl_convolution_forward_primitive_desc_create(Handle*, Handle engine, int use, int method,
                                                   Handle x, Handle w, Handle bias, Handle y,
                                                   Sizes strides, Sizes gaps, Sizes before,
                                                   Sizes after, Handle options);
int dnnl_convolution_backward_data_primitive_desc_create(Handle*, Handle engine, int method,
                                                         Handle x, Handle w, Handle y,
                                                         Sizes strides, Sizes gaps, Sizes before,
                                                         Sizes after, Handle forward,
                                                         Handle options);
int dnnl_convolution_backward_weights_primitive_desc_create(Handle*, Handle engine, int method,
                                                            Handle x, Handle w, Handle bias,
                                                            Handle y, Sizes strides, Sizes gaps,
                                                            Sizes before, Sizes after,
                                                            Handle forward, Handle options);
Handle dnnl_primitive_desc_query_md(Handle, int question, int index);
int dnnl_primitive_desc_destroy(Handle);
int dnnl_primitive_create(Handle*, Handle description);
int dnnl_primitive_execute(Handle, Handle stream, int count, const Argument*);
int dnnl_primitive_destroy(Handle);
}

inline void check(int status) {
  if (status == 0) return;
  throw std::runtime_error(text("oneDNN has failed with status ", status,
                                ". Set PADDLE_COLLECTIVE_TUNE=0 to use Paddle's own convolution."));
}

using Owned = std::shared_ptr<void>;

template <typename Create, typename... Arguments>
Owned make(Create create, int (*destroy)(Handle), Arguments... arguments) {
  Handle made = nullptr;
  check(create(&made, arguments...));
  return {made, destroy};
}

}  // namespace pdc::onednn
