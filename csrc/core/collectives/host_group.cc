#include "core/collectives/host_group.h"

namespace pdc {

void HostGroup::wait(Team::Ticket ticket) {
  if (threads() == 1 || !recorder()) return team_->wait(ticket);
  const uint64_t began = Timeline::now();
  team_->wait(ticket);
  recorder()->wait(began);
}

void HostGroup::failing_all(const std::function<void()>& work) const {
  try {
    work();
  } catch (const CommunicationError& error) {
    channel().fail(text("on ", name(replica()), ", ", error.what()));
  }
}

std::string HostGroup::name(int replica) const {
  const std::string rank = text("rank ", replica / team_->threads());
  return team_->threads() == 1 ? rank : text("thread ", replica % team_->threads(), " of ", rank);
}

}  // namespace pdc
