// Left to itself, Gloo opens a listener for each peer, and its device's thread takes the first
// caller for that peer. So we make the connections, and put each in the place of a listener. All of
// Gloo's set-up runs on the device's thread, which therefore cannot accept anyone meanwhile.
#include "gloo_context.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cstring>
#include <future>

#include "core/base/error.h"
#include "core/control/listeners.h"
#include "gloo_line.h"
#include "paddle/phi/core/distributed/store/gloo_store.h"

namespace pdc {
namespace {

namespace transport = gloo::transport;

Fd duplicate(int socket) {
  Fd second([&] { return fcntl(socket, F_DUPFD_CLOEXEC, 0); });
  checked(second.get(), "duplicate a socket");
  return second;
}

// Gloo's thread spins on a readable socket for as long as another holds that pair's lock. With no
// core to spare it does so in that thread's place, until the scheduler's next tick. So it sleeps.
class Patience : public transport::tcp::Handler {
 public:
  explicit Patience(std::shared_ptr<std::timed_mutex> posting) : posting_(std::move(posting)) {}

  // The registration outlives the second descriptor, and ends with the connection.
  void watch(transport::tcp::Device& device, int socket) {
    device.registerDescriptor(duplicate(socket).get(), EPOLLIN | EPOLLET, this);
  }

 private:
  // Not for long: a send that fails waits for this thread.
  void handleEvents(int) override {
    std::unique_lock lock(*posting_, std::chrono::milliseconds(2));
  }

  const std::shared_ptr<std::timed_mutex> posting_;
};

// A pair that fails to answer a peer throws on the device's thread, where Gloo catches nothing, and
// the process would abort. Pairs register themselves as handlers, so each gets a copy of its
// virtual table, in which we stand before handleEvents().
class Safeguard {
 public:
  static inline thread_local std::function<void()> on_failure;

  static void add_to(transport::Pair& pair) {
    auto& entries = *reinterpret_cast<const void**>(&dynamic_cast<transport::tcp::Handler&>(pair));
    static const Table table = [&] {
      Table copy;
      std::memcpy(&copy, static_cast<const char*>(entries) - offsetof(Table, destructors),
                  sizeof copy);
      real_ = std::exchange(copy.handle_events, handle_events);
      return copy;
    }();
    entries = table.destructors;
  }

 private:
  using Handle = void (*)(transport::tcp::Handler*, int events);
  struct Table {
    void *offset_to_top, *type, *destructors[2];
    Handle handle_events;
  };

  static void handle_events(transport::tcp::Handler* pair, int events) {
    try {
      real_(pair, events);
    } catch (const std::exception&) {
      if (on_failure) on_failure();
    }
  }

  static inline Handle real_;
};

// The real device, and a way to the pairs that Gloo makes on it.
class OpenDevice : public transport::Device {
 public:
  OpenDevice(const std::string& address, std::shared_ptr<std::timed_mutex> posting)
      : patience_(std::move(posting)), real_(phi::distributed::CreateDeviceForHostname(address)) {}

  std::string str() const override { return real_->str(); }
  const std::string& getPCIBusID() const override { return real_->getPCIBusID(); }
  int getInterfaceSpeed() const override { return real_->getInterfaceSpeed(); }
  bool hasGPUDirect() const override { return real_->hasGPUDirect(); }
  std::shared_ptr<transport::Context> createContext(int rank, int size) override {
    const auto context = real_->createContext(rank, size);
    context_ = context;
    return context;
  }

  transport::tcp::Device& real() { return static_cast<transport::tcp::Device&>(*real_); }
  void watch(int socket) { patience_.watch(real(), socket); }
  transport::tcp::Pair& pair(int member) {
    return static_cast<transport::tcp::Pair&>(*context_.lock()->getPair(member));
  }

 private:
  Patience patience_;
  const std::shared_ptr<transport::Device> real_;
  std::weak_ptr<transport::Context> context_;
};

// Runs a function on a device's thread.
class Errand : public transport::tcp::Handler {
 public:
  Errand(transport::tcp::Device& device, std::function<void()> work)
      : device_(device), work_(std::move(work)) {}

  void run() {
    auto done = work_.get_future();
    device_.registerDescriptor(checked(ready_.get(), "create an eventfd"), EPOLLIN, this);
    done.get();
  }

 private:
  void handleEvents(int) override {
    device_.unregisterDescriptor(ready_.get());
    std::exchange(work_, {})();  // this object may be gone as soon as the work is done
  }

