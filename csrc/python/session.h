#pragma once

#include <list>

#include "core/process_group/operations.h"
#include "core/process_group/process_group.h"
#include "python/array.h"

namespace pdc::python {

// Work that goes on while Python does. It keeps the arrays alive until it has ended.
struct Transfer {
  std::function<bool()> has_ended;  // both are empty once it is settled
  std::function<void()> wait;
  Array in, out, other;
  nb::object result;
  std::exception_ptr failure;
  bool failure_was_raised = false;

  void settle();
};

struct Handle {
  std::shared_ptr<Transfer> transfer;
  nb::object session;  // dropping that would abandon the transfer

  bool done() const;
  nb::object wait() const;
};

// A ProcessGroup as Python holds it. Its methods need the GIL, and release it while they wait.
class Session {
 public:
  explicit Session(std::shared_ptr<ProcessGroup> group) : group_(std::move(group)) {}
  Session(const Session&) = delete;
  ~Session();

  // Throws if it has been closed.
  std::shared_ptr<ProcessGroup> group() const;

  // Each returns `result`, or a Handle for it. `other` is only kept alive.
  nb::object run(Operation operation, Array in, Array out, nb::handle result, bool later,
                 Array other = {});
  nb::object post(MessageQueue& queue, int64_t tag, Array array, nb::handle result, bool later);

  // Waits for the transfers under way, and raises a failure that nobody has seen.
  void close();
  // Ends them with an error instead.
  void abandon();

 private:
  nb::object follow(std::shared_ptr<Transfer> transfer);
  std::exception_ptr release();

  std::shared_ptr<ProcessGroup> group_;
  std::list<std::shared_ptr<Transfer>> unsettled_;
  size_t tidy_at_ = 0;
};

}  // namespace pdc::python
