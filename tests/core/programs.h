// A replica, driven as the ops of a program would.
#pragma once

#include "core/replica/replica.h"
#include "teams.h"

using Fields = pdc::Spec::Record;
using pdc::Tensors;

// Of two fields with one name, the first counts.
inline Fields operator|(Fields first, const Fields& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// Buckets of so many parameters.
inline Fields with_buckets(const std::vector<size_t>& sizes, DType dtype = DType::kFloat32) {
  pdc::Spec::List buckets;
  for (const size_t size : sizes) {
    buckets.push_back(Fields{{"dtype", name_of(dtype)}, {"parameters", pdc::Spec::List(size)}});
  }
  return {{"buckets", buckets}};
}

inline Fields watching(const pdc::Spec::List& names, int trained = 0) {
  return {{"watched", names}, {"trained", trained}, {"min_ranks", {}}};
}

inline Fields local_sgd(int k_steps, int begin_step, pdc::OuterOptimizer outer) {
  return {{"algorithm", "local_sgd"},
          {"k_steps", k_steps},
          {"begin_step", begin_step},
          {"outer_lr", outer.rate},
          {"outer_momentum", outer.momentum}};
}

class Program {
 public:
  Program(const pdc::HostGroup& host, const Fields& spec,
          const pdc::DeviceFactory& make_device = pdc::make_cpu_device)
      : replica(host, spec | defaults(), make_device) {}

  void run(const std::string& op, const Tensors& tensors, int64_t number = 0) {
    Given operands(tensors);
    replica.algorithm().run(op, operands, {number});
  }
  void begin_step(const Tensors& watched = {}) { run("begin_step", watched); }
  void start(int bucket, const Tensors& gradients) { run("all_reduce_start", gradients, bucket); }
  void wait(int bucket) { run("all_reduce_wait", {}, bucket); }
  void end_step(const Tensors& watched = {}) { run("end_step", watched); }

  pdc::Replica replica;

 private:
  struct Given : pdc::Operands {
    explicit Given(const Tensors& tensors) : tensors(tensors) {}
    size_t size() const override { return tensors.size(); }
    Tensors slice(size_t begin, size_t end) const override {
      return {tensors.begin() + begin, tensors.begin() + end};
    }
    const Tensors& tensors;
  };

  static Fields defaults() {
    return Fields{{"algorithm", "grad_all_reduce"},
                  {"accumulate_steps", 1},
                  {"adds_up", false},
                  {"tables", pdc::Spec::List()},
                  {"weighting", Fields{{"source", "none"}, {"number", 1}, {"crosses", false}}},
                  {"batch_norms", pdc::Spec::List()},
                  {"packing", pdc::Spec()}} |
           watching({}) | with_buckets({1});
  }
};