  transport::tcp::Device& device_;
  std::packaged_task<void()> work_;
  const Fd ready_{[] { return eventfd(1, EFD_CLOEXEC); }};
};

enum class Mode { kAsynchronous, kSynchronous };

// Stands in for Gloo's rendezvous. Once it has its listeners, a member stores their addresses: one
// for each other member, of equal sizes, each beginning with a sockaddr_storage.
class HandOver : public phi::distributed::Store {
 public:
  HandOver(OpenDevice& device, std::vector<Fd> sockets, Mode mode)
      : device_(device), sockets_(std::move(sockets)), mode_(mode) {}

  void set(const std::string&, const std::vector<uint8_t>& addresses) override {
    answer_ = addresses;
    ListenerSearch listeners;
    size_t at = 0;
    for (size_t member = 0; member < sockets_.size(); ++member) {
      if (!sockets_[member]) continue;
      sockaddr_storage address;
      std::memcpy(&address, &answer_.at(at), sizeof address);
      const size_t length =
          address.ss_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
      replace(
          listeners.find(SocketAddress::from_bytes({reinterpret_cast<char*>(&address), length})),
          member);
      // A pair calls only a peer whose address is below its own. Otherwise it waits until it is
      // connected, which it now is. So the answer is the highest address of the family.
      std::memset(&answer_[at + sizeof address.ss_family], 0xff,
                  sizeof address - sizeof address.ss_family);
      at += addresses.size() / (sockets_.size() - 1);
    }
  }
  void wait(const std::string&) override {}
  std::vector<uint8_t> get(const std::string&) override { return answer_; }

 private:
  void replace(int listener, int member) {
    if (listener < 0) {
      throw CommunicationError(
          "this Paddle's Gloo does not connect as we expect. Use Paddle 2.6.2, or 3.0 to 3.3.");
    }
    device_.real().unregisterDescriptor(listener);
    const Fd socket = std::move(sockets_[member]);
    checked(dup3(socket.get(), listener, O_CLOEXEC), "hand a connection to Gloo");
    Safeguard::add_to(device_.pair(member));
    device_.pair(member).handleConnected();
    mode_ == Mode::kSynchronous ? device_.pair(member).setSync(true, false)
                                : device_.watch(listener);
  }

  OpenDevice& device_;
  std::vector<Fd> sockets_;
  const Mode mode_;
  std::vector<uint8_t> answer_;
};

// `sockets` are by rank.
GlooContext context_over(const std::shared_ptr<OpenDevice>& device, int rank,
                         std::vector<Fd> sockets, Mode mode = Mode::kAsynchronous) {
  const int size = sockets.size();
  const auto store = std::make_shared<phi::distributed::GlooStore>(
      std::make_shared<HandOver>(*device, std::move(sockets), mode));
  GlooContext context;
  Errand(device->real(), [&] {
    context = std::make_unique<phi::distributed::GlooCommContext>(rank, size, store, device);
  }).run();
  return context;
}

}  // namespace

GlooContext connect_all(TransportSetup setup) {
  setup.peers.clear();
  for (int member = 0; member < setup.size; ++member) {
    if (member != setup.member) setup.peers.push_back(member);
  }
  const auto device =
      std::make_shared<OpenDevice>(setup.address, std::make_shared<std::timed_mutex>());
  return context_over(device, setup.member, connect_pairs(setup));
}

std::vector<GlooPeer> connect_each(const TransportSetup& setup,
                                   std::shared_ptr<std::timed_mutex> posting,
                                   const std::function<void()>& on_failure) {
  const auto device = std::make_shared<OpenDevice>(setup.address, std::move(posting));
  Errand(device->real(), [&] { Safeguard::on_failure = on_failure; }).run();
  std::vector<Fd> sockets = connect_pairs(setup, 1 + setup.has_turns);
  std::vector<GlooPeer> peers(setup.size);
  for (const int peer : setup.peers) {
    const bool theirs = peer > setup.member;
    const auto context_of_two = [&](Fd socket, Mode mode) {
      std::vector<Fd> two(2);
      two[theirs] = std::move(socket);
      return context_over(device, !theirs, std::move(two), mode);
    };
    peers[peer].context = context_of_two(std::move(sockets[peer]), Mode::kAsynchronous);
    if (!setup.has_turns) continue;
    Fd& socket = sockets[setup.size + peer];
    GlooContext context = context_of_two(duplicate(socket.get()), Mode::kSynchronous);
    peers[peer].line =
        std::make_unique<GlooLine>(std::move(context), device->pair(theirs), std::move(socket));
  }
  return peers;
}

}  // namespace pdc
