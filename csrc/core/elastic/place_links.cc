#include "core/elastic/place_links.h"

#include <algorithm>
#include <sstream>

#include "core/base/error.h"

namespace pdc {
namespace {

constexpr const char* kElasticPurpose = "paddle-collective elastic";
constexpr std::chrono::seconds kMeetingTime{2};
constexpr std::chrono::milliseconds kFirstPause{2}, kLongestPause{250};
constexpr int kBeatsInSilence = 10;

// Its lines are the endpoints, the job's id, and the terms.
Message elastic_hello(const Job& job, ProcessId own, const std::vector<std::string>& terms) {
  std::string lines;
  for (const std::string& endpoint : job.endpoints) lines += endpoint + ",";
  const size_t mark = job.id.rfind(Job::kFoundOut, 0) == 0 ? Job::kFoundOut.size() : 0;
  std::string id = job.id.substr(mark);
  std::replace(id.begin(), id.end(), '\n', ' ');
  lines += "\n" + id + "\n";
  for (const std::string& term : terms) lines += term + "\n";
  return {Message::Type::kHello, own, 0, lines};
}

}  // namespace

PlaceLinks::PlaceLinks(const Job& job, ProcessId own, const std::vector<std::string>& terms,
                       Seconds silence)
    : job_(job),
      own_(own),
      silence_(std::chrono::duration_cast<Clock::duration>(silence)),
      hello_(elastic_hello(job, own, terms)),
      endpoint_(job, resolver_, true),
      places_(job.size()) {
  job_.key.sign(make_nonce());  // the owner's thread could not say why that fails
  places_[job.rank].last_seen = own;
  places_[job.rank].next_call = Clock::time_point::max();
}

std::vector<pollfd> PlaceLinks::sockets() const {
  std::vector<pollfd> all;
  const auto add = [&](const Link& link) {
    all.push_back({link.fd(), short(POLLIN | (link.has_unsent() ? POLLOUT : 0)), 0});
  };
  for (int listener : endpoint_.listeners()) all.push_back({listener, POLLIN, 0});
  for (const Meeting& each : meetings_) add(each.handshake.link());
  for (const Place& each : places_) {
    if (each.link) add(*each.link);
  }
  return all;
}

Clock::time_point PlaceLinks::next_timer() const {
  auto next = std::min(next_beat_, Clock::now() + kLongestPause);
  for (const Place& each : places_) {
    if (!each.link) next = std::min(next, each.next_call);
    if (each.id) next = std::min(next, each.heard + silence_);
  }
  return next;
}

std::vector<PlaceLinks::Event> PlaceLinks::serve(const std::vector<pollfd>& polled) {
  std::set<int> ready;
  for (const pollfd& each : polled) {
    if (each.revents != 0) ready.insert(each.fd);
  }
  if (!endpoint_.is_settled()) endpoint_.update();
  const auto now = Clock::now();
  const bool beats = now >= next_beat_;
  if (beats) next_beat_ = now + silence_ / kBeatsInSilence;
  for (Place& each : places_) {
    // After a pause of this process, what has come meanwhile counts.
    const auto is_overdue = [&] { return each.id && now >= each.heard + silence_; };
    if (each.link && (ready.count(each.link->fd()) > 0 || is_overdue())) read(each);
    if (is_overdue()) forget(each, false);
    if (each.link && beats) beat(each);
  }
  for (int listener : endpoint_.listeners()) {
    if (ready.count(listener) > 0) admit(listener);
  }
  meetings_.remove_if([&](Meeting& each) {
    const bool is_late = now > each.began + kMeetingTime;
    const bool is_over = (ready.count(each.handshake.link().fd()) > 0 && advance(each)) || is_late;
    if (is_over && each.called >= 0) {
      note_answer(each.called, each.address, each.handshake.link().error() == ECONNREFUSED);
    }
    return is_over;
  });
  for (int place = 0; place < job_.size(); ++place) {
    if (!places_[place].link && now >= places_[place].next_call) call(place);
  }
  return std::exchange(events_, {});
}

void PlaceLinks::admit(int listener) {
  for (int count = 0; count < Handshake::kAcceptsInARow; ++count) {
    Fd fd = accept_from(listener);
    if (!fd) return;
    if (meetings_.size() >= Handshake::kMaxStrangers + 2 * places_.size()) {
      const auto idle = std::find_if(meetings_.begin(), meetings_.end(), [](const Meeting& each) {
        return each.handshake.awaits_knock();
      });
      if (idle == meetings_.end()) continue;
      meetings_.erase(idle);
    }
    meetings_.push_back(
        {Handshake::answer(job_.key, kElasticPurpose, std::move(fd)), Clock::now(), -1});
  }
}

void PlaceLinks::call(int place) {
  Place& own = places_[place];
  own.pause = std::clamp<Clock::duration>(2 * own.pause, kFirstPause, kLongestPause);
  own.next_call = Clock::now() + own.pause;
  for (const std::string& address : resolver_.addresses_of(job_.address(place))) {
    if (own.called.count(address) > 0) continue;
    const SocketAddress to(address, job_.port(place));
    Fd fd = open_stream_socket(to.family());
    if (!fd) continue;
    if (connect(fd.get(), to.get(), to.length) < 0 && errno != EINPROGRESS) {
      note_answer(place, address, errno == ECONNREFUSED);
      continue;
    }
    own.called.insert(address);
    meetings_.push_back({Handshake::call(job_.key, kElasticPurpose, std::move(fd), to),
                         Clock::now(), place, address});
  }
}

void PlaceLinks::note_answer(int place, const std::string& address, bool is_refusal) {
  Place& own = places_[place];
  // A call from before the link says nothing about its process.
  if (own.called.erase(address) == 0 && own.link) return;
  is_refusal ? void(own.refusing.insert(address)) : void(own.refusing.erase(address));
  const std::vector<std::string> all = resolver_.addresses_of(job_.address(place));
  own.is_empty = is_refusal && std::all_of(all.begin(), all.end(), [&](const std::string& each) {
                   return own.refusing.count(each) > 0;
                 });
  if (own.is_empty && own.id && !own.link) forget(own, true);
}

bool PlaceLinks::advance(Meeting& meeting) {
  using State = Handshake::State;
  Link& link = meeting.handshake.link();
  const State state = meeting.handshake.advance(hello_);
  if (state == State::kOtherKey || state == State::kRelayed) {
    if (meeting.called < 0) return true;
    const std::string other = "the process at the endpoint of " + job_.name(meeting.called);
    if (std::exchange(refusal_, explain_refusal(state, other, job_.key)).empty()) log(refusal_);
    return true;
  }
  if (state != State::kProven) return state == State::kBroken;
  const std::optional<Message> hello = link.receive(Link::kMaxBodyBytes);
  if (!hello) return link.broken();
  if (meeting.called < 0) {
    link.queue(hello_);
    link.flush();
  }
  const int place = place_of(hello->channel);
  const bool is_expected =
      meeting.called < 0 ? place < job_.size() && place != job_.rank : place == meeting.called;
  if (hello->type == hello_.type && is_expected && agrees(*hello)) meet(meeting, hello->channel);
  return true;
}

bool PlaceLinks::agrees(const Message& hello) {
  std::istringstream left(hello_.body), right(hello.body);
  for (int line = 0; left || right; ++line) {
    std::string ours, theirs;
    std::getline(left, ours);
    std::getline(right, theirs);
    if (ours == theirs || (line == 1 && (ours.empty() || theirs.empty()))) continue;
    const std::string who = job_.name(place_of(hello.channel));
    std::string& kept = line < 2 ? refusal_ : difference_;
    const std::string why =
        line < 2 ? text("the process at the endpoint of ", who, " has other endpoints or another ",
                        "job id, and was turned away.")
                 : text("the ranks' plans differ: where rank ", job_.rank, " has `", ours, "`, ",
                        who, " has `", theirs, "`. Build the same model, with the same options ",
                        "and profile, on every rank.");
    if (std::exchange(kept, why).empty()) log(why);
    return false;
  }
  return true;
}

void PlaceLinks::meet(Meeting& meeting, ProcessId id) {
  const int place = place_of(id);
  Place& own = places_[place];
  if (own.id && own.id != id) forget(own, true);
  own.last_seen = id;
  own.is_empty = false;
  own.refusing.clear();
  if ((meeting.called >= 0) != (place < job_.rank)) {
    if (meeting.called < 0) own.next_call = {};
    return;
  }
  own.link.emplace(std::move(meeting.handshake.link()));
  own.link->read_ahead();
  own.id = id;
  own.heard = Clock::now();
  own.vouched = meeting.began;
  own.its_time = 0;
  if (job_.address(place) != job_.address(job_.rank)) proven_.insert(local_address(own.link->fd()));
  events_.push_back({Event::Kind::kLinked, id});
}

void PlaceLinks::read(Place& place) {
  Link& link = *place.link;
  if (link.has_unsent()) link.flush();
  while (auto message = link.receive(Link::kMaxBodyBytes)) {
    place.heard = Clock::now();
    if (message->type != Message::Type::kBeat) {
      events_.push_back({Event::Kind::kMessage, place.id, std::move(*message)});
      continue;
    }
    place.its_time = message->number;
    place.vouched = std::max(place.vouched, Clock::time_point(Clock::duration(message->channel)));
  }
  if (link.broken()) hang_up(place);
}

void PlaceLinks::beat(Place& place) {
  const uint64_t now = Clock::now().time_since_epoch().count();
  send(place.id, {Message::Type::kBeat, place.its_time, now});
}

void PlaceLinks::hang_up(Place& place) {
  place.link.reset();
  place.refusing.clear();
  place.next_call = {};
  place.pause = {};
  events_.push_back({Event::Kind::kEnded, place.id});
}

void PlaceLinks::forget(Place& place, bool has_ended) {
  if (place.link) hang_up(place);
  // A little is left for clocks that run at different speeds.
  const bool is_vouched = Clock::now() < place.vouched + silence_ * 9 / 10;
  const auto kind = has_ended && is_vouched ? Event::Kind::kBuried : Event::Kind::kLost;
  events_.push_back({kind, std::exchange(place.id, 0)});
}

void PlaceLinks::send(ProcessId peer, const Message& message) {
  if (!is_connected(peer)) return;
  Link& link = *places_[place_of(peer)].link;
  link.queue(message);
  link.flush();
}

void PlaceLinks::send_to_all(const Message& message) {
  for (const Place& each : places_) send(each.id, message);
}

bool PlaceLinks::has_unsent() const {
  return std::any_of(places_.begin(), places_.end(),
                     [](const Place& each) { return each.link && each.link->has_unsent(); });
}

bool PlaceLinks::is_connected(ProcessId peer) const {
  const Place& place = places_.at(place_of(peer));
  return place.link && place.id == peer;
}

bool PlaceLinks::is_gone(ProcessId id) const {
  const Place& place = places_.at(place_of(id));
  return !is_connected(id) && (place.is_empty || (place.last_seen && place.last_seen != id));
}

}  // namespace pdc
