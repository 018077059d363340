#pragma once

#include <any>
#include <memory>
#include <string>
#include <vector>

#include "core/collectives/communicator.h"
#include "core/training/accumulator.h"
#include "core/training/drift.h"

namespace pdc {

// What the ops of one transpiled program share in one scope. Each op is one method. A step is
// begin_step(), a start() and a wait() for each bucket, and end_step(), kept in order by a token.
class Replica {
 public:
  struct Options {
    Communicator::Options communicator;
    int buckets = 0;
    int accumulate_steps = 1;
    std::vector<std::string> watched;  // the variables that begin_step() is given
    size_t trained = 0;                // how many of those, from the first, the optimizer writes
  };

  Replica(std::shared_ptr<Control> control, const Options& options);

  void broadcast(const std::vector<Tensor>& variables, int root);
  void begin_step(const std::vector<Tensor>& watched);
  void start(int bucket, std::vector<Tensor> gradients);
  void wait(int bucket);
  void end_step() { step_is_open_ = false; }
  // Between steps: if the last one never ended, fails the communicator on all ranks.
  void report_abandoned_step();
  // Whether this step averages and updates, or only accumulates.
  bool update_is_due() const { return step_ % accumulate_steps_ == 0; }

  // For the ops' own use. It lives as long as the replica.
  std::any attachment;

 private:
  struct Bucket {
    Accumulator accumulator;
    Communicator::Ticket ticket = 0;
  };

  void require_no_open_step();

  Communicator communicator_;
  DriftCheck drift_;
  const int accumulate_steps_;
  std::vector<Bucket> buckets_;
  uint64_t step_ = 0;
  bool step_is_open_ = false;
};

}  // namespace pdc
