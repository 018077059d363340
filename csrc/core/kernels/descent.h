// An optimizer's whole update of some values, in one pass over memory.
#pragma once

#include <cmath>
#include <cstddef>

#include "core/base/tensor.h"

namespace pdc {

struct Digests;

// With gradient g and parameter p:
//   g = factor * g + l2 * p + l1 * sign(p)
//   kSgd:       p -= rate * g
//   kMomentum:  first = beta1 * first + g; p -= rate * first
//   kNesterov:  first = beta1 * first + g; p -= rate * (g + beta1 * first)
//   kAdam:      first = beta1 * first + (1 - beta1) * g
//               second = beta2 * second + (1 - beta2) * g * g
//               p = kept * p - rate * first / (sqrt(second) + epsilon)
struct Descent {
  enum class Kind { kSgd, kMomentum, kNesterov, kAdam };

  Kind kind;
  double factor, l1, l2, beta1, beta2, epsilon, kept, rate;

  PDC_SHARED size_t moments() const { return kind == Kind::kAdam ? 2 : kind != Kind::kSgd; }
  PDC_SHARED bool decays() const { return l1 != 0 || l2 != 0; }

  // Fills in what changes from step to step. `shrink` is AdamW's decay.
  PDC_SHARED void set_rate(double learning_rate, double shrink) {
    rate = learning_rate;
    kept = 1 - rate * shrink;
  }
  // For Adam, after that. It takes the powers of the two betas.
  PDC_SHARED void correct_bias(double first_power, double second_power) {
    rate *= std::sqrt(1 - second_power) / (1 - first_power);
    epsilon *= std::sqrt(1 - second_power);
  }
};

// A descent in the type W. The same text serves scalars and vectors of W, so they round alike.
// Vectors go by reference, because these functions are not themselves compiled for AVX2.
template <typename W>
struct DescentIn {
  W factor, l1, l2, beta1, beta2, epsilon, kept, rate;

  PDC_SHARED explicit DescentIn(const Descent& of)
      : factor(of.factor),
        l1(of.l1),
        l2(of.l2),
        beta1(of.beta1),
        beta2(of.beta2),
        epsilon(of.epsilon),
        kept(of.kept),
        rate(of.rate) {}

  // Changes the parameter and the moments that `kind` has, and uses up the gradient.
  template <typename Roots, typename Vector>
  [[gnu::always_inline]] PDC_SHARED void step(Descent::Kind kind, bool decays, Vector& g, Vector& p,
                                              Vector& first, Vector& second) const {
    const Vector zero{};
    g *= factor;
    if (decays) g += l2 * p + (p > zero ? zero + l1 : p < zero ? zero - l1 : zero);
    if (kind == Descent::Kind::kAdam) {
      first = beta1 * first + (1 - beta1) * g;
      Vector root = second = beta2 * second + (1 - beta2) * (g * g);
      Roots::take_root(root);
      g = first / (root + epsilon);
      p *= kept;
    } else if (kind != Descent::Kind::kSgd) {
      first = beta1 * first + g;
      g = kind == Descent::Kind::kNesterov ? g + beta1 * first : first;
    }
    p -= rate * g;
  }
};

struct ScalarRoots {
  template <typename W>
  PDC_SHARED static void take_root(W& value) {
    value = std::sqrt(value);
  }
};

struct DescentValues {
  DType dtype;  // of the gradient and the parameter; the rest are of its Wide type
  const char* gradient;
  char* parameter;
  char *first, *second;
  // Only half floats have one. A value of it counts for as long as it rounds to the parameter's,
  // so weights that the user sets at any time are where training goes on from.
  char* master;
};

// One step of an optimizer on a device, for many parameters.
class DescentKernel {
 public:
  struct Step {
    size_t parameter;
    Descent descent;  // without what changes from step to step
    double shrink;
    const Tensor *rate, *factor;  // the second may be null
    const Tensor* powers;         // with Adam, those of the two betas
  };

  virtual ~DescentKernel() = default;

  // Reads the scalars, and advances the powers.
  virtual void begin(const std::vector<Step>& steps) = 0;
  // Some values of one parameter. Their update may be put off until launch().
  virtual void add(size_t parameter, const DescentValues& values, size_t count) = 0;
  virtual void launch() {}
};

// For scalars in the host's memory: reads them, and advances the powers.
Descent advance(const DescentKernel::Step& step);

// Runs the best kernel that this processor has. All kernels give the same bits.
void descend(const Descent& descent, const DescentValues& values, size_t count);
// The same, and adds the parameter's values to both.
void descend(const Descent& descent, const DescentValues& values, size_t count, Digests& digests);
// Works on the values from `begin` up to `end`.
void descend_portable(const Descent& descent, const DescentValues& values, size_t begin,
                      size_t end);

double sum_of_squares(DType dtype, const char* values, size_t count);

}  // namespace pdc
