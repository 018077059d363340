#include <iostream>
#include <random>
#include <unordered_set>

#include "world.h"

namespace {

using Move = World::Move;

// Goes through every order of what happens by itself, and of up to so many faults of any kind.
// No link ever holds many more messages than `backlog`.
void explore(int places, int faults, size_t backlog, bool is_new = false) {
  std::unordered_set<uint64_t> seen;
  std::vector<std::pair<World, int>> pending{{World(places, 1, is_new), 0}};
  while (!pending.empty()) {
    const World world = std::move(pending.back().first);
    const int done = pending.back().second;
    pending.pop_back();
    const auto go = [&](const Move& move, int count) {
      World next = world;
      next.make(move);
      if (seen.insert(next.hash() + count).second) pending.emplace_back(std::move(next), count);
    };
    if (const auto overdue = world.overdue(backlog)) {
      go(*overdue, done);
      continue;
    }
    const std::vector<Move> moves = world.moves();
    for (const Move& move : moves) go(move, done);
    for (const Move& move : done < faults ? world.faults() : std::vector<Move>())
      go(move, done + 1);
    if (!moves.empty()) continue;
    world.check_nobody_waits_in_vain();
    if (done <= 1 && !is_new) CHECK(static_cast<int>(world.trainers().size()) == places - done);
  }
  std::cout << places << " places, " << faults << " faults: " << seen.size() << " states"
            << std::endl;
}

void settle(World& world) {
  for (auto all = world.moves(); !all.empty(); all = world.moves()) world.make(all[0]);
  world.check_nobody_waits_in_vain();
}

void follow_seed(uint64_t seed) {
  std::mt19937_64 random(seed);
  const int places = 3 + random() % 4;
  World world(places, 1 + random() % 3, random() % 4 == 0);
  for (int faults = 1 + random() % 12, calm = 0;; ++calm) {
    std::vector<Move> moves = world.moves();
    if (moves.empty()) world.check_nobody_waits_in_vain();
    if (faults > 0 && (moves.empty() || random() % (8 * places) == 0)) {
      moves = world.faults();
      --faults, calm = 0;
    }
    if (moves.empty()) break;
    CHECK(calm < 100'000);
    // Some processes are far slower than others.
    const size_t at = seed % 2 ? random() : std::min(random() % moves.size(), random() % 4);
    world.make(moves[at % moves.size()]);
  }
  for (const Move& move : world.faults()) {
    if (move.kind == Move::kMend || move.kind == Move::kRestart) world.make(move);
  }
  settle(world);
}

}  // namespace

TEST(seeded_faults_never_let_two_groups_go_on_or_a_newcomer_give_state) {
  for (uint64_t seed = 0; seed < (is_full_test() ? 20'000 : 40); ++seed) {
    try {
      follow_seed(seed);
    } catch (const std::exception& error) {
      throw std::logic_error(pdc::text("seed ", seed, ": ", error.what()));
    }
  }
}

TEST(in_every_order_of_messages_and_faults_one_group_at_most_goes_on) {
  explore(3, 1, SIZE_MAX);
  explore(4, 1, 0);
  if (!is_full_test()) return;
  explore(3, 2, SIZE_MAX);
  explore(4, 1, SIZE_MAX);
  explore(3, 1, 0, true);
  explore(3, 3, 0);
  explore(4, 2, 0);
  explore(5, 1, SIZE_MAX);
}

TEST(a_death_counts_only_with_all_that_the_dead_had_accepted) {
  // Ranks 0 to 2 might go on without 3 and 4, and those two then without the dead 1 and 2.
  for (uint64_t seed = 0; seed < (is_full_test() ? 3000 : 20); ++seed) {
    std::mt19937_64 random(seed);
    World world(5, 1);
    const std::vector<Move> faults{
        {Move::kCut, 0, 3}, {Move::kCut, 0, 4}, {Move::kKill, 1}, {Move::kKill, 2}};
    // Until those deaths, the last two hear nothing.
    const auto is_late = [](const Move& move) {
      return move.kind == Move::kHear && move.place > 2;
    };
    for (const Move& fault : faults) {
      world.make(fault);
      for (int count = random() % 200; count > 0; --count) {
        std::vector<Move> moves = world.moves();
        moves.erase(std::remove_if(moves.begin(), moves.end(), is_late), moves.end());
        if (!moves.empty()) world.make(moves[random() % moves.size()]);
      }
    }
    for (auto all = world.moves(); !all.empty(); all = world.moves()) {
      world.make(all[random() % all.size()]);
    }
  }
}

TEST(a_job_of_one_place_starts_at_once) { CHECK(World(1, 1).trainers().size() == 1); }

TEST(halves_wait_for_each_other_and_go_on_together) {
  World world(4, 1);
  for (const auto kind : {Move::kCut, Move::kMend}) {
    for (int place : {0, 1}) {
      for (int peer : {2, 3}) world.make({kind, place, peer});
    }
    settle(world);
    CHECK(world.trainers().size() == (kind == Move::kCut ? 0 : 4));
  }
}

TEST(a_status_that_is_cut_short_is_none) {
  pdc::Status status;
  status.history.commit({{1, 2}, 3, {{256, 0, true}, {257, 1, false}}});
  const std::string bytes = status.bytes();
  CHECK(pdc::Status::in(bytes)->bytes() == bytes);
  for (size_t size = 0; size < bytes.size(); ++size) CHECK(!pdc::Status::in(bytes.substr(0, size)));
}
