// Members of an elastic job as threads, on the control channel alone.
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>

#include "core/base/error.h"
#include "core/control/agreement.h"
#include "core/elastic/member.h"

using namespace pdc;

namespace {

// Each has a socket for every other, and a process may have only so many.
constexpr int kMembersInProcess = 16;
constexpr Seconds kPatience{300};

struct Board {
  std::atomic<int> victim{-1};
  std::atomic<int> sizes[kMostPlaces];             // of the view in which each has passed a barrier
  std::atomic<Clock::time_point> at[kMostPlaces];  // when that was, or when it died
};

void live(const Job& job, Board& board) {
  const auto member = std::make_shared<Member>(job, Member::Options{1});
  // As in a job, a view's channel stays until the next has taken its place.
  for (std::unique_ptr<Channel> kept;;) {
    member->get_ready();
    while (member->await_view() != Member::Outcome::kInstalled) continue;
    try {
      kept = std::make_unique<Channel>(member->open_control(), Channel::Patience{kPatience});
      Channel& channel = *kept;
      const Call call{Call::Kind::kBarrier};
      channel.enter(channel.start(call), call);
      require_agreement(channel, {"the same", {}});
      member->note_state();
      board.at[job.rank] = Clock::now();
      board.sizes[job.rank] = channel.job().size();
      // As often as a member looks that waits for a collective.
      for (; board.victim != job.rank && !member->is_broken(); std::this_thread::sleep_for(kTick)) {
      }
      if (board.victim != job.rank) continue;
    } catch (const CommunicationError&) {
      continue;
    }
    board.at[job.rank] = Clock::now();
    return;
  }
}

bool await_members(const Board& board, const std::set<int>& places) {
  const auto deadline = Clock::now() + kPatience;
  const auto is_there = [&](int each) { return size_t(board.sizes[each]) == places.size(); };
  while (!std::all_of(places.begin(), places.end(), is_there)) {
    if (Clock::now() > deadline) return false;
    std::this_thread::sleep_for(kTick);
  }
  return true;
}

}  // namespace

// Gives the seconds from each death until all others have passed a barrier in their next view.
// Every other death is the leader's. Returns whether all have come.
extern "C" bool regroup(int size, int port, int deaths, double* seconds) {
  Board& board =
      *new (mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0))
          Board;
  Job job{0, {}, "", {make_nonce(), "the benchmark"}};
  std::set<int> alive;
  for (int place = 0; place < size; ++place) {
    job.endpoints.push_back(text("127.0.", 1 + place / 200, ".", 1 + place % 200, ":", port));
    alive.insert(place);
  }
  std::vector<pid_t> children;
  for (int first = 0; first < size; first += kMembersInProcess) {
    if (children.emplace_back(checked(fork(), "fork")) > 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (job.rank = first; job.rank < std::min(size, first + kMembersInProcess); ++job.rank) {
      std::thread(live, job, std::ref(board)).detach();
    }
    for (;;) pause();
  }
  bool have_come = await_members(board, alive);
  for (int death = 0; death < deaths && have_come; ++death) {
    std::this_thread::sleep_for(std::chrono::seconds(1));
    board.victim = alive.extract(death % 2 ? *alive.begin() : *alive.rbegin()).value();
    have_come = await_members(board, alive);
    Clock::time_point last;
    for (const int each : alive) last = std::max(last, board.at[each].load());
    seconds[death] = Seconds(last - board.at[board.victim].load()).count();
  }
  for (const pid_t child : children) kill(child, SIGKILL);
  for (const pid_t child : children) waitpid(child, nullptr, 0);
  munmap(&board, sizeof board);
  return have_come;
}
