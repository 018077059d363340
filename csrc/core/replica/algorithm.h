#pragma once

#include <array>
#include <unordered_map>

#include "core/base/spec.h"
#include "core/base/table.h"
#include "core/replica/drift.h"
#include "core/replica/operands.h"
#include "core/replica/rounds.h"
#include "core/replica/steps.h"

namespace pdc {

class Replica;

// Carries out the ops of one rewriter, for one replica. Ops run one at a time, in program order.
// This base has those that any plan may use, which transpiler/rewrite/emitter.py declares.
class Algorithm {
 public:
  using Numbers = std::array<int64_t, 2>;  // an op's attributes

  Algorithm(Replica& replica, const Spec& spec);
  virtual ~Algorithm() = default;

  void run(const std::string& op, Operands& operands, Numbers numbers = {});
  // Whether this run updates; with `by_optimizer`, through the optimizer's own ops.
  virtual bool update_is_due(bool /*by_optimizer*/) { return true; }
  // For a fused update: returns when the first of these bytes have their mean, with their number.
  // That is all of them, or whole cache lines.
  virtual size_t await(const char* /*gradient*/, size_t bytes) { return bytes; }
  // The script is about to write to a parameter, between two steps.
  virtual void expect_changes() {}
  // For a checkpoint: the bytes of a bucket's gradients that are partly accumulated. After the last
  // bucket come their weights.
  virtual std::string sums(int /*bucket*/) { return {}; }
  // After a checkpoint has been loaded into the scope. `sums` has all of those, or none.
  virtual void resume(const std::vector<std::string_view>& /*sums*/) {
    if (compressor_) compressor_->forget_steps();
  }

 protected:
  // Lets a method carry out an op. After the operands it takes the op's numbers, if any.
  template <typename Self, typename... Arguments>
  void serve(const std::string& op, void (Self::*method)(Operands&, Arguments...)) {
    serve(op, static_cast<Self&>(*this), method);
  }
  // The same for a method of one of the algorithm's members.
  template <typename Part, typename... Arguments>
  void serve(const std::string& op, Part& part, void (Part::*method)(Operands&, Arguments...)) {
    serve(op, &part, method, std::index_sequence_for<Arguments...>());
  }

  // Between steps, from a replica.
  void broadcast_from(int root, const Tensors& variables);
  // After Join::serve(). All ranks take the count of steps and the variables of the last to end.
  void leave_join(const Tensors& variables);
  // `rows` alternates between an embedding's ids and their gradients, as the operands do. Unless it
  // is -1, `extra_row` is added twice, with zeros.
  static void replace_rows(Operands& operands, Tensors rows, int64_t extra_row);

  HostGroup& host_;
  Device& device_;
  Group& group_;
  Steps& steps_;
  DriftCheck& drift_;
  Join& join_;
  Rounds& rounds_;
  std::unique_ptr<Compressor> compressor_;  // if the plan has a codec

 private:
  template <typename Self, typename... Arguments, size_t... kAt>
  void serve(const std::string& op, Self* self, void (Self::*method)(Operands&, Arguments...),
             std::index_sequence<kAt...>) {
    ops_[op] = [self, method](Operands& operands, [[maybe_unused]] const Numbers& numbers) {
      (self->*method)(operands, static_cast<Arguments>(numbers[kAt])...);
    };
  }

  void broadcast(Operands& variables, int root_rank);
  void average(Operands& variables);
  void keep_codec_state(Operands& kept);
  void pad_rows(Operands& rows, int64_t extra_row) { replace_rows(rows, rows.all(), extra_row); }
  void only_order(Operands&) {}

  Compressor::Setup codecs_{};
  std::unordered_map<std::string, std::function<void(Operands&, const Numbers&)>> ops_;
};

Table<std::function<std::unique_ptr<Algorithm>(Replica&, const Spec&)>>& algorithms();

// Adds one to the table, under the name that its spec gives as `algorithm`.
template <typename Kind>
bool add_algorithm(const std::string& name) {
  return algorithms().add(name, [](Replica& replica, const Spec& spec) {
    return std::make_unique<Kind>(replica, spec);
  });
}

}  // namespace pdc
