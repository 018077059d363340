#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "core/base/tensor.h"
#include "core/swap/chunk_store.h"

namespace pdc {

// The optimizer's state for one rank's part of the parameters, in memory or swapped to a store.
//
// A parameter has up to three variables of state. Each is a tensor of the scope that holds this
// rank's values, unless they are swapped, and then a stamp that says whose they are. So whatever
// a user loads over it can be told for what it is.
class Shard {
 public:
  static constexpr size_t kMaxVariables = 3;

  struct Parameter {
    DType dtype;                         // of its state
    size_t whole;                        // its number of values
    size_t first, count;                 // which of them are this rank's
    std::vector<std::string> variables;  // numbered through, over all parameters
  };
  // Some of this rank's values of a parameter, with where each variable has them.
  struct Stretch {
    size_t parameter, first, count;
    std::array<char*, kMaxVariables> values{};
  };
  // Some of this rank's values of one variable, in the caller's memory.
  struct Piece {
    size_t variable, first;
    Tensor values;
  };
  struct Finding {
    uint64_t history = 0;  // equal on ranks whose state belongs together
    std::string fault;     // empty if this rank can use what it has
  };

  // With `swap`, adds its chunks to that. Call set_to_zeros() next.
  Shard(std::vector<Parameter> parameters, int rank, int ranks, std::shared_ptr<ChunkStore> swap);

  const std::vector<Parameter>& parameters() const { return parameters_; }
  // What the scope's variables are to be.
  const std::vector<Tensor>& variables() const { return variables_; }
  uint64_t history() const { return history_; }
  const Parameter& parameter_of(size_t variable) const {
    return parameters_[places_.at(variable).parameter];
  }

  // Visits all of it in order. `event` is equal on all ranks, and tells this update from others.
  void update(uint64_t event, const std::function<void(const Stretch&)>& visit);
  void set_to_zeros();
  void read(const std::vector<Piece>& pieces) { copy(pieces, ChunkStore::Access::kRead); }
  void write(const std::vector<Piece>& pieces) { copy(pieces, ChunkStore::Access::kUpdate); }

  // These take the tensors that the scope has now.
  bool is_whole(size_t variable, const Tensor& tensor) const;
  Finding examine(const std::vector<Tensor>& tensors) const;
  // Only after examine() has found no fault.
  void adopt(const std::vector<Tensor>& tensors, uint64_t history);

 private:
  struct Stamp;
  struct Place {
    size_t parameter, position;
  };
  struct Run {
    Stretch stretch;
    size_t offset;  // in its chunk
  };

  void fill_chunks();
  using Visit = std::function<void(const Stretch&)>;
  void visit_memory(const Visit& visit) const;
  ChunkStore::Visit visiting(const std::vector<size_t>& chunks, const Visit& visit) const;
  void copy(const std::vector<Piece>& pieces, ChunkStore::Access access);
  static std::optional<Stamp> stamp_on(const Tensor& tensor);
  std::string fault_of(size_t variable, const Tensor& tensor) const;
  void stamp(uint64_t history);

  const std::vector<Parameter> parameters_;
  const int rank_, ranks_;
  const std::shared_ptr<ChunkStore> swap_;
  std::vector<Place> places_;  // by variable
  std::vector<Tensor> variables_;
  std::vector<size_t> chunks_;          // the store's numbers; in memory, all is one chunk
  std::vector<std::vector<Run>> runs_;  // by chunk
  uint64_t history_ = 0;
};

}  // namespace pdc
