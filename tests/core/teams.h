// Replicas as threads, in teams.
#pragma once

#include "core/base/tensor.h"
#include "core/collectives/host_group.h"
#include "ranks.h"

using pdc::Call;
using pdc::DType;

struct Layout {
  std::vector<int> host_of;
  int threads;
};
inline const Layout kTeamLayouts[] = {{{0}, 2}, {{0}, 3}, {{0, 0}, 1}, {{0, 0}, 2}, {{0, 1, 1}, 2}};

// Runs body(host) on every thread of every rank. Returns each one's CommunicationError.
template <typename Body>
std::vector<std::string> on_every_replica(const Layout& layout, Body body, double timeout = 60) {
  Ranks ranks(layout.host_of);
  ranks.options.patience.timeout = pdc::Seconds(timeout);
  std::vector<std::shared_future<std::shared_ptr<pdc::Team>>> teams;
  std::vector<std::future<std::string>> threads;
  for (const auto& control : ranks.controls) {
    teams.push_back(std::async(std::launch::async, [&] {
      return std::make_shared<pdc::Team>(control, ranks.options, layout.threads);
    }));
    for (int thread = 0; thread < layout.threads; ++thread) {
      threads.push_back(std::async(std::launch::async, [&, team = teams.back(), thread] {
        try {
          pdc::HostGroup host(team.get(), thread);
          body(host);
          return std::string();
        } catch (const pdc::CommunicationError& error) {
          return std::string(error.what());
        }
      }));
    }
  }
  std::vector<std::string> errors;
  for (auto& thread : threads) errors.push_back(thread.get());
  return errors;
}

// The body may take the layout too.
template <typename Body>
void in_every_team(Body body) {
  for (const Layout& layout : kTeamLayouts) {
    const auto seated = [&](pdc::HostGroup& host) {
      if constexpr (std::is_invocable_v<Body, pdc::HostGroup&>) {
        body(host);
      } else {
        body(host, layout);
      }
    };
    for (const std::string& error : on_every_replica(layout, seated)) {
      if (!error.empty()) throw std::logic_error(error);
    }
  }
}

template <typename T>
pdc::Tensor over(std::vector<T>& values, DType dtype) {
  return {reinterpret_cast<char*>(values.data()), values.size() * sizeof(T), dtype, nullptr};
}
