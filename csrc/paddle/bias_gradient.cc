// In place of Paddle's sum for a bias's gradient, which walks down one column at a time.
#include "core/kernels/channels.h"
#include "op_tools.h"
#include "paddle/phi/api/include/api.h"

namespace {

// `axis` is that of the bias's values in `given`.
std::vector<paddle::Tensor> bias_gradient(const paddle::Tensor& given, const paddle::Tensor& bias,
                                          int axis) {
  return {pdc::reporting([&] {
    const std::vector<int64_t> shape = given.shape();
    pdc::require_declared_size(shape.at(axis) == bias.numel());
    pdc::Channels channels{1, size_t(shape[axis]), 1};
    for (int at = 0; at < int(shape.size()); ++at) {
      if (at != axis) (at < axis ? channels.outer : channels.inner) *= shape[at];
    }
    const size_t count = channels.count;
    std::vector<double> all(3 * count);  // the sums, the squares, and zeros to centre them on
    pdc::add_up_channels(channels, pdc::core_tensor(given), nullptr, &all[2 * count], &all[0],
                         &all[count]);
    const paddle::Tensor made = paddle::experimental::empty(bias.shape(), phi::DataType::FLOAT32);
    std::copy_n(all.begin(), count, pdc::core_tensor(made).values<float>());
    return made;
  })};
}

pdc::Shapes shape_of_bias(const std::vector<int64_t>&, const std::vector<int64_t>& bias) {
  return {bias};
}

}  // namespace

PD_BUILD_OP(pdc_bias_sum)
    .Inputs({"Given", "Bias"})
    .Outputs({"Out"})
    .Attrs({"axis: int"})
    .SetKernelFn(PD_KERNEL(bias_gradient))
    .SetInferShapeFn(PD_INFER_SHAPE(shape_of_bias))
    .SetInferDtypeFn(pdc::of_type<phi::DataType::FLOAT32>);
