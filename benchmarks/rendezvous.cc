// Ranks as threads, on the control channel alone. Each has a loopback address of its own.
#include <future>
#include <thread>

#include "core/base/error.h"
#include "core/control/agreement.h"

using namespace pdc;

// The seconds until all ranks have met and then passed a barrier, or -1 after an error.
extern "C" double rendezvous(int ranks, int port) {
  Job job;
  job.key = {make_nonce(), "the benchmark"};
  for (int rank = 0; rank < ranks; ++rank) {
    job.endpoints.push_back(text("127.0.", 1 + rank / 200, ".", 1 + rank % 200, ":", port));
  }
  struct Member {
    std::shared_ptr<Control> control;
    std::unique_ptr<Channel> channel;
  };
  const auto began = Clock::now();
  std::vector<std::future<Member>> threads;
  for (; job.rank < ranks; ++job.rank) {
    threads.push_back(std::async(std::launch::async, [job]() mutable {
      Member member{std::make_shared<Control>(std::move(job)), nullptr};
      member.channel = std::make_unique<Channel>(member.control, Channel::Patience{Seconds(60)});
      for (const Call call : {Call{Call::Kind::kInit}, Call{Call::Kind::kBarrier}}) {
        member.channel->enter(member.channel->start(call), call);
        require_agreement(*member.channel, {"the same", {}});
        member.channel->finish();
      }
      return member;
    }));
  }
  std::vector<Member> members;
  try {
    for (auto& thread : threads) members.push_back(thread.get());
  } catch (const CommunicationError& error) {
    log(error.what());
    return -1;
  }
  const Seconds taken = Clock::now() - began;
  for (const Member& member : members) member.control->leave();
  return taken.count();
}
