#include "core/control/interrupt.h"

#include <signal.h>

#include <atomic>

namespace pdc {
namespace {

using Handler = void (*)(int);

std::atomic<Handler> wrapped{nullptr};
std::atomic<Clock::rep> arrival{0};

void on_interrupt(int signal) {
  arrival = Clock::now().time_since_epoch().count();
  wrapped.load()(signal);
}

}  // namespace

void listen_for_interrupts() {
  struct sigaction action{};
  sigaction(SIGINT, nullptr, &action);
  const Handler current = action.sa_handler;
  if ((action.sa_flags & SA_SIGINFO) != 0 || current == SIG_DFL || current == SIG_IGN) return;
  // Only ever wrap one function: a later handler may itself pass the signal on to ours.
  Handler known = nullptr;
  if (!wrapped.compare_exchange_strong(known, current) && known != current) return;
  action.sa_handler = on_interrupt;
  sigaction(SIGINT, &action, nullptr);
}

Clock::time_point last_interrupt() { return Clock::time_point(Clock::duration(arrival.load())); }

}  // namespace pdc
