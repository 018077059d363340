#include "python/session.h"

#include "core/base/error.h"
#include "core/control/process.h"

namespace pdc::python {

void Transfer::settle() {
  const auto finish = wait;  // another thread may settle it meanwhile
  if (!finish) return;
  try {
    nb::gil_scoped_release released;
    finish();
  } catch (const CommunicationError&) {
    failure = std::current_exception();
  }
  has_ended = nullptr;
  wait = nullptr;
  in = {};
  out = {};
  other = {};
}

bool Handle::done() const {
  refuse_in_forked_child();
  return !transfer->has_ended || transfer->has_ended();
}

nb::object Handle::wait() const {
  refuse_in_forked_child();
  transfer->settle();
  if (!transfer->failure) return transfer->result;
  transfer->failure_was_raised = true;
  std::rethrow_exception(transfer->failure);
}

Session::~Session() { abandon(); }

std::shared_ptr<ProcessGroup> Session::group() const {
  refuse_in_forked_child();
  if (!group_) throw CommunicationError("this Communicator has been closed.");
  return group_;
}

nb::object Session::run(Operation operation, Array in, Array out, nb::handle result, bool later,
                        Array other) {
  in.separate_from(out);
  operation.in = in.span();
  operation.out = out.span();
  const std::shared_ptr<ProcessGroup> held = group();
  Communicator& collectives = held->collectives();
  collectives.channel().forget_interrupts();
  const Call call = operation.call;
  if (!later) {
    {
      nb::gil_scoped_release released;
      collectives.wait(collectives.start(call, std::ref(operation), Communicator::Waiting::kSoon));
    }
    return nb::borrow(result);
  }
  const auto transfer = std::make_shared<Transfer>();
  transfer->result = nb::borrow(result);
  transfer->in = std::move(in);
  transfer->out = std::move(out);
  transfer->other = std::move(other);
  const auto ticket = collectives.start(call, std::move(operation), Communicator::Waiting::kLater);
  transfer->has_ended = [held, ticket] { return held->collectives().has_ended(ticket); };
  transfer->wait = [held, ticket] { held->collectives().wait(ticket); };
  return follow(transfer);
}

nb::object Session::post(MessageQueue& queue, int64_t tag, Array array, nb::handle result,
                         bool later) {
  const auto transfer = std::make_shared<Transfer>();
  const auto ended = queue.post(tag, array.dtype(), array.span());
  transfer->result = nb::borrow(result);
  transfer->out = std::move(array);
  transfer->has_ended = [ended] { return ended.wait_for(Seconds(0)) == std::future_status::ready; };
  transfer->wait = [ended, &queue, held = group()] {
    const Channel::Waiter waiter(queue.channel());
    ended.get();
  };
  const nb::object handle = follow(transfer);
  return later ? handle : nb::cast<const Handle&>(handle).wait();
}

nb::object Session::follow(std::shared_ptr<Transfer> transfer) {
  unsettled_.push_back(transfer);
  // Users may drop their handles. Looking only when the list has doubled keeps this linear.
  if (unsettled_.size() > tidy_at_) {
    for (const auto& each : std::vector(unsettled_.begin(), unsettled_.end())) {
      if (each != transfer && each->has_ended && each->has_ended()) each->settle();
    }
    unsettled_.remove_if([](const auto& each) {
      return !each->wait && (!each->failure || each->failure_was_raised);
    });
    tidy_at_ = 2 * unsettled_.size() - 1;
  }
  return nb::cast(Handle{std::move(transfer), nb::find(*this)});
}

std::exception_ptr Session::release() {
  const auto closing = std::move(group_);
  if (is_forked_child()) {
    new auto(closing);  // never destroyed: its threads are not here to be joined
    return nullptr;
  }
  std::exception_ptr unseen;
  for (const auto& transfer : std::exchange(unsettled_, {})) {
    transfer->settle();
    if (!unseen && !transfer->failure_was_raised) unseen = transfer->failure;
  }
  return unseen;
}

void Session::close() {
  if (const auto unseen = release()) std::rethrow_exception(unseen);
}

void Session::abandon() {
  const auto is_under_way = [](const auto& each) { return each->has_ended && !each->has_ended(); };
  if (!is_forked_child() && std::any_of(unsettled_.begin(), unsettled_.end(), is_under_way)) {
    group_->abandon();
  }
  release();
}

}  // namespace pdc::python
