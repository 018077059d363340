#include "core/elastic/member.h"

#include <algorithm>

#include "core/base/error.h"
#include "core/elastic/place_links.h"

namespace pdc {
namespace {

// For links to ranks that are not yet known.
constexpr std::chrono::seconds kTimeToFindHolders{1};
constexpr std::chrono::milliseconds kBetweenReasons{700};

uint64_t microseconds_since_1970() {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::microseconds>(now).count();
}

}  // namespace

class Member::ViewPeers : public Peers {
 public:
  ViewPeers(std::shared_ptr<Member> member, View view)
      : member_(std::move(member)), view_(std::move(view)) {}
  ~ViewPeers() override {
    std::lock_guard lock(member_->delivering_);
    if (member_->handled_ == view_.ballot) member_->handler_ = nullptr;
  }

  const Job* whole_job() const override { return &member_->job_; }
  void send(int peer, const Message& message) override {
    std::lock_guard lock(member_->mutex_);
    const Membership& own = member_->membership_;
    if (!member_->links_ || !own.is_in_view() || own.view().ballot != view_.ballot) return;
    member_->send_in_view(view_.members.at(peer).id, message);
  }
  void announce(const Message& message) override {
    for (size_t peer = 0; peer < view_.members.size(); ++peer) send(peer, message);
  }
  std::vector<std::string> own_addresses() const override {
    std::lock_guard lock(member_->mutex_);
    return member_->links_ ? member_->links_->own_addresses() : std::vector<std::string>();
  }
  void flush() override { member_->flush(); }
  uint64_t run() const override { return view_.ballot.round; }

