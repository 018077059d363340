#include "core/collectives/shm_segment.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/base/error.h"
#include "core/control/pairing.h"

namespace pdc {
namespace {

// A byte that carries a descriptor.
struct Parcel {
  char byte = 0;
  iovec data{&byte, sizeof byte};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr message{};

  Parcel() {
    message.msg_iov = &data;
    message.msg_iovlen = 1;
    message.msg_control = control;
    message.msg_controllen = sizeof control;
  }
  Parcel(const Parcel&) = delete;
};

[[noreturn]] void fail_to_share(Channel& channel, int other, const std::string& symptom) {
  channel.fail_in_transport(text("cannot share memory with rank ", channel.job_rank(other), " (",
                                 symptom, "); if it is on another machine, use backend=\"gloo\""));
}

// Between the first rank and each of the others.
std::vector<Fd> connect_locally(Channel& channel, const std::vector<int>& ranks) {
  const int member = std::find(ranks.begin(), ranks.end(), channel.job().rank) - ranks.begin();
  std::vector<int> peers(member == 0 ? ranks.size() - 1 : 1);
  std::iota(peers.begin(), peers.end(), member == 0 ? 1 : 0);
  const auto share = [&](int to, const std::string& value) {
    channel.post(ranks[to], Channel::kShmSocket, value);
  };
  const auto fetch = [&](int from) { return channel.take(ranks[from], Channel::kShmSocket); };
  try {
    return connect_pairs({member, static_cast<int>(ranks.size()), peers, "", channel.key(), share,
                          fetch, [&] { channel.check(); }});
  } catch (const CommunicationError&) {
    throw;
  } catch (const std::runtime_error& error) {
    fail_to_share(channel, ranks[0], error.what());
  }
}

Fd create_and_send(Channel& channel, const std::vector<int>& ranks, size_t bytes) {
  Fd memory([] { return memfd_create("paddle-collective", MFD_CLOEXEC); });
  checked(memory.get(), "create shared memory");
  // Claim the pages now: running out of them later would be a SIGBUS.
  checked(fallocate(memory.get(), 0, 0, bytes), "allocate shared memory");

  Parcel parcel;
  cmsghdr* header = CMSG_FIRSTHDR(&parcel.message);
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  header->cmsg_len = CMSG_LEN(sizeof(int));
  const int fd = memory.get();
  std::memcpy(CMSG_DATA(header), &fd, sizeof fd);

  const std::vector<Fd> sockets = connect_locally(channel, ranks);
  for (size_t i = 1; i < ranks.size(); ++i) {
    if (sendmsg(sockets[i].get(), &parcel.message, MSG_NOSIGNAL) < 0) {
      fail_to_share(channel, ranks[i], errno_text());
    }
  }
  return memory;
}

Fd receive(Channel& channel, const std::vector<int>& ranks) {
  const Fd socket = std::move(connect_locally(channel, ranks)[0]);
  pollfd readable{socket.get(), POLLIN, 0};
  while (poll(&readable, 1, kTick.count()) <= 0) channel.check();
  Parcel parcel;
  Fd memory([&] {
    int fd = -1;
    if (recvmsg(socket.get(), &parcel.message, MSG_CMSG_CLOEXEC) <= 0) return fd;
    if (const cmsghdr* header = CMSG_FIRSTHDR(&parcel.message)) {
      std::memcpy(&fd, CMSG_DATA(header), sizeof fd);
    }
    return fd;
  });
  if (!memory) fail_to_share(channel, ranks[0], "its descriptor did not arrive");
  return memory;
}

}  // namespace

ShmSegment::ShmSegment(Channel& channel, const std::vector<int>& ranks, size_t bytes)
    : bytes_(bytes) {
  const Fd memory = channel.job().rank == ranks[0] ? create_and_send(channel, ranks, bytes)
                                                   : receive(channel, ranks);
  void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  checked(mapped == MAP_FAILED ? -1 : 0, "map shared memory");
  // A forked worker that outlives the job must not keep the memory alive.
  madvise(mapped, bytes, MADV_DONTFORK);
  data_ = static_cast<char*>(mapped);
}

ShmSegment::~ShmSegment() { munmap(data_, bytes_); }

}  // namespace pdc
