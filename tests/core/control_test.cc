// The control channel alone: many ranks, hubs that leave, and what strangers and peers may send.
#include <sys/socket.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <random>
#include <thread>

#include "ranks.h"

using namespace pdc;

namespace {

// Each on an address of its own, so that any number needs only one port.
std::vector<std::shared_ptr<Control>> controls_for(int ranks) {
  Job job{0, {}, "", kTestKey};
  for (int rank = 0; rank < ranks; ++rank) {
    job.endpoints.push_back(text("127.0.", 1 + rank / 200, ".", 1 + rank % 200, ":", first_port));
  }
  std::vector<std::shared_ptr<Control>> controls;
  for (; job.rank < ranks; ++job.rank) controls.push_back(std::make_shared<Control>(job));
  return controls;
}

void meet(Channel& channel, Call call = {Call::Kind::kBarrier}) {
  channel.enter(channel.start(call), call);
  require_agreement(channel, {"same", {}});
  channel.finish();
}

// Runs body(rank, channel) after a rendezvous, and returns each rank's error.
template <typename Body>
std::vector<std::string> on_all(std::vector<std::shared_ptr<Control>>& controls, double timeout,
                                Body body) {
  std::vector<std::string> errors(controls.size());
  std::vector<std::thread> threads;
  for (size_t rank = 0; rank < controls.size(); ++rank) {
    threads.emplace_back([&, rank] {
      try {
        Channel first(controls[rank], {});
        meet(first);
        Channel channel(controls[rank], {Seconds(timeout)});
        body(static_cast<int>(rank), channel);
      } catch (const CommunicationError& error) {
        errors[rank] = error.what();
      }
    });
  }
  for (auto& thread : threads) thread.join();
  return errors;
}

void leave_all(const std::vector<std::shared_ptr<Control>>& controls) {
  for (const auto& control : controls) {
    if (control) control->leave();
  }
}

size_t open_files() {
  const std::filesystem::directory_iterator files("/proc/self/fd");
  return std::distance(begin(files), end(files));
}

}  // namespace

TEST(connections_grow_no_faster_than_the_ranks) {
  constexpr size_t kRanks = 48;
  const size_t before = open_files();
  auto controls = controls_for(kRanks);
  for (const auto& error : on_all(controls, 60, [](int, Channel& channel) { meet(channel); })) {
    CHECK(error.empty());
  }
  // Both ends of each are in this process.
  CHECK(open_files() - before <= kRanks * (3 + 2 * Mesh::kHubs));
  leave_all(controls);
}

TEST(a_death_reaches_ranks_that_have_no_connection_to_it) {
  auto controls = controls_for(9);
  on_all(controls, 60, [](int, Channel& channel) { meet(channel); });
  controls[7].reset();
  Channel channel(controls[8], {});
  try {
    channel.enter(channel.start({}), {});
    channel.take(6, Channel::kPlan);
    CHECK(false);
  } catch (const CommunicationError& error) {
    CHECK(contains(error.what(), controls[8]->job().name(7) + " died"));
  }
  leave_all(controls);
}

TEST(ranks_find_each_other_and_miss_each_other_after_all_hubs_have_left) {
  auto controls = controls_for(9);
  on_all(controls, 60, [](int, Channel& channel) { meet(channel); });
  Channel six(controls[6], {}), eight(controls[8], {});
  for (int rank : {0, 1, 2, 3, 7}) std::exchange(controls[rank], nullptr)->leave();
  // Each calls the other at once.
  const auto left = six.branch(1, {6, 8}), right = eight.branch(1, {6, 8});
  auto met = std::async(std::launch::async, [&] { meet(*left); });
  meet(*right);
  met.get();
  try {
    meet(*eight.branch(2, {7, 8}));
    CHECK(false);
  } catch (const CommunicationError& error) {
    CHECK(contains(error.what(), controls[8]->job().name(7) + " exited"));
  }
  leave_all(controls);
}

TEST(a_timeout_says_who_fell_behind_and_who_went_another_way) {
  auto controls = controls_for(8);
  std::promise<void> failed;
  const auto has_failed = failed.get_future().share();
  std::atomic<int> still_asking{6};
  const auto errors = on_all(controls, 4, [&](int rank, Channel& channel) {
    meet(channel, {Call::Kind::kAllReduce, DType::kByte, -1, 3, Op::kMean, 40});
    Channel other(controls[rank], {});
    if (rank == 6) other.start({Call::Kind::kAllGather});
    if (rank == 5 || rank == 6) return std::shared_future(has_failed).wait();
    try {
      meet(channel, {Call::Kind::kAllReduce, DType::kByte, -1, 0, Op::kMean, 41});
    } catch (const CommunicationError&) {
      if (--still_asking == 0) failed.set_value();
      throw;
    }
  });
  for (int rank : {0, 7}) {
    CHECK(contains(errors[rank], "for " + controls[0]->job().name(5) + ", rank 6 ("));
    CHECK(contains(errors[rank], "Rank 5: fell behind, after all_reduce of bucket 3, step 40."));
    CHECK(contains(errors[rank], "Rank 6: went another way, into all_gather of another program"));
    CHECK(contains(errors[rank], ": in this collective."));
  }
  leave_all(controls);
}

