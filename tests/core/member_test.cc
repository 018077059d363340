// Members as threads, on real sockets.
#include "core/elastic/member.h"

#include "ranks.h"

namespace {

std::shared_ptr<pdc::Member> member_at(int place, int places) {
  pdc::Job job{place, {}, "", kTestKey};
  for (int each = 0; each < places; ++each) {
    job.endpoints.push_back(pdc::text("127.0.1.", 1 + each, ":", first_port));
  }
  return std::make_shared<pdc::Member>(job, pdc::Member::Options{places});
}

// All regroup, and then agree on something in their new view.
void regroup(const std::vector<std::shared_ptr<pdc::Member>>& members) {
  std::vector<std::future<void>> all;
  for (const auto& member : members) {
    all.push_back(std::async(std::launch::async, [member] {
      member->get_ready();
      const auto deadline = pdc::Clock::now() + std::chrono::seconds(60);
      while (member->await_view() != pdc::Member::Outcome::kInstalled) {
        CHECK(pdc::Clock::now() < deadline);
      }
      pdc::Channel channel(member->open_control(), {pdc::Seconds(60)});
      const pdc::Call call{pdc::Call::Kind::kBarrier};
      channel.enter(channel.start(call), call);
      pdc::require_agreement(channel, {"same", {}});
      channel.finish();
      member->note_state();
    }));
  }
  for (auto& each : all) each.get();
}

}  // namespace

TEST(members_are_replaced_one_by_one_and_leave_nothing_behind) {
  constexpr int kPlaces = 4;
  std::vector<std::shared_ptr<pdc::Member>> members;
  for (int place = 0; place < kPlaces; ++place) members.push_back(member_at(place, kPlaces));
  regroup(members);
  const long files = entries_in("/proc/self/fd"), threads = entries_in("/proc/self/task");
  for (int change = 0; change < 40; ++change) {
    const int place = change % kPlaces;
    const pdc::ProcessId id = members[0]->view().members[place].id;
    if (change % 3 == 0) members[place]->leave();
    members[place].reset();
    const auto& witness = members[(place + 1) % kPlaces];
    while (!witness->has_died(id)) std::this_thread::yield();
    CHECK(witness->is_broken());
    members[place] = member_at(place, kPlaces);
    regroup(members);
    const pdc::View view = witness->view();
    for (const auto& each : view.members) {
      CHECK(each.has_state == (pdc::place_of(each.id) != place));
    }
  }
  // A few calls may be under way.
  CHECK(entries_in("/proc/self/fd") <= files + 4 * kPlaces);
  CHECK(entries_in("/proc/self/task") <= threads + kPlaces);
}