 private:
  const std::shared_ptr<Member> member_;
  const View view_;
};

Member::Member(Job job, const Options& options)
    : job_(std::move(job)),
      silence_(options.silence),
      membership_(process_id(microseconds_since_1970(), job_.rank), job_.size(), options.min_ranks,
                  options.root),
      last_arrival_(Clock::now()),
      last_hope_(last_arrival_) {
  const ProcessId own = membership_.own();
  links_ = options.link ? options.link(own)
                        : std::make_unique<PlaceLinks>(job_, own, options.terms, silence_);
  thread_ = std::thread([this] { serve(); });
}

Member::~Member() { stop(); }

void Member::stop() {
  if (!thread_.joinable()) return;
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  links_->wake();
  thread_.join();
}

void Member::serve() {
  for (;; deliver(), links_->wait()) {
    std::lock_guard lock(mutex_);
    if (stopping_) return;
    const bool has_waited = Clock::now() - last_arrival_ > 3 * silence_;
    const bool is_news = membership_.set_time(microseconds_since_1970(), has_waited);
    const std::vector<Links::Event> events = links_->serve();
    for (const Links::Event& event : events) take(event);
    if (is_news || !events.empty()) publish();
  }
}

void Member::take(const Links::Event& event) {
  using Kind = Links::Event::Kind;
  const ProcessId peer = event.peer;
  if (event.kind == Kind::kLinked) {
    last_arrival_ = Clock::now();
    return membership_.link(peer);
  }
  if (event.kind == Kind::kLost || event.kind == Kind::kBuried) {
    speaks_in_.erase(peer);
    return event.kind == Kind::kLost ? membership_.lose(peer) : membership_.bury(peer);
  }
  if (event.kind != Kind::kMessage) return;
  const Message& message = event.message;
  if (message.type == Message::Type::kStatus) {
    if (auto status = Status::in(message.body)) membership_.hear(peer, std::move(*status));
  } else if (message.type == Message::Type::kInView) {
    speaks_in_[peer] = {message.channel, message.number};
  } else if (message.type == Message::Type::kReason) {
    leaders_reason_ = message.body;
  } else if (const View& view = membership_.view(); speaks_in_[peer] == view.ballot) {
    if (mail_of_ != view.ballot) note_absences();
    if (const View::Member* const sender = view.find(peer)) {
      mail_.emplace_back(sender - view.members.data(), message);
    }
  }
}

void Member::send_in_view(ProcessId peer, const Message& message) {
  if (const Ballot& ballot = membership_.view().ballot; spoken_to_.insert(peer).second) {
    links_->send(peer, {Message::Type::kInView, ballot.round, ballot.leader});
  }
  links_->send(peer, message);
}

void Member::publish() {
  if (!links_) return;
  Membership::News news = membership_.take_news();
  const Message message{Message::Type::kStatus, 0, 0, std::move(news.status)};
  for (const ProcessId peer : news.audience) links_->send(peer, message);
  if (membership_.is_in_view()) changed_.notify_all();
  died_.merge(news.deaths);
  note_absences();
}

void Member::give_reason() {
  if (Clock::now() < next_reason_ || membership_.leader() != membership_.own()) return;
  next_reason_ = Clock::now() + kBetweenReasons;
  const Message reason{Message::Type::kReason, 0, 0, membership_.explain_wait()};
  for (const ProcessId peer : membership_.peers()) links_->send(peer, reason);
}

void Member::note_absences() {
  const View& view = membership_.view();
  if (std::exchange(mail_of_, view.ballot) != view.ballot) {
    mail_.clear();
    absent_.clear();
    spoken_to_.clear();
    leaders_reason_.clear();
  }
  if (!membership_.is_in_view() || !links_) return;
  for (size_t rank = 0; rank < view.members.size(); ++rank) {
    const View::Member& each = view.members[rank];
    const bool is_connected = each.id == membership_.own() || links_->is_connected(each.id);
    if ((is_connected && !membership_.has_quit(each)) || !absent_.insert(each.id).second) continue;
    const char* what = is_connected ? " has lost another rank." : " has died, or is cut off.";
    mail_.emplace_back(
        rank, Message{Message::Type::kAbsent, 0, 0, job_.name(place_of(each.id)) + what, rank});
  }
}

void Member::deliver() {
  std::lock_guard delivering(delivering_);
  Mail mail;
  {
    std::lock_guard lock(mutex_);
    if (handler_ && handled_ == mail_of_) mail.swap(mail_);
  }
  for (const auto& [rank, message] : mail) handler_(rank, message);
}

void Member::get_ready() {
  std::lock_guard lock(mutex_);
  const History& history = membership_.status().history;
  for (auto each = died_.begin(); each != died_.end();) {
    const bool matters = membership_.view().find(*each) || history.mentions(*each);
    each = matters ? std::next(each) : died_.erase(each);
  }
  if (std::exchange(has_given_view_, false)) membership_.get_ready();
  last_hope_ = Clock::now();
  next_reason_ = last_hope_ + kBetweenReasons;
  publish();
}

Member::Outcome Member::await_view() {
  std::unique_lock lock(mutex_);
  const Status& status = membership_.status();
  if (changed_.wait_for(lock, kTick, [this] { return membership_.is_in_view(); })) {
    has_given_view_ = true;
    return Outcome::kInstalled;
  }
  if (status.history.is_finished && status.phase == Status::Phase::kReady) {
    if (status.state_of != status.history.latest->ballot) return Outcome::kTooLate;
    membership_.finish();
    publish();
    return Outcome::kFinished;
  }
  check_hope();
  give_reason();
  return Outcome::kWaiting;
}

void Member::check_hope() {
  if (membership_.is_superseded()) {
    throw CommunicationError(
        "this job was started anew while ranks of its earlier start were still alive. Those go on. "
        "Start this rank again, and it joins them.");
  }
  if (!membership_.status().history.latest) {
    if (!links_->difference().empty()) throw CommunicationError(links_->difference());
    last_hope_ = Clock::now();
    return;
  }
  const std::vector<ProcessId> holders = membership_.possible_holders();
  const auto is_gone = [this](ProcessId id) {
    return id != membership_.own() && links_->is_gone(id);
  };
  if (!std::all_of(holders.begin(), holders.end(), is_gone)) last_hope_ = Clock::now();
  if (Clock::now() - last_hope_ > kTimeToFindHolders) {
    throw CommunicationError(
        "all ranks that had the model are lost. Start the job again, from its checkpoint.");
  }
}

std::string Member::explain_wait() const {
  std::lock_guard lock(mutex_);
  const std::string refusal = links_->refusal();
  std::string reason = membership_.explain_wait();
  if (reason.empty()) reason = leaders_reason_;
  if (reason.empty())
    reason = text("rank ", place_of(membership_.leader()), " leads, and is not ready");
  return reason + (refusal.empty() ? "." : ". Besides, " + refusal);
}

View Member::view() const {
  std::lock_guard lock(mutex_);
  return membership_.view();
}

std::shared_ptr<Control> Member::open_control() {
  const View installed = view();
  Job job{0, {}, job_.id, job_.key};
  for (const View::Member& each : installed.members) {
    if (place_of(each.id) == job_.rank) job.rank = job.size();
    job.endpoints.push_back(job_.endpoints[place_of(each.id)]);
  }
  std::lock_guard delivering(delivering_);
  const auto control = std::make_shared<Control>(job, [&](const Job&, Peers::Handler handler) {
    handler_ = std::move(handler);
    handled_ = installed.ballot;
    return std::make_unique<ViewPeers>(shared_from_this(), installed);
  });
  links_->wake();
  return control;
}

bool Member::is_broken() const {
  std::lock_guard lock(mutex_);
  return !absent_.empty();
}

bool Member::has_applicant() const {
  std::lock_guard lock(mutex_);
  return membership_.has_applicant();
}

void Member::note_state() {
  std::lock_guard lock(mutex_);
  membership_.note_state();
  publish();
}

void Member::finish() {
  std::lock_guard lock(mutex_);
  membership_.finish();
  publish();
}

bool Member::has_died(ProcessId id) const {
  std::lock_guard lock(mutex_);
  return died_.count(id) > 0;
}

void Member::flush() {
  const auto has_unsent = [this] {
    std::lock_guard lock(mutex_);
    return links_ && links_->has_unsent();
  };
  const auto deadline = Clock::now() + std::chrono::seconds(1);
  while (has_unsent() && Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void Member::leave() {
  stop();
  std::lock_guard lock(mutex_);
  membership_.leave();
  publish();
  links_.reset();
}

}  // namespace pdc
