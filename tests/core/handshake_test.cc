// The proof of the job's key, against recordings, mirrors, relays and floods.
#include <poll.h>
#include <unistd.h>

#include <deque>
#include <thread>

#include "core/control/handshake.h"
#include "core/control/pairing.h"
#include "ranks.h"

using namespace pdc;

namespace {

using Shaken = Handshake::State;
const Key kAnotherKey{"the key of some other user", "elsewhere"};
const Message kGreeting{Message::Type::kHello, 0, 0, "of the job"};
constexpr size_t kHeaderBytes = 32;

std::string drain(const Fd& socket) {
  std::string bytes(4096, 0);
  bytes.resize(std::max<ssize_t>(0, read(socket.get(), bytes.data(), bytes.size())));
  return bytes;
}

void pour(const Fd& socket, const std::string& bytes) {
  send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
}

void await_readable(const Fd& socket) {
  pollfd readable{socket.get(), POLLIN, 0};
  CHECK(poll(&readable, 1, 30'000) == 1);
}

// One end of a handshake, with the test at the other. These sockets have no names, so all have the
// same route, and only nonces and steps tell their handshakes apart.
struct Tapped {
  Tapped(bool calls, const Key& key = kTestKey, const std::string& purpose = "test") {
    int ends[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    tap = Fd([&] { return ends[0]; });
    Fd own([&] { return ends[1]; });
    const auto peer = SocketAddress::of_peer(ends[1]);
    handshake = calls ? Handshake::call(key, purpose, std::move(own), peer)
                      : Handshake::answer(key, purpose, std::move(own));
  }

  std::string reply_to(const std::string& bytes) {
    pour(tap, bytes);
    state = handshake->advance(kGreeting);
    return drain(tap);
  }

  Fd tap;
  std::optional<Handshake> handshake;
  Shaken state = Shaken::kUnderWay;
};

struct Recording {
  Recording(Tapped& caller, Tapped& listener)
      : knock(caller.reply_to("")),
        answer(listener.reply_to(knock)),
        proof(caller.reply_to(answer)) {
    listener.reply_to(proof);
  }
  const std::string knock, answer, proof;
};

Fd listen_at(const SocketAddress& address) {
  Fd socket = open_stream_socket(address.family());
  CHECK(bind(socket.get(), address.get(), address.length) == 0 && listen(socket.get(), 8) == 0);
  return socket;
}

Fd call_at(const SocketAddress& address) {
  Fd socket = open_stream_socket(address.family());
  connect(socket.get(), address.get(), address.length);
  return socket;
}

Fd next_caller(const Fd& listener) {
  await_readable(listener);
  return accept_from(listener.get());
}

// Calls an address for as long as it lives: in silence, with junk, and with another key.
class Flood {
 public:
  explicit Flood(const SocketAddress& address) : thread_([=] { run(address); }) {
    while (calls_ < 3 * Handshake::kMaxStrangers) std::this_thread::yield();
  }
  ~Flood() {
    is_over_ = true;
    thread_.join();
  }

 private:
  void run(const SocketAddress& address) {
    for (std::deque<Fd> held; !is_over_; ++calls_) {
      Fd socket = call_at(address);
      if (calls_ % 8 == 1) pour(socket, std::string(calls_ % 200, 'x'));
      if (calls_ % 8 == 2) {
        socket = Handshake::call(kAnotherKey, "", std::move(socket), address).link().release();
      }
      held.push_back(std::move(socket));
      if (held.size() > 4 * Handshake::kMaxStrangers) held.pop_front();
    }
  }

  std::atomic<size_t> calls_{0};
  std::atomic<bool> is_over_{false};
  std::thread thread_;
};

Job job_of_two(int rank, const Key& key = kTestKey) {
  return {rank, {text("127.0.1.1:", first_port), text("127.0.1.2:", first_port)}, "", key};
}

SocketAddress endpoint_of_rank_1() { return {"127.0.1.2", text(first_port)}; }

template <typename Condition>
void await_that(Condition holds) {
  const auto deadline = Clock::now() + std::chrono::seconds(30);
  for (; !holds(); std::this_thread::sleep_for(kTick / 10)) CHECK(Clock::now() < deadline);
}

void ignore_message(int, const std::optional<Message>&) {}

}  // namespace

TEST(a_key_signs_with_hmac_sha256) {
  // RFC 4231, case 2.
  const std::string signature = Key("Jefe", "").sign("what do ya want for nothing?");
  CHECK(signature.substr(0, 4) == "\x5b\xdc\xc1\x46" && signature.substr(28) == "\x64\xec\x38\x43");
}

TEST(a_handshake_late_in_the_exit_breaks_and_leaves_libcrypto_alone) {
  std::atexit([] {
    Tapped caller(true);
    if (!caller.reply_to("").empty() || caller.state != Shaken::kBroken) _exit(1);
  });
  kTestKey.sign("the first use");
}

TEST(ends_with_one_key_prove_it_and_only_then_is_the_greeting_sent) {
  Tapped caller(true), listener(false);
  const Recording heard(caller, listener);
  CHECK(caller.state == Shaken::kProven && listener.state == Shaken::kProven);
  CHECK(!contains(heard.knock + heard.answer, kGreeting.body));
  CHECK(listener.handshake->link().receive(64).value().body == kGreeting.body);
}

TEST(another_key_or_purpose_is_refused_on_both_sides_and_gets_no_signature) {
  for (const bool has_key : {false, true}) {
    Tapped caller(true, has_key ? kTestKey : kAnotherKey, has_key ? "other" : "test");
    Tapped listener(false);
    const Recording heard(caller, listener);
    CHECK(caller.state == Shaken::kOtherKey && listener.state == Shaken::kOtherKey);
    CHECK(heard.answer.size() == kHeaderBytes && heard.proof.empty());
  }
}

TEST(a_recorded_handshake_does_not_work_twice_for_either_end) {
  Tapped first_caller(true), first_listener(false), caller(true), listener(false);
  const Recording heard(first_caller, first_listener);
  listener.reply_to(heard.knock);
  listener.reply_to(heard.proof);
  CHECK(listener.state == Shaken::kOtherKey);
  caller.reply_to("");
  CHECK(caller.reply_to(heard.answer).empty() && caller.state == Shaken::kOtherKey);
}

TEST(an_end_does_not_take_its_own_signature_for_the_others) {
  Tapped first_caller(true), first_listener(false), caller(true), listener(false);
  const Recording heard(first_caller, first_listener);
  const std::string answer = listener.reply_to(heard.knock);
  listener.reply_to(heard.proof.substr(0, kHeaderBytes) +
                    answer.substr(kHeaderBytes + kNonceBytes));
  CHECK(listener.state == Shaken::kOtherKey);
  const std::string knock = caller.reply_to("");
  caller.reply_to(heard.answer.substr(0, kHeaderBytes) +
                  knock.substr(kHeaderBytes, kNonceBytes + Key::kSignatureBytes));
  CHECK(caller.state == Shaken::kOtherKey);
}

TEST(a_handshake_with_a_changed_nonce_or_signature_proves_nothing) {
  const size_t signed_bytes[] = {kNonceBytes + Key::kSignatureBytes,
                                 kNonceBytes + Key::kSignatureBytes, Key::kSignatureBytes};
  for (int step = 0; step < 3; ++step) {
    for (size_t at = 0; at < signed_bytes[step]; ++at) {
      Tapped caller(true), listener(false);
      std::string bytes = caller.reply_to("");
      for (int turn = 0; turn < 3; ++turn) {
        if (turn == step) bytes.at(kHeaderBytes + at) ^= 1;
        bytes = (turn == 1 ? caller : listener).reply_to(bytes);
      }
      CHECK(listener.state != Shaken::kProven && (step == 2 || caller.state != Shaken::kProven));
    }
  }
}

TEST(a_handshake_survives_any_steps_and_sizes) {
  for (uint64_t step = 0; step < 7; ++step) {
    for (size_t size = 0; size < 100; ++size) {
      for (const bool calls : {false, true}) {
        Tapped end(calls);
        Link link(std::move(end.tap));
        link.queue({Message::Type::kHandshake, 0, step, std::string(size, 0)});
        link.flush();
        const Shaken state = end.handshake->advance(kGreeting);
        CHECK(state != Shaken::kProven && state != Shaken::kUnderWay);
      }
    }
  }
}

TEST(whoever_held_a_ranks_port_before_it_can_neither_relay_to_it_nor_keep_it_out) {
  const Job first = job_of_two(0), second = job_of_two(1);
  Fd squatter = listen_at(endpoint_of_rank_1());
  Mesh zero(first, ignore_message);
  const Fd from_zero = next_caller(squatter);
  await_readable(from_zero);
  const std::string knock = drain(from_zero);
  squatter = Fd();

  Mesh one(second, ignore_message);
  const Fd to_one = call_at(endpoint_of_rank_1());
  pour(to_one, knock);
  await_readable(to_one);
  CHECK(drain(to_one).size() == kHeaderBytes);
  await_that([&] { return zero.has_connected(1) && one.has_connected(0); });
  CHECK(drain(from_zero).empty());
}

TEST(a_relay_is_told_from_another_key) {
  const Job second = job_of_two(1);
  Mesh one(second, ignore_message);
  const SocketAddress elsewhere("127.0.1.3", text(first_port));
  auto caller = Handshake::call(kTestKey, "paddle-collective control",
                                call_at(endpoint_of_rank_1()), elsewhere);
  await_that([&] { return caller.advance(kGreeting) == Shaken::kRelayed; });
  CHECK(contains(one.refusal(), "went through a relay"));
}

TEST(a_rank_with_another_key_is_named_until_the_real_one_has_come) {
  const Job first = job_of_two(0), second = job_of_two(1), other = job_of_two(1, kAnotherKey);
  Mesh zero(first, ignore_message);
  {
    Mesh impostor(other, ignore_message);
    await_that([&] { return !zero.refusal().empty() && !impostor.refusal().empty(); });
    CHECK(contains(zero.refusal(), first.name(1) + " has another key"));
    CHECK(!zero.has_connected(1) && !impostor.has_connected(0));
  }
  Mesh one(second, ignore_message);
  await_that([&] { return zero.has_connected(1); });
  CHECK(zero.refusal().empty());
}

TEST(ranks_meet_in_a_flood) {
  const Job first = job_of_two(0), second = job_of_two(1);
  Mesh one(second, ignore_message);
  const Flood flood(endpoint_of_rank_1());
  Mesh zero(first, ignore_message);
  await_that([&] { return zero.has_connected(1) && one.has_connected(0); });
}

TEST(members_pair_up_in_a_flood_and_each_socket_leads_to_its_member) {
  constexpr int kMembers = 4;
  for (const std::string address : {"", "127.0.0.1"}) {
    const int listeners = address.empty() ? 1 : kMembers - 1;
    std::promise<std::string> shared[kMembers];
    std::vector<std::shared_future<std::string>> invitations;
    for (auto& each : shared) invitations.push_back(each.get_future());
    const auto deadline = Clock::now() + std::chrono::seconds(60);
    const auto pair_up = [&, invitations](int member) {
      std::optional<Flood> flood;
      std::vector<int> peers;
      for (int other = 0; other < kMembers; ++other) {
        if (other != member && std::min(other, member) < listeners) peers.push_back(other);
      }
      const auto share = [&](int to, const std::string& value) {
        if (to != peers.back()) return;
        if (member == 0) flood.emplace(SocketAddress::from_bytes(value.substr(kNonceBytes)));
        shared[member].set_value(value);
      };
      const auto fetch = [&](int from) { return invitations[from].get(); };
      const auto check = [&] { CHECK(Clock::now() < deadline); };
      const auto sockets =
          connect_pairs({member, kMembers, peers, address, kTestKey, share, fetch, check});
      for (const Fd& socket : sockets) pour(socket, text(member));
      for (int other = 0; other < kMembers; ++other) {
        CHECK(bool(sockets[other]) == (other != member && std::min(other, member) < listeners));
        if (!sockets[other]) continue;
        await_readable(sockets[other]);
        CHECK(drain(sockets[other]) == text(other));
      }
    };
    std::vector<std::future<void>> members;
    for (int member = 0; member < kMembers; ++member) {
      members.push_back(std::async(std::launch::async, pair_up, member));
    }
    for (auto& member : members) member.get();
  }
}

TEST(a_member_that_cannot_be_reached_is_an_error_and_no_wait) {
  const std::string invitation = make_nonce() + endpoint_of_rank_1().bytes();
  int looks = 0;
  try {
    connect_pairs({1,
                   2,
                   {0},
                   "127.0.0.1",
                   kTestKey,
                   nullptr,
                   [&](int) { return invitation; },
                   [&] { CHECK(++looks < 100); }});
    CHECK(false);
  } catch (const std::runtime_error& error) {
    CHECK(contains(error.what(), "cannot connect to 127.0.1.2: Connection refused"));
  }
}
