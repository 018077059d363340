#include <fcntl.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <poll.h>

#include <algorithm>
#include <future>

#include "core/base/error.h"
#include "core/control/address.h"
#include "core/control/agreement.h"
#include "core/control/handshake.h"
#include "core/control/own_address.h"
#include "core/control/process.h"
#include "python/module.h"

namespace pdc::python {
namespace {

std::string ipv4_address(Channel& channel) {
  const Job& job = channel.job();
  if (job.size() == 1) return "127.0.0.1";
  const std::vector<std::string> own = await_own_addresses(channel);
  const auto found = std::find_if_not(own.begin(), own.end(), is_ipv6);
  if (found == own.end() || is_loopback(*found) != is_loopback(own[0])) {
    throw CommunicationError(text("Paddle's own collectives connect only over IPv4, but ",
                                  job.name(job.rank), " has the address ", own[0],
                                  ". Give the job IPv4 endpoints."));
  }
  return *found;
}

std::string gather_lines(Channel& channel, std::string lines) {
  const Job& job = channel.job();
  if (job.rank > 0) {
    channel.post(0, Channel::kAddress, lines);
    return channel.take(0, Channel::kAddress);
  }
  for (int peer = 1; peer < job.size(); ++peer) lines += channel.take(peer, Channel::kAddress);
  for (int peer = 1; peer < job.size(); ++peer) channel.post(peer, Channel::kAddress, lines);
  return lines;
}

// Returns a line for each rank: its IPv4 address, a space and its note.
std::string rendezvous(int rank, std::vector<std::string> endpoints, std::string job_id,
                       double timeout, std::string fingerprint, std::vector<std::string> entries,
                       const std::string& note) {
  nanobind::gil_scoped_release released;
  Channel::Patience patience;
  patience.timeout = Seconds(timeout);
  Channel channel(control_for({rank, std::move(endpoints), std::move(job_id)}), patience);
  try {
    const Call call{Call::Kind::kTranspile};
    channel.enter(channel.start(call), call);
    require_agreement(channel, {std::move(fingerprint), std::move(entries)});
    const std::string lines = gather_lines(channel, text(ipv4_address(channel), " ", note, "\n"));
    channel.finish();
    return lines;
  } catch (const CommunicationError& error) {
    channel.fail(error.what());
  }
}

// Meets the other ranks. Unlike a job, which a stranger must not be able to end, it gives up soon
// after a handshake has been refused.
void compare_keys(int rank, std::vector<std::string> endpoints, std::string job_id,
                  double timeout) {
  // So that ranks which start a little later are refused too, and can say why.
  constexpr std::chrono::seconds kLingering{3};
  nanobind::gil_scoped_release released;
  const auto control = control_for({rank, std::move(endpoints), std::move(job_id)});
  Channel channel(control, {Seconds(timeout)});
  auto met = std::async(std::launch::async, [&] {
    const Call call{Call::Kind::kOpen};
    channel.enter(channel.start(call), call);
    require_agreement(channel, {"the doctor", {"the doctor"}});
    channel.finish();
  });
  for (auto untroubled = Clock::now(); met.wait_for(kTick) != std::future_status::ready;) {
    const std::string refusal = control->refusal();
    if (refusal.empty()) untroubled = Clock::now();
    if (Clock::now() - untroubled > kLingering) channel.record_failure(refusal);
  }
  met.get();
}

// Either end of a handshake, on a connected socket that does not block. Returns false if the other
// end has closed or is silent, and throws if it has another key.
bool prove_key(int socket, bool is_caller, std::string secret, std::string origin,
               const std::string& purpose, const std::string& other, double seconds) {
  nanobind::gil_scoped_release released;
  const Key key(std::move(secret), std::move(origin));
  Fd own([&] { return fcntl(socket, F_DUPFD_CLOEXEC, 0); });
  Handshake handshake =
      is_caller ? Handshake::call(key, purpose, std::move(own), SocketAddress::of_peer(socket))
                : Handshake::answer(key, purpose, std::move(own));
  Link& link = handshake.link();
  for (const auto start = Clock::now(); Clock::now() - start < Seconds(seconds);) {
    const Handshake::State state = handshake.advance({Message::Type::kHello});
    if (state == Handshake::State::kOtherKey || state == Handshake::State::kRelayed) {
      throw CommunicationError(explain_refusal(state, other, key));
    }
    const bool is_proven = state == Handshake::State::kProven;
    if (is_proven && (is_caller ? !link.has_unsent() : link.receive(0).has_value())) return true;
    if (state == Handshake::State::kBroken || link.broken()) break;
    pollfd readable{socket, POLLIN, 0};
    poll(&readable, 1, 50);
  }
  return false;
}

}  // namespace

void define_rendezvous(nanobind::module_& module) {
  module.def("rendezvous", &rendezvous);
  module.def("compare_keys", &compare_keys);
  module.def("prove_key", &prove_key);
}

}  // namespace pdc::python
