#include "core/kernels/descent.h"

#include <cmath>
#include <numeric>

#include "core/kernels/digest.h"
#include "core/kernels/lanes.h"
#include "core/kernels/subnormals.h"

namespace pdc {
namespace {

// With so many passes side by side, this is faster than prefetch_ahead().
[[gnu::always_inline]] inline void prefetch_soon(const void* now) {
  __builtin_prefetch(static_cast<const char*>(now) + 8 * kLineBytes);
}

template <typename T>
struct OneLane : ScalarRoots {
  using Vector = Wide<T>;

  template <typename From>
  static void get(const From* from, Vector& value) {
    value = static_cast<Vector>(*from);
  }
  template <typename To>
  static void put(To* to, const Vector& value) {
    *to = static_cast<To>(value);
  }
};

// In place of Digests.
struct NoWatch {
  struct {
    void add_line(const void*) {}
  } before, after;
};

template <typename T, typename Lanes, Descent::Kind kKind, bool kDecays, typename Watch>
[[gnu::always_inline]] inline void descend_as(const Descent descent, const DescentValues values,
                                              size_t begin, size_t end, Watch& watch) {
  using Kind = Descent::Kind;
  using W = Wide<T>;
  using Vector = typename Lanes::Vector;
  constexpr size_t kLanes = sizeof(Vector) / sizeof(W);
  const DescentIn<W> rule(descent);
  const T* const gradient = reinterpret_cast<const T*>(values.gradient);
  T* const parameter = reinterpret_cast<T*>(values.parameter);
  W* const first = reinterpret_cast<W*>(values.first);
  W* const second = reinterpret_cast<W*>(values.second);
  [[maybe_unused]] W* const master = reinterpret_cast<W*>(values.master);

  const auto step = [&](size_t at) __attribute__((always_inline)) {
    Vector g, p, m{}, v{};
    Lanes::get(gradient + at, g);
    Lanes::get(parameter + at, p);
    if constexpr (sizeof(T) < sizeof(W)) {
      Vector exact, rounded;
      T narrow[kLanes];
      Lanes::get(master + at, exact);
      Lanes::put(narrow, exact);
      Lanes::get(narrow, rounded);
      p = rounded == p ? exact : p;
    }
    if constexpr (kKind != Kind::kSgd) Lanes::get(first + at, m);
    if constexpr (kKind == Kind::kAdam) Lanes::get(second + at, v);
    rule.template step<Lanes>(kKind, kDecays, g, p, m, v);
    if constexpr (kKind != Kind::kSgd) Lanes::put(first + at, m);
    if constexpr (kKind == Kind::kAdam) Lanes::put(second + at, v);
    Lanes::put(parameter + at, p);
    if constexpr (sizeof(T) < sizeof(W)) Lanes::put(master + at, p);
  };
  if constexpr (kLanes == 1) {
    for (size_t at = begin; at < end; ++at) step(at);
  } else {
    Watch own = watch;  // in registers
    // Two vectors are a line of the state. Asking once a vector costs more than it gains.
    for (size_t at = begin; at < end; at += 2 * kLanes) {
      prefetch_soon(gradient + at);
      prefetch_soon(parameter + at);
      if constexpr (kKind != Kind::kSgd) prefetch_soon(first + at);
      if constexpr (kKind == Kind::kAdam) prefetch_soon(second + at);
      if constexpr (sizeof(T) < sizeof(W)) prefetch_soon(master + at);
      own.before.add_line(parameter + at);
      step(at);
      step(at + kLanes);
      own.after.add_line(parameter + at);
    }
    watch = own;
  }
}

// A loop that asks what to do as it goes is half as fast.
template <typename T, typename Lanes, int kNumber = 0, typename Watch>
[[gnu::always_inline]] inline void descend_lanes(const Descent& descent,
                                                 const DescentValues& values, size_t begin,
                                                 size_t end, Watch& watch) {
  constexpr auto kKind = static_cast<Descent::Kind>(kNumber);
  if constexpr (kKind != Descent::Kind::kAdam) {
    if (descent.kind != kKind)
      return descend_lanes<T, Lanes, kNumber + 1>(descent, values, begin, end, watch);
  }
  descent.decays() ? descend_as<T, Lanes, kKind, true>(descent, values, begin, end, watch)
                   : descend_as<T, Lanes, kKind, false>(descent, values, begin, end, watch);
}

// In lanes, which the compiler can vectorise without changing the order of the sums.
template <typename T>
double add_squares(const T* values, size_t count) {
  constexpr size_t kLanes = 16;
  const auto square = [](T value) {
    const double wide = static_cast<Wide<T>>(value);
    return wide * wide;
  };
  double sums[kLanes] = {};
  size_t at = 0;
  for (; at + kLanes <= count; at += kLanes) {
    for (size_t lane = 0; lane < kLanes; ++lane) sums[lane] += square(values[at + lane]);
  }
  for (; at < count; ++at) sums[0] += square(values[at]);
  return std::accumulate(sums, sums + kLanes, 0.0);
}

#if defined(__x86_64__)

template <typename T>
struct Avx2Lanes {
  using Vector = decltype(load(static_cast<T*>(nullptr)));

