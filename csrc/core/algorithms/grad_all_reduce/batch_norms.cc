#include "core/algorithms/grad_all_reduce/batch_norms.h"

#include <cmath>

namespace pdc {
namespace {

std::vector<double> values_of(const Tensor& tensor, size_t count) {
  require_declared_size(tensor.count() == count);
  std::vector<double> values(count);
  with_float_type(tensor.dtype, [&](auto type) {
    const auto* const own = tensor.values<decltype(type)>();
    std::transform(own, own + count, values.begin(), [](auto each) { return wide(each); });
  });
  return values;
}

void set_values(const Tensor& tensor, const double* values, size_t count) {
  require_declared_size(tensor.count() == count);
  with_float_type(tensor.dtype, [&](auto type) {
    using T = decltype(type);
    std::transform(values, values + count, tensor.values<T>(),
                   [](double each) { return static_cast<T>(each); });
  });
}

Channels channels_of(const std::vector<int64_t>& shape, bool are_last) {
  const size_t axis = are_last ? shape.size() - 1 : 1;
  Channels channels{1, static_cast<size_t>(shape.at(axis)), 1};
  for (size_t i = 0; i < shape.size(); ++i) {
    if (i != axis) (i < axis ? channels.outer : channels.inner) *= shape[i];
  }
  return channels;
}

}  // namespace

BatchNorms::BatchNorms(HostGroup& host, Steps& steps, const Spec& layers)
    : host_(host), steps_(steps) {
  for (const Spec& each : layers.items()) {
    layers_.push_back(
        {each["momentum"].single(), each["epsilon"].single(), each["has_channels_last"].is_true()});
  }
}

Call BatchNorms::call_for(int layer) const {
  return {Call::Kind::kBatchNorm, DType::kFloat64, -1, layer, Op::kSum, steps_.count()};
}

void BatchNorms::gather_statistics(Layer& layer, const Tensor& x, const Call& call) {
  const auto [outer, channels, inner] = layer.channels;
  // Each replica's count, means and sums of squared deviations. A sum serves to gather them,
  // because a rank that has run out inside join() answers with zeros.
  const size_t stride = 1 + 2 * channels;
  Values all(host_.replicas() * stride);
  double *const count = &all[host_.replica() * stride], *const means = count + 1;
  double* const squares = means + channels;
  if ((*count = layer.channels.values_in_each()) > 0) {
    // Deviations from one of the values are small, however large the mean is.
    Values centres(channels);
    for (size_t c = 0; c < channels; ++c) centres[c] = scalar_in(x.part(c * inner, 1));
    add_up_channels(layer.channels, x, nullptr, centres.data(), means, squares);
    for (size_t c = 0; c < channels; ++c) {
      squares[c] = std::max(squares[c] - means[c] * means[c] / *count, 0.0);
      means[c] = centres[c] + means[c] / *count;
    }
  }
  host_.run(call, Buffer(all.data(), all.size() * sizeof(double)));

  // By the formula of Chan, Golub and LeVeque.
  layer.count = 0;
  layer.mean = layer.variance = Values(channels);
  for (const double* its = all.data(); its < all.data() + all.size(); its += stride) {
    const double before = std::exchange(layer.count, layer.count + its[0]);
    for (size_t c = 0; its[0] > 0 && c < channels; ++c) {
      const double gap = its[1 + c] - layer.mean[c], share = its[0] / layer.count;
      layer.mean[c] += gap * share;
      layer.variance[c] += its[1 + channels + c] + before * share * gap * gap;
    }
  }
  for (double& each : layer.variance) each /= std::max(layer.count, 1.0);
}

void BatchNorms::start(Operands& operands, int number) {
  Layer& layer = layers_.at(number);
  operands.require_plain_layout(0);
  const Tensors given = operands.all();
  layer.channels = channels_of(operands.shape_of(0), layer.has_channels_last);
  const size_t channels = layer.channels.count;
  layer.running_mean = values_of(given[1], channels);
  layer.running_variance = values_of(given[2], channels);
  gather_statistics(layer, given[0], call_for(number));
  set_values(given[1], layer.mean.data(), channels);
  set_values(given[2], layer.variance.data(), channels);
  layer.mean = values_of(given[1], channels);  // as the framework's ops will see it
}

void BatchNorms::finish(Operands& operands, int number) {
  Layer& layer = layers_.at(number);
  const size_t channels = layer.channels.count;
  // Paddle's own op leaves them alone for a single value.
  const double kept = layer.count > 1 ? layer.momentum : 1;
  layer.inverse.resize(channels);
  for (size_t c = 0; c < channels; ++c) {
    layer.running_mean[c] = layer.running_mean[c] * kept + layer.mean[c] * (1 - kept);
    layer.running_variance[c] = layer.running_variance[c] * kept + layer.variance[c] * (1 - kept);
    layer.inverse[c] = 1 / std::sqrt(layer.variance[c] + layer.epsilon);
  }
  const Values* const all[] = {&layer.running_mean, &layer.running_variance, &layer.mean,
                               &layer.inverse};
  const Tensors given = operands.slice(0, std::size(all));
  for (size_t i = 0; i < given.size(); ++i) set_values(given[i], all[i]->data(), channels);
}

void BatchNorms::start_gradient(Operands& operands, int number, bool sends) {
  Layer& layer = layers_.at(number);
  operands.require_plain_layout(1);
  const Tensors given = operands.all();
  require_declared_size(given[0].bytes == given[1].bytes);
  const size_t channels = layer.channels.count;
  layer.scale = given.size() > 2 ? values_of(given[2], channels) : Values(channels, 1);
  Values& own = layer.own_sums = Values(2 * channels);
  add_up_channels(layer.channels, given[0], &given[1], layer.mean.data(), &own[0], &own[channels]);
  for (size_t c = 0; c < channels; ++c) own[channels + c] *= layer.inverse[c];
  if (!sends) return;
  layer.sums = std::make_shared<Values>(own);
  // They travel while the framework's op runs.
  layer.ticket =
      host_.start(call_for(number), Buffer(layer.sums->data(), own.size() * sizeof(double)),
                  layer.sums, Team::Waiting::kSoon);
}

void BatchNorms::finish_gradient(Operands& operands, int number, int present) {
  const Layer& layer = layers_.at(number);
  const size_t channels = layer.channels.count;
  const Values& own = layer.own_sums;
  Tensors given = operands.all();
  for (const auto& [bit, sums] : {std::pair{4, &own[0]}, std::pair{2, &own[channels]}}) {
    if (!(present & bit)) continue;
    set_values(given.back(), sums, channels);
    given.pop_back();
  }
  if (!(present & 1)) return;
  host_.wait(layer.ticket);
  const double count = layer.channels.values_in_each();
  if (count == 0) return;
  // For a single value Paddle's op has only copied the gradient.
  if (count == 1) std::fill_n(given[1].data, given[1].bytes, 0);
  const Values& all = *layer.sums;
  Values offsets(channels), slopes(channels);
  for (size_t c = 0; c < channels; ++c) {
    const double factor = layer.scale[c] * layer.inverse[c];
    const double taken_off = count == 1 ? 0 : own[channels + c] / count;
    offsets[c] = factor * (own[c] / count - all[c] / layer.count);
    slopes[c] = factor * layer.inverse[c] * (taken_off - all[channels + c] / layer.count);
  }
  add_to_channels(layer.channels, given[0], given[1], layer.mean.data(), offsets.data(),
                  slopes.data());
}

}  // namespace pdc
