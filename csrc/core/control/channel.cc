#include "core/control/channel.h"

#include <algorithm>
#include <numeric>
#include <thread>

#include "core/base/error.h"
#include "core/base/hash.h"
#include "core/control/deadlock.h"
#include "core/control/interrupt.h"

namespace pdc {
namespace {

// A script may handle Ctrl-C by finishing its step. That works as long as its peers turn up.
constexpr std::chrono::seconds kInterruptGrace{1};
// A slow rank may finish a collective that a peer had finished before it failed. But that peer's
// last bytes may be lost as it hangs up. fail_in_transport() waits longer than this for a cause.
constexpr std::chrono::seconds kCatchUpGrace{1};
// A deadlock takes up to three looks to find.
constexpr std::chrono::milliseconds kBetweenLooks{1500};
constexpr size_t kMaxRanksNamed = 8;

std::string why_unconnected(const Control& control) {
  const std::string refusal = control.refusal();
  return (refusal.empty() ? "check" : refusal + " If that process is not of this job, check") +
         " that every rank was started, with the same endpoints (--ips, --start_port, "
         "--nproc_per_node) and PADDLE_JOB_ID, and can be reached.";
}

}  // namespace

Channel::Channel(std::shared_ptr<Control> control, Patience patience)
    : control_(std::move(control)),
      patience_(patience),
      id_(control_->open_channel()),
      members_(control_->job().size()),
      tally_(std::make_shared<Tally>()) {
  std::iota(members_.begin(), members_.end(), 0);
  heed_interrupts();
}

Channel::Channel(const Channel& parent, uint64_t id, const std::vector<int>& ranks)
    : control_(parent.control_),
      patience_(parent.patience_),
      id_(id),
      branch_(Job{}),
      tally_(parent.tally_) {
  for (int rank : ranks) {
    if (rank == parent.job().rank) branch_->rank = branch_->size();
    branch_->endpoints.push_back(parent.job().endpoints.at(rank));
    members_.push_back(parent.job_rank(rank));
  }
  control_->open_channel(id_, members_);
  heed_interrupts();
}

std::shared_ptr<Channel> Channel::branch(uint64_t number, const std::vector<int>& ranks) const {
  uint64_t id = mix(mix(0, id_), number);
  for (int rank : ranks) id = mix(id, rank);
  return std::shared_ptr<Channel>(new Channel(*this, id | Control::kBranchBit, ranks));
}

Channel::~Channel() { control_->close_channel(id_); }

void Channel::start_recording(const std::vector<std::string>& terms) {
  Timeline* const timeline = control_->timeline();
  if (!timeline) return;
  std::lock_guard lock(mutex_);
  recorder_ =
      std::make_unique<Recorder>([this] { control_->ask_for_time(); }, *timeline, id_, terms);
}

uint64_t Channel::start(const Call& call) {
  note_caller();
  const uint64_t collective = ++started_;
  control_->mark_started(id_, collective, call);
  return collective;
}

void Channel::enter(uint64_t collective, const Call& call) {
  {
    std::lock_guard lock(mutex_);
    collective_ = collective;
    call_ = call;
  }
  progressed();
  check();
}

void Channel::finish() {
  std::lock_guard lock(mutex_);
  control_->mark_finished(id_, std::exchange(collective_, 0));
}

void Channel::heed_interrupts() {
  listen_for_interrupts();
  forget_interrupts();
}

void Channel::forget_interrupts() {
  std::lock_guard lock(mutex_);
  heeding_since_ = Clock::now();
}

void Channel::check_usable() {
  std::lock_guard lock(mutex_);
  if (failure_) throw CommunicationError(*failure_);
}

void Channel::check() {
  std::lock_guard lock(mutex_);
  if (failure_) throw CommunicationError(*failure_);
  if (collective_ == 0) return;
  const auto now = Clock::now();
  if (const uint64_t progress = progress_; progress != std::exchange(progress_seen_, progress)) {
    silent_since_ = now;
    next_look_ = now + kBetweenLooks;
    warnings_ = 0;
  }
  if (const auto trouble = control_->trouble(id_, collective_)) {
    const bool is_later = trouble->finished >= collective_;
    if (is_later && now - std::max(trouble->heard, silent_since_) < kCatchUpGrace) return;
    if (trouble->kind == Control::Trouble::Kind::kViewEnded) fail_locked(trouble->reason);
    fail_locked(explain(*trouble), trouble->kind != Control::Trouble::Kind::kGaveUp);
  }

  const Seconds waited = now - silent_since_;
  if (waited.count() > 0) listen_for_interrupts();
  const auto interrupt = last_interrupt();
  if (interrupt > heeding_since_ && now - std::max(interrupt, silent_since_) > kInterruptGrace) {
    const auto reason = text("rank ", own_rank(), " was interrupted in ", call_.label(), ".");
    // The pending KeyboardInterrupt may cut short Python's own report of the error.
    log(reason);
    fail_locked(reason);
  }
  if (waited >= patience_.timeout) {
    fail_locked(text("timeout: ", whom_we_wait_for(patience_.timeout),
                     " If that is to be expected, raise timeout= or PADDLE_COLLECTIVE_TIMEOUT."));
  }
  if (now >= next_look_) {
    if (!are_all_callers(waiters_)) {
      control_->set_blocked({});
    } else if (const auto reason = break_deadlock(*control_, {id_, collective_, call_})) {
      fail_locked(*reason);
    }
    next_look_ = Clock::now() + kBetweenLooks;
  }
  if (waited >= patience_.warn_every * (warnings_ + 1)) {
    const std::string warning = whom_we_wait_for(patience_.warn_every * ++warnings_);
    log(warning);
    if (recorder_) recorder_->trouble("stall", warning);
  }
}

void Channel::fail(const std::string& reason) {
  std::lock_guard lock(mutex_);
  fail_locked(reason);
}

void Channel::record_failure(const std::string& reason) {
  std::lock_guard lock(mutex_);
  record_locked(reason, true);
}

void Channel::abandon() { record_failure(text("rank ", own_rank(), " abandoned a transfer.")); }

void Channel::record_locked(const std::string& reason, bool tell_peers) {
  if (failure_) return;
  failure_ = reason;
  if (tell_peers) control_->give_up(id_, reason);
  if (recorder_) recorder_->trouble("failure", reason);
}

void Channel::fail_locked(const std::string& reason, bool tell_peers) {
  record_locked(reason, tell_peers);
  throw CommunicationError(*failure_);
}

void Channel::fail_in_transport(const std::string& symptom) {
  const auto deadline = Clock::now() + std::chrono::seconds(2);
  for (; Clock::now() < deadline; std::this_thread::sleep_for(kTick / 5)) check();
  std::lock_guard lock(mutex_);
  const auto reason = text("the network failed for rank ", own_rank(), " in ", call_.label(), ": ",
                           symptom, ". Hosts must be able to reach each other on any port.");
  control_->end_view(reason);
  fail_locked(reason);
}

std::string Channel::explain(const Control::Trouble& trouble) {
  if (trouble.kind == Control::Trouble::Kind::kGaveUp) {
    return text(trouble.reason, " (Reported by rank ", trouble.rank, ".)");
  }
  const std::string who = control_->job().name(trouble.rank);
  const std::string when = text(" while rank ", own_rank(), " waited for it in ", call_.label());
  // The cause is known, so this is not worth a connection to every rank.
  const std::string others =
      compare_ranks(control_->survey(id_, Control::Asking::kConnected), collective_, call_);
  if (trouble.kind == Control::Trouble::Kind::kDied) {
    return text(who, " died", when, ". Its log, or its machine's, may say why.", others);
  }
  const char* hint = call_.step > 0 ? kJoinAdvice
                     : call_.kind >= Call::Kind::kAllReduce
                         ? " Closing a Communicator counts as exiting."
                         : "";
  return text(who, " exited", when, ". See its log for an error.", hint, others);
}

std::string Channel::whom_we_wait_for(Seconds waited) {
  const Survey survey = control_->survey(id_, Control::Asking::kAll);
  const std::vector<int> missing = missing_from(survey, collective_);
  std::string names;
  bool all_have_come = true;
  for (size_t i = 0; i < missing.size(); ++i) {
    if (i < kMaxRanksNamed) names += (i > 0 ? ", " : "") + control_->job().name(missing[i]);
    all_have_come &= control_->has_come(missing[i]);
  }
  if (missing.size() > kMaxRanksNamed)
    names += text(" and ", missing.size() - kMaxRanksNamed, " more");
  if (missing.empty()) names = "data, although every rank has arrived,";
  const bool is_alone =
      survey.size() > 1 &&
      std::none_of(survey.begin(), survey.end(), [](const auto& each) { return each.second; });
  return text("rank ", own_rank(), " has waited ", waited.count(), " s for ", names, " in ",
              call_.label(), ".",
              !all_have_come ? " There is no connection yet: " + why_unconnected(*control_)
              : is_alone     ? " No other rank answers, so this may be the one that is cut off."
                             : compare_ranks(survey, collective_, call_));
}

void Channel::post(int peer, Topic topic, const std::string& value) {
  control_->post(job_rank(peer), id_, topic, value);
}

std::string Channel::take_from(const Channel& other, int peer, Topic topic) {
  for (;; check()) {
    if (auto value = control_->take(other.job_rank(peer), other.id_, topic))
      return std::move(*value);
  }
}

}  // namespace pdc
