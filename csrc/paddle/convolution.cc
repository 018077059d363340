// In place of Paddle's float32 conv2d and its gradient, which take one image at a time.
#ifdef PDC_HAS_ONEDNN

#include <array>
#include <map>

#include "onednn.h"
#include "op_tools.h"
#include "paddle/phi/api/include/api.h"

namespace pdc::onednn {
namespace {

using Shape = std::vector<int64_t>;

// As transpiler/ir/convolution.py lists it.
struct Geometry {
  // Of x, w and y, the one that is made. In the backward pass, it and y stand for their gradients.
  int made;
  int strides[2], dilations[2], paddings[2][2], groups, pads_to_same, has_channels_last;

  static Geometry from(const std::vector<int>& numbers) {
    Geometry geometry;
    std::memcpy(&geometry, numbers.data(), sizeof geometry);
    return geometry;
  }
};
constexpr int kX = 0, kW = 1, kY = 2;

struct Window {
  int64_t strides[2], gaps[2], before[2], after[2];
  Shape y;

  // Sizes may be -1 while the program is built.
  Window(const Geometry& of, const Shape& x, const Shape& w) : y(x) {
    y.at(of.has_channels_last ? 3 : 1) = w.at(0);
    for (int axis = 0; axis < 2; ++axis) {
      int64_t& size = y.at(axis + (of.has_channels_last ? 1 : 2));
      const int64_t stride = strides[axis] = of.strides[axis];
      gaps[axis] = of.pads_to_same ? 0 : of.dilations[axis] - 1;
      const int64_t reach = (w.at(axis + 2) - 1) * (gaps[axis] + 1) + 1;
      const int64_t lack = std::max<int64_t>((size - 1) / stride * stride + reach - size, 0);
      before[axis] = of.pads_to_same ? lack / 2 : of.paddings[axis][0];
      after[axis] = of.pads_to_same ? lack - lack / 2 : of.paddings[axis][1];
      const int64_t room = size + before[axis] + after[axis] - reach;
      // Paddle rounds towards zero, so a filter may overhang the image by less than a stride.
      if (room < 0) after[axis] -= room;
      size = size < 0 || w[axis + 2] < 0 || room <= -stride ? -1 : room / stride + 1;
    }
  }
};

// One pass of a convolution, for tensors of one shape. Their layouts are changed on the way.
class Pass {
 public:
  Pass(Handle engine, const Geometry& of, const Window& window, const std::array<Shape, 3>& shapes)
      : engine_(engine), made_(of.made) {
    check(dnnl_primitive_attr_set_scratchpad_mode(options_.get(), kCallersScratchpad));
    Owned any[3];
    for (int i : {kX, kW, kY}) {
      Shape sizes = shapes[i];
      if (i == kW && of.groups > 1) sizes[0] /= of.groups, sizes.insert(sizes.begin(), of.groups);
      Shape steps(sizes.size(), 1);
      for (size_t at = sizes.size() - 1; at > 0; --at) steps[at - 1] = steps[at] * sizes[at];
      if (i != kW && of.has_channels_last) {
        for (Shape* each : {&sizes, &steps})
          std::rotate(&(*each)[1], &(*each)[3], each->data() + 4);
      }
      plain_[i] = make(dnnl_memory_desc_create_with_strides, dnnl_memory_desc_destroy, sizes.size(),
                       sizes.data(), kFloat32, steps.data());
      any[i] = make(dnnl_memory_desc_create_with_tag, dnnl_memory_desc_destroy, sizes.size(),
                    sizes.data(), kFloat32, kAnyLayout);
    }
    main_ = primitive(describe(window, any[kX].get(), any[kW].get(), any[kY].get()));
    for (int i : {kX, kW, kY}) {
      Handle from = plain_[i].get(), to = main_.layout(role(i));
      if (dnnl_memory_desc_equal(from, to)) continue;
      if (i == made_) std::swap(from, to);
      reorders_[i] = primitive(make(dnnl_reorder_primitive_desc_create, dnnl_primitive_desc_destroy,
                                    from, engine_, to, engine_, options_.get()));
    }
  }

  void run(Handle stream, const std::array<void*, 3>& data) const {
    Memory plain[3], own[3];
    for (int i : {kX, kW, kY}) {
      plain[i] = over(plain_[i].get(), data[i]);
      own[i] = reorders_[i].code ? fresh(main_.layout(role(i))) : plain[i];
    }
    const auto reorder = [&](int i, const Memory& from, const Memory& to) {
      if (!reorders_[i].code) return;
      execute(stream, reorders_[i], {{kSource, from.handle.get()}, {kResult, to.handle.get()}});
    };
    std::vector<Argument> arguments;
    for (int i : {kX, kW, kY}) {
      if (i != made_) reorder(i, plain[i], own[i]);
      arguments.push_back({role(i), own[i].handle.get()});
    }
    execute(stream, main_, arguments);
    reorder(made_, own[made_], plain[made_]);
  }

 private:
  struct Primitive {
    Owned description, code;
    Handle layout(int role) const {
      return dnnl_primitive_desc_query_md(description.get(), kLayoutOfArgument, role);
    }
  };
  struct Memory {
    Owned handle, storage;
  };

  static Primitive primitive(const Owned& description) {
    return {description, make(dnnl_primitive_create, dnnl_primitive_destroy, description.get())};
  }

