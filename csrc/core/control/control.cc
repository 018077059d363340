#include "core/control/control.h"

#include "core/base/error.h"

namespace pdc {

using Type = Message::Type;

Control::Control(Job job)
    : job_(std::move(job)),
      mesh_(job_, [this](int peer, const auto& message) { handle(peer, message); }) {}

uint64_t Control::open_channel() {
  std::lock_guard lock(mutex_);
  channels_[++channels_opened_].open = true;
  return channels_opened_;
}

void Control::open_channel(uint64_t channel, const std::vector<int>& members) {
  std::lock_guard lock(mutex_);
  channels_[channel].open = true;
  channels_[channel].members = {members.begin(), members.end()};
}

void Control::send_to_members(const Message& message) {
  const Channel& state = channels_[message.channel];
  for (int peer = 0; peer < job_.size(); ++peer) {
    if (peer != job_.rank && state.has(peer)) mesh_.send(peer, message);
  }
}

void Control::close_channel(uint64_t channel) {
  std::lock_guard lock(mutex_);
  close_locked(channel);
}

void Control::close_locked(uint64_t channel) {
  Channel& state = channels_[channel];
  if (std::exchange(state.open, false)) send_to_members({Type::kClosed, channel, state.finished});
}

void Control::leave() {
  {
    std::lock_guard lock(mutex_);
    for (const auto& entry : channels_) close_locked(entry.first);
    mesh_.send_to_all({Type::kGoodbye});
  }
  mesh_.flush();
}

void Control::mark_started(uint64_t channel, uint64_t collective) {
  std::lock_guard lock(mutex_);
  channels_[channel].started = collective;
}

void Control::mark_finished(uint64_t channel, uint64_t collective) {
  std::lock_guard lock(mutex_);
  channels_[channel].finished = collective;
}

void Control::give_up(uint64_t channel, const std::string& reason) {
  std::lock_guard lock(mutex_);
  send_to_members({Type::kFailed, channel, 0, reason});
}

std::optional<Control::Trouble> Control::trouble(uint64_t channel, uint64_t collective) {
  std::lock_guard lock(mutex_);
  // The first cause comes first: one failure soon makes other ranks give up and exit.
  const Channel& state = channels_[channel];
  if (state.given_up) return state.given_up;
  if (first_dead_) return Trouble{Trouble::Kind::kDied, *first_dead_, {}};
  for (const auto& [peer, finished] : state.peers_closed) {
    if (finished < collective) return Trouble{Trouble::Kind::kExited, peer, {}};
  }
  for (int peer : exited_) {
    if (state.has(peer) && state.peers_closed.count(peer) == 0) {
      return Trouble{Trouble::Kind::kExited, peer, {}};
    }
  }
  return std::nullopt;
}

std::vector<int> Control::missing(uint64_t channel, uint64_t collective) {
  std::unique_lock lock(mutex_);
  Channel& state = channels_[channel];
  state.peers_started = state.peers_closed;
  size_t connected = 0;
  for (int peer = 0; peer < job_.size(); ++peer) {
    if (!state.has(peer) || !mesh_.has_connected(peer)) continue;
    mesh_.send(peer, {Type::kProbe, channel});
    ++connected;
  }
  changed_.wait_for(lock, std::chrono::seconds(1),
                    [&] { return state.peers_started.size() >= connected; });
  std::vector<int> ranks;
  for (int peer = 0; peer < job_.size(); ++peer) {
    if (peer == job_.rank || !state.has(peer)) continue;
    if (state.peers_started[peer] < collective) ranks.push_back(peer);
  }
  return ranks;
}

void Control::post(int peer, uint64_t channel, uint64_t topic, const std::string& value) {
  if (value.size() > Link::kMaxBodyBytes) {
    throw CommunicationError(text("a control message of ", value.size(), " bytes is over the ",
                                  "limit of ", Link::kMaxBodyBytes));
  }
  const Message message{Type::kMail, channel, topic, value};
  if (peer == job_.rank) return handle(peer, message);
  mesh_.send(peer, message);
}

std::optional<std::string> Control::take(int peer, uint64_t channel, uint64_t topic) {
  std::unique_lock lock(mutex_);
  auto& mail = channels_[channel].mail;
  const std::pair key{peer, topic};
  if (!changed_.wait_for(lock, kTick, [&] { return mail.count(key) > 0; })) return std::nullopt;
  return std::move(mail.extract(key).mapped());
}

void Control::handle(int peer, const std::optional<Message>& message) {
  std::lock_guard lock(mutex_);
  changed_.notify_all();
  if (!message) {
    if (exited_.count(peer) > 0) return;
    log(text(job_.name(peer), " died: its connection to rank ", job_.rank, " closed."));
    if (!first_dead_) first_dead_ = peer;
    return;
  }
  Channel& state = channels_[message->channel];
  switch (message->type) {
    case Type::kMail:
      state.mail[{peer, message->number}] = message->body;
      break;
    case Type::kProbe:
      mesh_.send(peer, {Type::kProgress, message->channel, state.started});
      break;
    case Type::kProgress:
      state.peers_started[peer] = message->number;
      break;
    case Type::kClosed:
      state.peers_closed[peer] = message->number;
      break;
    case Type::kFailed:
      if (!state.given_up && !first_dead_)
        state.given_up = Trouble{Trouble::Kind::kGaveUp, peer, message->body};
      break;
    case Type::kGoodbye:
      exited_.insert(peer);
      break;
    case Type::kHello:
      break;
  }
}

}  // namespace pdc
