#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "core/control/control.h"
#include "core/elastic/links.h"
#include "core/elastic/membership.h"

namespace pdc {

// This process in an elastic job: a Membership, and the thread that serves it over its Links.
// Each view is then an ordinary job of its members, whose Control talks over the same links.
class Member : public std::enable_shared_from_this<Member> {
 public:
  struct Options {
    int min_ranks = 1;
    int root = -1;
    std::vector<std::string> terms = {};
    Seconds silence{10};  // a job starts short of ranks after three times as long
    std::function<std::unique_ptr<Links>(ProcessId own)> link = {};  // by default, PlaceLinks
  };
  enum class Outcome { kWaiting, kInstalled, kFinished, kTooLate };

  // The job's ranks are the places.
  Member(Job job, const Options& options);
  ~Member();

  // Gives up the view that await_view() has given, whose Control then talks to nobody.
  void get_ready();
  // Waits for one tick at most. Throws if no view can come.
  Outcome await_view();
  std::string explain_wait() const;

  // These are about the installed view.
  View view() const;
  std::shared_ptr<Control> open_control();
  bool is_broken() const;
  bool has_applicant() const;
  void note_state();
  void finish();

  // Of a member of the view before.
  bool has_died(ProcessId id) const;
  // Says that it has ended, and closes all sockets.
  void leave();

 private:
  class ViewPeers;
  using Mail = std::vector<std::pair<int, Message>>;  // with each sender's rank

  void serve();
  void take(const Links::Event& event);
  void send_in_view(ProcessId peer, const Message& message);
  void publish();
  void give_reason();
  void note_absences();
  void deliver();
  void check_hope();
  void flush();
  void stop();

  const Job job_;
  const Seconds silence_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  Membership membership_;
  std::unique_ptr<Links> links_;
  std::map<ProcessId, Ballot> speaks_in_;  // the view of each peer's last messages
  std::set<ProcessId> spoken_to_;          // in the installed one
  std::string leaders_reason_;
  Ballot mail_of_;
  Mail mail_;                   // for that view's Control
  std::set<ProcessId> absent_;  // from that view
  std::set<ProcessId> died_;
  Clock::time_point last_arrival_, last_hope_, next_reason_;
  bool has_given_view_ = false, stopping_ = false;

  std::mutex delivering_;  // before mutex_, and before the Control's own
  Peers::Handler handler_;
  Ballot handled_;
  std::thread thread_;
};

}  // namespace pdc