  Owned describe(const Window& window, Handle x, Handle w, Handle y) const {
    const auto& [strides, gaps, before, after, _] = window;
    const auto destroy = dnnl_primitive_desc_destroy;
    const Owned forward =
        make(dnnl_convolution_forward_primitive_desc_create, destroy, engine_, kTraining, kDirect,
             x, w, nullptr, y, strides, gaps, before, after, options_.get());
    if (made_ == kY) return forward;
    if (made_ == kX) {
      return make(dnnl_convolution_backward_data_primitive_desc_create, destroy, engine_, kDirect,
                  x, w, y, strides, gaps, before, after, forward.get(), options_.get());
    }
    return make(dnnl_convolution_backward_weights_primitive_desc_create, destroy, engine_, kDirect,
                x, w, nullptr, y, strides, gaps, before, after, forward.get(), options_.get());
  }

  int role(int i) const {
    const bool is_gradient = made_ != kY && (i == made_ || i == kY);
    return std::array{kSource, kWeights, kResult}[i] + (is_gradient ? kGradientOf : 0);
  }

  Memory over(Handle layout, void* data) const {
    return {make(dnnl_memory_create, dnnl_memory_destroy, layout, engine_, data), nullptr};
  }

  Memory fresh(Handle layout) const {
    constexpr size_t kAlignment = 4096;
    const Tensor storage = new_tensor(dnnl_memory_desc_get_size(layout) + kAlignment, DType::kByte);
    char* const data = storage.data + -reinterpret_cast<uintptr_t>(storage.data) % kAlignment;
    return {over(layout, data).handle, storage.owner};
  }

  void execute(Handle stream, const Primitive& primitive, std::vector<Argument> arguments) const {
    const Memory scratch = fresh(primitive.layout(kScratchpad));
    arguments.push_back({kScratchpad, scratch.handle.get()});
    check(dnnl_primitive_execute(primitive.code.get(), stream, arguments.size(), arguments.data()));
  }

  Handle engine_;
  int made_;
  Owned options_ = make(dnnl_primitive_attr_create, dnnl_primitive_attr_destroy);
  Owned plain_[3];
  Primitive main_, reorders_[3];
};

// What one thread has prepared.
struct Passes {
  static constexpr size_t kMost = 1024;

  Owned engine = make(dnnl_engine_create, dnnl_engine_destroy, kCpu, 0);
  Owned stream = make(dnnl_stream_create, dnnl_stream_destroy, engine.get(), kInOrder);
  std::map<std::tuple<std::vector<int>, Shape, Shape>, Pass> known;
};

std::vector<paddle::Tensor> convolve(const paddle::Tensor& x, const paddle::Tensor& w,
                                     const paddle::Tensor& y, const std::vector<int>& numbers) {
  return {reporting([&] {
    const Geometry of = Geometry::from(numbers);
    const Shape x_shape = x.shape(), w_shape = w.shape();
    const bool fits = x_shape.size() == 4 && w_shape.size() == 4 && w_shape[0] % of.groups == 0 &&
                      x_shape[of.has_channels_last ? 3 : 1] == w_shape[1] * of.groups &&
                      x.dtype() == phi::DataType::FLOAT32 && w.dtype() == x.dtype();
    const auto refuse = [&] {
      throw std::invalid_argument(text("conv2d cannot apply a filter of ", w.dtype(), " [",
                                       w.dims(), "] to an input of ", x.dtype(), " [", x.dims(),
                                       "]. Check the feed's shape and dtype."));
    };
    if (!fits) refuse();
    const Window window(of, x_shape, w_shape);
    if (std::count(window.y.begin(), window.y.end(), -1)) refuse();
    if (of.made != kY && (y.shape() != window.y || y.dtype() != x.dtype())) refuse();

    const std::array<Shape, 3> shapes{x_shape, w_shape, window.y};
    std::array<paddle::Tensor, 3> all{x, w, y};
    const paddle::Tensor made = all[of.made] =
        paddle::experimental::empty(shapes[of.made], x.dtype());
    const Tensor views[] = {core_tensor(all[kX]), core_tensor(all[kW]), core_tensor(all[kY])};
    if (std::any_of(views, views + 3, [](const Tensor& each) { return each.bytes == 0; })) {
      std::fill_n(views[of.made].data, views[of.made].bytes, 0);
      return made;
    }
    thread_local Passes passes;
    if (passes.known.size() >= Passes::kMost) passes.known.clear();
    const auto [pass, _] = passes.known.try_emplace({numbers, x_shape, w_shape},
                                                    passes.engine.get(), of, window, shapes);
    pass->second.run(passes.stream.get(), {views[kX].data, views[kW].data, views[kY].data});
    return made;
  })};
}

Shapes convolved_shape(const Shape& x, const Shape& w, const Shape&,
                       const std::vector<int>& numbers) {
  const Geometry of = Geometry::from(numbers);
  const bool is_known = of.made == kY && x.size() == 4 && w.size() == 4;
  return {is_known ? Window(of, x, w).y : of.made == kW ? w : x};
}

}  // namespace
}  // namespace pdc::onednn

PD_BUILD_OP(pdc_convolution)
    .Inputs({"X", "W", "Y"})
    .Outputs({"Out"})
    .Attrs({"geometry: std::vector<int>"})
    .SetKernelFn(PD_KERNEL(pdc::onednn::convolve))
    .SetInferShapeFn(PD_INFER_SHAPE(pdc::onednn::convolved_shape))
    .SetInferDtypeFn(pdc::of_type<phi::DataType::FLOAT32>);

#endif