  template <typename From>
  PDC_AVX2 static void get(const From* from, Vector& values) {
    values = load(from);
  }
  template <typename To>
  PDC_AVX2 static void put(To* to, const Vector& values) {
    store(to, values);
  }
  PDC_AVX2 static void take_root(__m256& values) { values = _mm256_sqrt_ps(values); }
  PDC_AVX2 static void take_root(__m256d& values) { values = _mm256_sqrt_pd(values); }
};

// Returns how many values it has done.
template <typename T, typename Watch>
[[gnu::flatten]] PDC_AVX2 size_t descend_avx2(const Descent& descent, const DescentValues& values,
                                              size_t count, Watch&& watch) {
  count -= count % (kLineBytes / sizeof(Wide<T>));
  descend_lanes<T, Avx2Lanes<T>>(descent, values, 0, count, watch);
  return count;
}

#else

template <typename T, typename Watch>
size_t descend_avx2(const Descent&, const DescentValues&, size_t, Watch&&) {
  return 0;
}

#endif

}  // namespace

void descend_portable(const Descent& descent, const DescentValues& values, size_t begin,
                      size_t end) {
  [[maybe_unused]] const NoSubnormals mode;
  with_float_type(values.dtype, [&](auto type) {
    NoWatch watch;
    descend_lanes<decltype(type), OneLane<decltype(type)>>(descent, values, begin, end, watch);
  });
}

void descend(const Descent& descent, const DescentValues& values, size_t count) {
  [[maybe_unused]] const NoSubnormals mode;
  const size_t done = with_float_type(values.dtype, [&](auto type) {
    return has_avx2() ? descend_avx2<decltype(type)>(descent, values, count, NoWatch()) : 0;
  });
  descend_portable(descent, values, done, count);
}

void descend(const Descent& descent, const DescentValues& values, size_t count, Digests& digests) {
  [[maybe_unused]] const NoSubnormals mode;
  size_t done = 0;
  if (has_avx2() && values.dtype == DType::kFloat32) {
    done = descend_avx2<float>(descent, values, count, digests);
  } else if (has_avx2() && values.dtype == DType::kFloat64) {
    done = descend_avx2<double>(descent, values, count, digests);
  }
  const size_t width = size_of(values.dtype), bytes = (count - done) * width;
  digests.before.add(values.parameter + done * width, bytes);
  descend_portable(descent, values, done, count);
  digests.after.add(values.parameter + done * width, bytes);
}

Descent advance(const DescentKernel::Step& step) {
  Descent descent = step.descent;
  descent.factor = step.factor ? scalar_in(*step.factor) : 1;
  descent.set_rate(scalar_in(*step.rate), step.shrink);
  if (descent.kind != Descent::Kind::kAdam) return descent;
  const double first = scalar_in(step.powers[0]), second = scalar_in(step.powers[1]);
  descent.correct_bias(first, second);
  set_scalar(step.powers[0], first * descent.beta1);
  set_scalar(step.powers[1], second * descent.beta2);
  return descent;
}

double sum_of_squares(DType dtype, const char* values, size_t count) {
  return with_float_type(dtype, [&](auto type) {
    return add_squares(reinterpret_cast<const decltype(type)*>(values), count);
  });
}

}  // namespace pdc
