#include "core/collectives/shm_segment.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cstring>
#include <random>

#include "core/base/error.h"
#include "core/base/fd.h"

namespace pdc {
namespace {

// A datagram that carries a descriptor, and a secret that shows who sent it.
struct Parcel {
  uint64_t secret = 0;
  iovec data{&secret, sizeof secret};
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

Fd open_local_socket() {
  Fd fd([] { return socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0); });
  checked(fd.get(), "open a local socket");
  return fd;
}

Fd create_and_send(Channel& channel, const std::vector<int>& ranks, size_t bytes) {
  Fd memory([] { return memfd_create("paddle-collective", MFD_CLOEXEC); });
  checked(memory.get(), "create shared memory");
  // Claim the pages now: running out of them later would be a SIGBUS.
  checked(fallocate(memory.get(), 0, 0, bytes), "allocate shared memory");

  Parcel parcel;
  std::random_device random;
  parcel.secret = std::uniform_int_distribution<uint64_t>()(random);
  cmsghdr* header = CMSG_FIRSTHDR(&parcel.message);
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  header->cmsg_len = CMSG_LEN(sizeof(int));
  const int fd = memory.get();
  std::memcpy(CMSG_DATA(header), &fd, sizeof fd);

  for (size_t i = 1; i < ranks.size(); ++i) {
    std::string address = channel.take(ranks[i], Channel::kShmSocket);
    parcel.message.msg_name = address.data();
    parcel.message.msg_namelen = address.size();
    channel.post(ranks[i], Channel::kShmSecret, std::to_string(parcel.secret));
    if (sendmsg(open_local_socket().get(), &parcel.message, 0) < 0) {
      channel.fail_in_transport(text("cannot share memory with rank ", ranks[i], " (", errno_text(),
                                     "); if it is on another machine, use backend=\"gloo\""));
    }
  }
  return memory;
}

Fd receive(Channel& channel, int sender) {
  const Fd socket = open_local_socket();
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  // With no path, the kernel picks a name in the abstract namespace.
  checked(bind(socket.get(), generic, sizeof address.sun_family), "bind a local socket");
  socklen_t length = sizeof address;
  checked(getsockname(socket.get(), generic, &length), "name a local socket");
  channel.post(sender, Channel::kShmSocket, {reinterpret_cast<char*>(&address), length});
  const std::string secret = channel.take(sender, Channel::kShmSecret);

  for (;; channel.check()) {
    pollfd readable{socket.get(), POLLIN, 0};
    poll(&readable, 1, kTick.count());
    Parcel parcel;
    Fd memory([&] {
      int fd = -1;
      if (recvmsg(socket.get(), &parcel.message, MSG_CMSG_CLOEXEC) < 0) return fd;
      if (const cmsghdr* header = CMSG_FIRSTHDR(&parcel.message)) {
        std::memcpy(&fd, CMSG_DATA(header), sizeof fd);
      }
      return fd;
    });
    if (memory && std::to_string(parcel.secret) == secret) return memory;
  }
}

}  // namespace

ShmSegment::ShmSegment(Channel& channel, const std::vector<int>& ranks, size_t bytes)
    : bytes_(bytes) {
  const Fd memory = channel.job().rank == ranks[0] ? create_and_send(channel, ranks, bytes)
                                                   : receive(channel, ranks[0]);
  void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  checked(mapped == MAP_FAILED ? -1 : 0, "map shared memory");
  // A forked worker that outlives the job must not keep the memory alive.
  madvise(mapped, bytes, MADV_DONTFORK);
  data_ = static_cast<char*>(mapped);
}

ShmSegment::~ShmSegment() { munmap(data_, bytes_); }

}  // namespace pdc