TEST(a_rank_that_waits_in_an_earlier_collective_is_blamed_only_if_no_other_is_missing) {
  Progress waiting;
  waiting.started = 4;
  waiting.finished = 3;
  CHECK(missing_from({{0, std::nullopt}, {1, waiting}}, 5) == std::vector{0});
  CHECK(missing_from({{1, waiting}}, 5) == std::vector{1});
  CHECK(missing_from({{1, waiting}}, 4).empty());
}

TEST(random_messages_from_a_peer_never_crash_a_rank) {
  std::mt19937_64 random(1);
  const Job job{0, {text("127.0.1.1:", first_port), text("127.0.1.2:", first_port)}, "", kTestKey};
  Job other = job;
  other.rank = 1;
  const auto control = std::make_shared<Control>(job);
  std::atomic<int> answers{0};
  Mesh peer(other, [&](int, const auto& message) {
    if (message && message->type == Message::Type::kTime && message->number == 12345) ++answers;
  });
  Channel channel(control, {});
  for (int turn = 0; turn < 5000; ++turn) {
    const auto small = [&] { return random() % 8 == 0 ? random() : random() % 3; };
    std::string body(random() % 2 ? sizeof(Progress) : random() % 100, 0);
    for (char& byte : body) byte = random() % 16 == 0 ? random() : 0;
    const auto type = static_cast<uint32_t>(Message::Type::kHandshake) + random() % 11;
    peer.send(0, {static_cast<Message::Type>(type), small(), small(), body, small()});
    if (turn % 1000 == 999) compare_ranks(control->survey(1, Control::Asking::kAll), 1, {});
  }
  peer.send(0, {Message::Type::kTimeAsk, 0, 12345});
  for (int tick = 0; answers == 0 && tick < 600; ++tick) std::this_thread::sleep_for(kTick);
  CHECK(answers == 1);
}

TEST(a_link_gives_whole_messages_or_breaks_whatever_its_bytes) {
  std::mt19937_64 random(2);
  for (int turn = 0; turn < 3000; ++turn) {
    int ends[2], inner[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, inner) == 0);
    const Fd raw([&] { return ends[0]; }), tap([&] { return inner[1]; });
    Link link(Fd([&] { return ends[1]; })), writer(Fd([&] { return inner[0]; }));
    if (turn % 2) link.read_ahead();
    const Message sent{Message::Type::kMail, random(), random(), std::string(random() % 64, 'x')};
    for (int i = 0; i < 3; ++i) writer.queue(sent);
    writer.flush();
    std::string bytes(1000, 0);
    bytes.resize(read(tap.get(), bytes.data(), bytes.size()));
    const size_t damaged = random() % (2 * bytes.size());
    if (damaged < bytes.size()) bytes[damaged] ^= 1 + random() % 255;

    size_t intact = 0;
    for (size_t at = 0, piece; at < bytes.size(); at += piece) {
      piece = write(raw.get(), &bytes[at], std::min<size_t>(1 + random() % 50, bytes.size() - at));
      while (const auto message = link.receive(64)) {
        CHECK(message->body.size() <= 64);
        intact += message->body == sent.body && message->number == sent.number;
      }
    }
    CHECK(intact >= std::min<size_t>(3, 3 * damaged / bytes.size()));
    CHECK(damaged < bytes.size() || !link.broken());
  }
}

TEST(a_timeline_keeps_two_parts_and_each_begins_with_the_declarations) {
  const auto folder = std::filesystem::temp_directory_path() / "parts";
  Timeline timeline(folder, {0, {"127.0.0.1:1"}, ""}, 7, nullptr, 1000);
  timeline.declare(1, "declared\n");
  for (int event = 0; event < 1000; ++event) {
    timeline.add(text("event ", event, "\n"));
    timeline.flush();
  }
  std::string all;
  int parts = 0;
  for (const auto& file : std::filesystem::directory_iterator(folder)) {
    const std::string part = text(std::ifstream(file.path()).rdbuf());
    CHECK(part.size() < 1300 && contains(part, "declared\n") && contains(part, "\"version\":2"));
    all += part;
    ++parts;
  }
  CHECK(parts == 2 && contains(all, "event 999\n") && contains(all, "event 920\n"));
}
