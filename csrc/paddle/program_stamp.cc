// Tells whether a PIR program has changed, in a hundredth of the time that printing it takes.
#if __has_include("paddle/pir/include/core/operation.h")

#include "core/base/hash.h"
#include "paddle/pir/include/core/block_argument.h"
#include "paddle/pir/include/core/operation.h"

namespace {

// Paddle keeps one copy of each type and attribute for good, so its address stands for its value.
// No two ops ever have the same id.
class ProgramStamp {
 public:
  uint64_t of(const pir::Block& block) {
    for (const pir::Value& argument : block.args()) add_argument(argument);
    for (const auto& named : block.kwargs()) add_argument(named.second);
    for (const pir::Operation& op : block) {
      add(op.id());
      add(op.attributes());
      for (uint32_t i = 0; i < op.num_operands(); ++i) add(op.operand_source(i).impl());
      for (uint32_t i = 0; i < op.num_results(); ++i) add(op.result(i).type().storage());
      for (const pir::Region& region : op) {
        for (const pir::Block& inner : region) of(inner);
      }
    }
    add(block.size());
    return hash_;
  }

 private:
  void add(uint64_t number) { hash_ = pdc::mix(hash_, number); }
  void add(const void* address) { add(reinterpret_cast<uintptr_t>(address)); }
  void add(const pir::AttributeMap& attributes) {
    for (const auto& [name, value] : attributes) {
      add(std::hash<std::string>()(name));
      add(value.storage());
    }
  }
  void add_argument(pir::Value argument) {
    const auto own = argument.dyn_cast<pir::BlockArgument>();
    add(argument.impl());
    add(argument.type().storage());
    add(std::hash<std::string>()(own.keyword()));
    add(own.attributes());
  }

  uint64_t hash_ = 0;
};

}  // namespace

// Of the block that has the op which makes this value.
extern "C" uint64_t pdc_stamp_of_block(pir::detail::ValueImpl* value) {
  return ProgramStamp().of(*pir::Value(value).defining_op()->GetParent());
}

#endif
