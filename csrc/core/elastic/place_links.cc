#include "core/elastic/place_links.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <sstream>

#include "core/base/error.h"

namespace pdc {
namespace {

constexpr const char* kElasticPurpose = "paddle-collective elastic";
constexpr std::chrono::seconds kMeetingTime{2};
constexpr std::chrono::milliseconds kFirstPause{2}, kLongestPause{250};
// What the poller reports is a linked place, or one of these.
int tag_of_other(int fd) { return -1 - fd; }
// Each socket is read until it has no more, and flushed when it has room again.
constexpr uint32_t kBothWays = EPOLLIN | EPOLLOUT | EPOLLET;

// Each wakes a peer, so a large job has fewer. An echo may be two beats old, and must still vouch.
int beats_in_silence(int places) { return std::clamp(640 / places, 4, 10); }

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
      between_beats_(silence_ / beats_in_silence(job.size())),
      hello_(elastic_hello(job, own, terms)),
      endpoint_(job, resolver_, true),
      places_(job.size()),
      poller_([] { return epoll_create1(EPOLL_CLOEXEC); }),
      wakeup_([] { return eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC); }) {
  check_file_limit(job, 5);  // a link, two calls, and two while Gloo connects
  checked(poller_.get(), "create an epoll");
  watch(EPOLL_CTL_ADD, checked(wakeup_.get(), "create an eventfd"), EPOLLIN | EPOLLET,
        tag_of_other(wakeup_.get()));
  job_.key.sign(make_nonce());  // the owner's thread could not say why that fails
  places_[job.rank].last_seen = own;
  places_[job.rank].next_call = Clock::time_point::max();
}

void PlaceLinks::watch(int operation, int fd, uint32_t events, int tag) {
  epoll_event event{events, {}};
  event.data.fd = tag;
  epoll_ctl(poller_.get(), operation, fd, &event);
}

void PlaceLinks::wait() {
  const auto time = std::max(next_timer_, Clock::now()) - Clock::now();
  const int milliseconds = std::chrono::ceil<std::chrono::milliseconds>(time).count();
  ready_.resize(64);
  ready_.resize(std::max(
      0, epoll_wait(poller_.get(), ready_.data(), ready_.size(), std::max(milliseconds, 0))));
}

void PlaceLinks::wake() { eventfd_write(wakeup_.get(), 1); }

std::vector<Links::Event> PlaceLinks::serve() {
  const auto now = Clock::now();
  std::set<int> others;
  for (const epoll_event& each : ready_) {
    if (const int tag = each.data.fd; tag < 0) {
      others.insert(tag_of_other(tag));
    } else if (places_[tag].link) {
      read(places_[tag]);
    }
  }
  for (int listener : others.empty() ? std::vector<int>() : endpoint_.listeners()) {
    if (others.count(listener) > 0) admit(listener);
  }
  meetings_.remove_if([&](Meeting& each) {
    const bool is_late = now > each.began + std::max<Clock::duration>(kMeetingTime, silence_ / 2);
    const int fd = each.handshake.link().fd();
    const bool is_over = (others.count(fd) > 0 && advance(each)) || is_late;
    if (is_over && each.called >= 0) {
      note_answer(each.called, each.address, each.handshake.link().error() == ECONNREFUSED);
    }
    return is_over;
  });
  if (now >= next_timer_) keep_time(now);
  return std::exchange(events_, {});
}

void PlaceLinks::keep_time(Clock::time_point now) {
  if (!endpoint_.is_settled()) endpoint_.update();
  for (int each : endpoint_.listeners()) watch(EPOLL_CTL_ADD, each, EPOLLIN, tag_of_other(each));
  const bool beats = now >= next_beat_;
  if (beats) next_beat_ = now + between_beats_;
  auto next = std::min(next_beat_, now + kLongestPause);
  for (int place = 0; place < job_.size(); ++place) {
    Place& each = places_[place];
    // After a pause of this process, what has come meanwhile counts.
    const auto is_overdue = [&] { return each.id && now >= each.heard + silence_; };
    if (each.link && is_overdue()) read(each);
    if (is_overdue()) forget(each, false);
    if (each.link && beats) beat(each);
    if (!each.link && now >= each.next_call) call(place);
    if (!each.link) next = std::min(next, each.next_call);
    if (each.id) next = std::min(next, each.heard + silence_);
  }
  next_timer_ = next;
}

void PlaceLinks::begin(Meeting meeting) {
  const int fd = meeting.handshake.link().fd();
  watch(EPOLL_CTL_ADD, fd, kBothWays, tag_of_other(fd));
  meetings_.push_back(std::move(meeting));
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
    begin({Handshake::answer(job_.key, kElasticPurpose, std::move(fd)), Clock::now(), -1});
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
    begin({Handshake::call(job_.key, kElasticPurpose, std::move(fd), to), Clock::now(), place,
           address});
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
    if (meeting.called < 0) next_timer_ = own.next_call = {};
    return;
  }
  own.link.emplace(std::move(meeting.handshake.link()));
  own.link->read_ahead();
  watch(EPOLL_CTL_MOD, own.link->fd(), kBothWays, place);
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
  next_timer_ = place.next_call = {};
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
