#include "core/control/control.h"

#include <algorithm>
#include <cstring>

#include "core/base/error.h"

namespace pdc {
namespace {

using Type = Message::Type;

std::string bytes_of(const Progress& progress) {
  static_assert(std::has_unique_object_representations_v<Progress>);
  return {reinterpret_cast<const char*>(&progress), sizeof progress};
}

std::optional<Progress> progress_in(const std::string& bytes) {
  Progress progress;
  if (bytes.size() != sizeof progress) return std::nullopt;
  std::memcpy(&progress, bytes.data(), sizeof progress);
  for (const Call& call : {progress.last, progress.other, progress.blocked.call}) {
    if (!call.is_valid()) return std::nullopt;
  }
  return progress;
}

}  // namespace

Control::Control(Job job, const Connector& connect) : job_(std::move(job)) {
  const auto handler = [this](int peer, const auto& message) { handle(peer, message); };
  std::lock_guard lock(mutex_);
  owned_peers_ = connect ? connect(job_, handler) : std::make_unique<Mesh>(job_, handler);
  peers_ = owned_peers_.get();
}

uint64_t Control::open_channel() {
  std::lock_guard lock(mutex_);
  channels_[++channels_opened_].open = true;
  return channels_opened_;
}

void Control::open_channel(uint64_t channel, const std::vector<int>& members) {
  std::lock_guard lock(mutex_);
  channels_[channel].open = true;
  channels_[channel].members = {members.begin(), members.end()};
  for (int peer : members) {
    if (peer != job_.rank) peers_->reach(peer);
  }
}

void Control::tell_members(Message notice) {
  notice.rank = job_.rank;
  spread(notice);
}

void Control::spread(const Message& notice) {
  if ((notice.channel & kBranchBit) == 0) return peers_->announce(notice);
  for (int peer : channels_[notice.channel].members) {
    if (peer != job_.rank) peers_->send(peer, notice);
  }
}

void Control::close_channel(uint64_t channel) {
  std::lock_guard lock(mutex_);
  close_locked(channel);
}

void Control::close_locked(uint64_t channel) {
  Channel& state = channels_[channel];
  if (!std::exchange(state.open, false)) return;
  state.own.has_left = true;
  tell_members({Type::kClosed, channel, 0, bytes_of(state.own)});
}

void Control::leave() {
  {
    std::lock_guard lock(mutex_);
    for (const auto& entry : channels_) close_locked(entry.first);
    tell_members({Type::kGoodbye});
    if (timeline_) timeline_->flush();
  }
  peers_->flush();
}

void Control::mark_started(uint64_t channel, uint64_t collective, const Call& call) {
  std::lock_guard lock(mutex_);
  Progress& own = channels_[channel].own;
  own.started = collective;
  own.last = call;
}

void Control::mark_finished(uint64_t channel, uint64_t collective) {
  std::lock_guard lock(mutex_);
  channels_[channel].own.finished = collective;
  all_have_come_ = true;  // the first collective of a process is a rendezvous of the whole job
}

void Control::give_up(uint64_t channel, const std::string& reason) {
  std::lock_guard lock(mutex_);
  Channel& state = channels_[channel];
  state.has_failed = true;
  // The end of a view is no error, and the others hear of it as members.
  if (!is_cut_short_) tell_members({Type::kFailed, channel, state.own.finished, reason});
}

std::optional<Control::Trouble> Control::trouble(uint64_t channel, uint64_t collective) {
  std::lock_guard lock(mutex_);
  std::optional<Trouble> found = find_trouble(channel, collective);
  if (!peers_->whole_job() || (found && found->kind == Trouble::Kind::kGaveUp)) return found;
  if (found)
    found = {Trouble::Kind::kViewEnded, found->rank, job_.name(found->rank) + " has exited."};
  if (view_ended_) found = view_ended_;
  is_cut_short_ |= found.has_value();
  return found;
}

bool Control::is_cut_short() {
  std::lock_guard lock(mutex_);
  return is_cut_short_;
}

void Control::end_view(const std::string& reason) {
  std::lock_guard lock(mutex_);
  if (!peers_->whole_job()) return;
  if (!view_ended_) view_ended_ = {Trouble::Kind::kViewEnded, job_.rank, reason};
  is_cut_short_ = true;
}

std::string Control::why_view_ended() {
  std::lock_guard lock(mutex_);
  return view_ended_ ? view_ended_->reason : "";
}

std::optional<Control::Trouble> Control::find_trouble(uint64_t channel, uint64_t collective) {
  // The first cause comes first: one failure soon makes other ranks give up and exit.
  const Channel& state = channels_[channel];
  if (state.given_up) return state.given_up;
  if (std::optional<Trouble> death = first_death_) {
    const auto closed = state.peers_closed.find(death->rank);
    if (closed != state.peers_closed.end()) death->finished = closed->second.finished;
    return death;
  }
  for (const auto& [peer, progress] : state.peers_closed) {
    if (progress.finished < collective) return Trouble{Trouble::Kind::kExited, peer};
  }
  if (exited_.size() >= Mesh::kHubs) {
    for (int peer : peers_->vanished()) learn(peer, {Type::kGoodbye, 0, 0, {}, uint64_t(peer)});
  }
  for (const auto& [peer, all_has_come] : exited_) {
    if (state.has(peer) && state.peers_closed.count(peer) == 0 && Clock::now() >= all_has_come) {
      return Trouble{Trouble::Kind::kExited, peer};
    }
  }
  return std::nullopt;
}

Survey Control::survey(uint64_t channel, Asking asking) {
  std::unique_lock lock(mutex_);
  const Channel& state = channels_[channel];
  Survey answers;
  for (int peer = 0; peer < job_.size(); ++peer) {
    if (peer == job_.rank || !state.has(peer) || dead_.count(peer) > 0) continue;
    if (state.peers_closed.count(peer) > 0) {
      answers[peer] = state.peers_closed.at(peer);
    } else if (exited_.count(peer) == 0 &&
               (asking == Asking::kAll || peers_->has_connected(peer))) {
      answers[peer] = std::nullopt;
    }
  }
  return collect(lock, channel, std::move(answers));
}

std::optional<Progress> Control::ask(int rank, uint64_t channel) {
  std::unique_lock lock(mutex_);
  if (rank == job_.rank) return progress_on(channel);
  return collect(lock, channel, {{rank, std::nullopt}})[rank];
}

void Control::set_blocked(const Wait& wait) {
  std::lock_guard lock(mutex_);
  blocked_ = wait;
}

void Control::release(int peer, uint64_t channel, const std::string& reason) {
  std::lock_guard lock(mutex_);
  const Message notice{Type::kFailed, channel, 0, reason, static_cast<uint64_t>(job_.rank)};
  learn(job_.rank, notice);
  peers_->send(peer, notice);
  tell_members(notice);
}

// Asks those whose answers are missing.
Survey Control::collect(std::unique_lock<std::mutex>& lock, uint64_t channel, Survey known) {
  const uint64_t number = ++surveys_begun_;
  Survey& answers = surveys_[number] = std::move(known);
  for (const auto& [peer, answer] : answers) {
    if (!answer) peers_->send(peer, {Type::kProbe, channel, number});
  }
  // In a large job, most of the time goes into connecting.
  changed_.wait_for(lock, std::chrono::milliseconds(1000 + 2 * answers.size()), [&] {
    for (int rank : dead_) answers.erase(rank);
    return std::all_of(answers.begin(), answers.end(),
                       [](const auto& each) { return each.second; });
  });
  return std::move(surveys_.extract(number).mapped());
}

bool Control::has_come(int peer) {
  std::lock_guard lock(mutex_);
  return all_have_come_ || peers_->has_connected(peer);
}

Progress Control::progress_on(uint64_t channel) {
  Progress progress = channels_[channel].own;
  for (const auto& [number, state] : channels_) {
    if (!state.open || state.has_failed || state.given_up) continue;
    if (number != channel && state.own.finished < state.own.started) {
      progress.waits_elsewhere = true;
      progress.other = state.own.last;
    }
    if (number == blocked_.channel && state.own.finished < blocked_.collective) {
      progress.blocked = blocked_;
    }
  }
  return progress;
}

void Control::post(int peer, uint64_t channel, uint64_t topic, const std::string& value) {
  if (value.size() > Link::kMaxBodyBytes) {
    throw CommunicationError(text("a control message of ", value.size(), " bytes is over the ",
                                  "limit of ", Link::kMaxBodyBytes));
  }
  const Message message{Type::kMail, channel, topic, value};
  if (peer == job_.rank) return handle(peer, message);
  peers_->send(peer, message);
}

std::optional<std::string> Control::take(int peer, uint64_t channel, uint64_t topic) {
  std::unique_lock lock(mutex_);
  auto& mail = channels_[channel].mail;
  const std::pair key{peer, topic};
  if (changed_.wait_for(lock, kTick, [&] { return mail.count(key) > 0; })) {
    return std::move(mail.extract(key).mapped());
  }
  // Once the hubs have gone, only a connection of our own can show that the peer has too.
  if (exited_.size() >= Mesh::kHubs && peer != job_.rank) peers_->reach(peer);
  return std::nullopt;
}

Timeline* Control::timeline() {
  const std::string folder = Timeline::folder_from_environment();
  if (folder.empty()) return nullptr;
  std::lock_guard lock(mutex_);
  if (!timeline_)
    timeline_ = std::make_unique<Timeline>(folder, job_, peers_->run(), peers_->whole_job());
  return timeline_.get();
}

void Control::ask_for_time() {
  if (job_.rank > 0) peers_->send(0, {Type::kTimeAsk, 0, Timeline::now()});
}

void Control::note_death(int rank, int witness) {
  log(text(job_.name(rank), " died: its connection to rank ", witness, " closed."));
  dead_.insert(rank);
  if (!first_death_) first_death_ = {Trouble::Kind::kDied, rank, {}, 0, Clock::now()};
}

bool Control::learn(int peer, const Message& notice) {
  const int rank = notice.rank;
  if (notice.type == Type::kGoodbye || notice.type == Type::kDied) peers_->give_up_on(rank);
  if (notice.type == Type::kGoodbye) {
    const auto all_has_come = Clock::now() + std::chrono::seconds(peer == rank ? 0 : 1);
    return exited_.emplace(rank, all_has_come).second;
  }
  if (notice.type == Type::kDied) {
    if (exited_.count(rank) > 0 || dead_.count(rank) > 0) return false;
    note_death(rank, notice.number);
    return true;
  }
  Channel& state = channels_[notice.channel];
  if (notice.type == Type::kClosed) {
    const auto progress = progress_in(notice.body);
    return progress && state.peers_closed.emplace(rank, *progress).second;
  }
  if (state.given_up || first_death_) return false;
  state.given_up = Trouble{Trouble::Kind::kGaveUp, rank, notice.body, notice.number, Clock::now()};
  return true;
}

void Control::handle(int peer, const std::optional<Message>& given) {
  const uint64_t own = job_.rank;
  const Message hung_up{Type::kDied, 0, own, {}, uint64_t(peer)};
  const Message& message = given ? *given : hung_up;
  std::lock_guard lock(mutex_);
  changed_.notify_all();
  switch (message.type) {
    case Type::kHandshake:
    case Type::kHello:
    case Type::kBeat:
    case Type::kInView:
    case Type::kReason:
    case Type::kStatus:
      break;
    case Type::kAbsent:
      // One that has said goodbye may have done its part.
      if (!view_ended_ && exited_.count(peer) == 0) {
        view_ended_ = {Trouble::Kind::kViewEnded, peer, message.body};
      }
      break;
    case Type::kMail:
      channels_[message.channel].mail[{peer, message.number}] = message.body;
      break;
    case Type::kProbe:
      peers_->send(peer, {Type::kProgress, message.channel, message.number,
                          bytes_of(progress_on(message.channel))});
      break;
    case Type::kProgress:
      if (const auto survey = surveys_.find(message.number); survey != surveys_.end()) {
        survey->second[peer] = progress_in(message.body);
      }
      break;
    case Type::kTimeAsk:
      peers_->send(peer, {Type::kTime, Timeline::now(), message.number});
      break;
    case Type::kTime:
      if (timeline_) timeline_->note_clock(message.number, message.channel);
      break;
    case Type::kClosed:
    case Type::kFailed:
    case Type::kGoodbye:
    case Type::kDied:
      if (message.rank == own || message.rank >= job_.endpoints.size() || !learn(peer, message))
        break;
      if (message.type == Type::kFailed) {
        // This rank may soon end of it, with no goodbye. Then each peer has the cause first.
        spread(message);
      } else if (own < Mesh::kHubs && job_.size() > Mesh::kHubs + 1 &&
                 (message.channel & kBranchBit) == 0) {
        peers_->relay(message);  // in a smaller job every two ranks are connected
      }
  }
}

}  // namespace pdc
