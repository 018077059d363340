#include "core/kernels/channels.h"

#include <numeric>

#include "core/kernels/avx2.h"

namespace pdc {
namespace {

// Sums that do not wait for each other, so that the compiler can vectorise them.
constexpr size_t kChannelLanes = 16;

template <typename T, bool kHasY>
struct AddUpChannels {
  Channels channels;
  const T *x, *y;
  const double* centres;
  double *sums, *products;

  [[gnu::always_inline]] void add(size_t at, double centre, double& sum, double& product) const {
    const double deviation = wide(x[at]) - centre;
    const double value = kHasY ? wide(y[at]) : deviation;
    sum += value;
    product += value * deviation;
  }

  // Where a channel's values lie in short runs, each place in a row has sums of its own.
  [[gnu::always_inline]] void by_columns() const {
    const auto [outer, count, inner] = channels;
    const size_t width = count * inner;
    std::vector<double> columns(3 * width);
    double *const centre = columns.data(), *const sum = centre + width,
                  *const product = sum + width;
    for (size_t c = 0; c < count; ++c) std::fill_n(centre + c * inner, inner, centres[c]);
    for (size_t row = 0; row < outer; ++row) {
      for (size_t i = 0; i < width; ++i) add(row * width + i, centre[i], sum[i], product[i]);
    }
    for (size_t c = 0; c < count; ++c) {
      sums[c] = std::accumulate(sum + c * inner, sum + (c + 1) * inner, 0.0);
      products[c] = std::accumulate(product + c * inner, product + (c + 1) * inner, 0.0);
    }
  }

  [[gnu::always_inline]] void operator()() const {
    const auto [outer, count, inner] = channels;
    if (inner <= kChannelLanes) return by_columns();
    for (size_t c = 0; c < count; ++c) {
      double own[kChannelLanes] = {}, own_products[kChannelLanes] = {};
      const double centre = centres[c];
      for (size_t row = 0; row < outer; ++row) {
        size_t at = (row * count + c) * inner;
        const size_t end = at + inner;
        for (; at + kChannelLanes <= end; at += kChannelLanes) {
#pragma GCC unroll 1  // g++ would unroll it first, and then find nothing to vectorise
          for (size_t k = 0; k < kChannelLanes; ++k) add(at + k, centre, own[k], own_products[k]);
        }
        for (; at < end; ++at) add(at, centre, sums[c], products[c]);
      }
      sums[c] = std::accumulate(own, own + kChannelLanes, sums[c]);
      products[c] = std::accumulate(own_products, own_products + kChannelLanes, products[c]);
    }
  }
};

template <typename T>
struct AddToChannels {
  Channels channels;
  const T* x;
  T* y;
  std::vector<Wide<T>> centres, offsets, slopes;

  [[gnu::always_inline]] void operator()() const {
    const auto [outer, count, inner] = channels;
    const auto add = [this](size_t at, Wide<T> centre, Wide<T> offset, Wide<T> slope) {
      y[at] = static_cast<T>(wide(y[at]) + (offset + slope * (wide(x[at]) - centre)));
    };
    for (size_t row = 0; row < outer; ++row) {
      for (size_t c = 0; inner == 1 && c < count; ++c) {
        add(row * count + c, centres[c], offsets[c], slopes[c]);
      }
      for (size_t c = 0; inner > 1 && c < count; ++c) {
        const Wide<T> centre = centres[c], offset = offsets[c], slope = slopes[c];
        const size_t first = (row * count + c) * inner;
        for (size_t at = first; at < first + inner; ++at) add(at, centre, offset, slope);
      }
    }
  }
};

#if defined(__x86_64__)
template <typename Pass>
PDC_AVX2 void run_with_avx2(const Pass& pass) {
  pass();
}
#endif

template <typename Pass>
void run_pass(const Pass& pass) {
#if defined(__x86_64__)
  if (has_avx2()) return run_with_avx2(pass);
#endif
  pass();
}

}  // namespace

void add_up_channels(Channels channels, const Tensor& x, const Tensor* y, const double* centres,
                     double* sums, double* products) {
  std::fill_n(sums, channels.count, 0);
  std::fill_n(products, channels.count, 0);
  with_float_type(x.dtype, [&](auto type) {
    using T = decltype(type);
    const T* const values = x.values<T>();
    if (!y)
      return run_pass(AddUpChannels<T, false>{channels, values, values, centres, sums, products});
    run_pass(AddUpChannels<T, true>{channels, values, y->values<T>(), centres, sums, products});
  });
}

void add_to_channels(Channels channels, const Tensor& x, const Tensor& y, const double* centres,
                     const double* offsets, const double* slopes) {
  with_float_type(x.dtype, [&](auto type) {
    using T = decltype(type);
    const auto of = [&](const double* all) {
      return std::vector<Wide<T>>(all, all + channels.count);
    };
    run_pass(AddToChannels<T>{channels, x.values<T>(), y.values<T>(), of(centres), of(offsets),
                              of(slopes)});
  });
}

}  // namespace pdc
