// The transport "libfabric". ops/transports.py compiles it when it is first asked for.
//
// Such an endpoint takes messages from anyone. So each member draws a secret, which only its peers
// get, over the control channel. No message matches a receive unless its tag was made from that.
// Under tcp, nobody can connect once the peers have.
#include "core/transport/transport.h"

#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>

#include <condition_variable>
#include <cstring>
#include <mutex>
#include <thread>

#include "core/base/clock.h"
#include "core/base/error.h"
#include "core/base/hash.h"
#include "fabric/endpoint.h"

namespace pdc::fabric {
namespace {

constexpr std::chrono::milliseconds kMoment{1};

class FabricTransport : public Transport {
 public:
  explicit FabricTransport(const TransportSetup& setup)
      : me_(setup.member), own_(setup.address, setup.size), peers_(setup.size) {
    const std::string secret = make_nonce().substr(0, sizeof(uint64_t)), terms = own_.terms();
    std::memcpy(&peers_[me_].secret, secret.data(), secret.size());
    for (const int peer : setup.peers) setup.share(peer, terms + '\0' + secret + own_.name());
    for (const int peer : setup.peers) {
      const std::string card = setup.fetch(peer), theirs = card.c_str();
      if (theirs != terms) {
        throw CommunicationError(text("libfabric has ", terms, " on one host, and ", theirs,
                                      " on another. Set FI_PROVIDER and those alike on all."));
      }
      std::memcpy(&peers_[peer].secret, &card.at(theirs.size() + 1), secret.size());
      peers_[peer].address = own_.insert(card.substr(theirs.size() + 1 + secret.size()));
    }
    thread_ = std::thread([this] { make_progress(); });
    try {
      greet(setup);
      own_.stop_listening();
    } catch (...) {
      close();
      throw;
    }
  }
  ~FabricTransport() override { close(); }

  std::unique_ptr<Transfer> send(int to, uint64_t tag, const void* data, size_t bytes) override {
    return post(me_, to, tag, const_cast<void*>(data), bytes, Mover::kAnyThread);
  }
  std::unique_ptr<Transfer> receive(int from, uint64_t tag, void* data, size_t bytes) override {
    return post(from, me_, tag, data, bytes, Mover::kAnyThread);
  }
  std::unique_ptr<Transfer> send_in_turn(int to, uint64_t tag, const void* data,
                                         size_t bytes) override {
    return post(me_, to, tag, const_cast<void*>(data), bytes, Mover::kWaiter);
  }
  std::unique_ptr<Transfer> receive_in_turn(int from, uint64_t tag, void* data,
                                            size_t bytes) override {
    return post(from, me_, tag, data, bytes, Mover::kWaiter);
  }
  void abort() override {
    std::lock_guard lock(mutex_);
    fail("the transfer was aborted");
  }

 private:
  enum class Mover { kWaiter, kAnyThread };
  struct Peer {
    uint64_t secret = 0;
    fi_addr_t address = FI_ADDR_UNSPEC;
  };
  struct Operation {
    fi_context2 context;  // first: a completion has its address
    bool is_send;
    fi_addr_t peer;
    uint64_t tag;
    void* data;
    size_t bytes;
    Mover mover;
    Owned<fid_mr> region = {};
    bool is_done = false;
  };
  struct FabricTransfer : Transfer {
    FabricTransfer(FabricTransport& transport, Operation operation)
        : transport(transport), operation(std::move(operation)) {}
    ~FabricTransfer() override {
      // Only that makes sure that the provider lets go of the memory.
      if (!has_ended) transport.close();
    }
    void wait() override {
      transport.await(operation);
      has_ended = true;
    }
    bool has_come() override { return transport.look_for(operation); }

    FabricTransport& transport;
    Operation operation;
    bool has_ended = false;
  };

  // A provider connects only when it first has something to send.
  void greet(const TransportSetup& setup) {
    constexpr uint64_t kGreeting = 0;  // collectives count from 1
    std::vector<char> bytes(setup.size);
    std::vector<std::unique_ptr<Transfer>> transfers;
    for (const int peer : setup.peers) {
      transfers.push_back(receive(peer, kGreeting, &bytes[peer], 1));
      transfers.push_back(send(peer, kGreeting, &bytes[me_], 1));
    }
    for (const auto& each : transfers) {
      for (; !each->has_come(); std::this_thread::sleep_for(kMoment)) setup.check();
      each->wait();
    }
  }

  std::unique_ptr<Transfer> post(int from, int to, uint64_t tag, void* data, size_t bytes,
                                 Mover mover) {
    const bool is_send = from == me_;
    const uint64_t secret_tag = mix(mix(peers_[to].secret, from), tag);
    auto transfer = std::make_unique<FabricTransfer>(
        *this, Operation{{}, is_send, peers_[to].address, secret_tag, data, bytes, mover});
    Operation& operation = transfer->operation;
    std::lock_guard lock(mutex_);
    if (!failure_.empty()) return transfer;
    operation.region = own_.register_memory(data, bytes, is_send ? FI_SEND : FI_RECV);
    if (!offer(operation)) {
      refused_.push_back(&operation);
      if (is_read_ && own_.can_sleep) fi_cq_signal(own_.queue.get());
    }
    if (mover == Mover::kAnyThread && unattended_++ == 0) has_work_.notify_one();
    return transfer;
  }

  // Returns false if the provider has no room yet, or is still connecting.
  bool offer(Operation& each) {
    fid_ep* const endpoint = own_.endpoint.get();
    void* const descriptor = each.region ? fi_mr_desc(each.region.get()) : nullptr;
    const ssize_t result = each.is_send ? fi_tsend(endpoint, each.data, each.bytes, descriptor,
                                                   each.peer, each.tag, &each.context)
                                        : fi_trecv(endpoint, each.data, each.bytes, descriptor,
                                                   FI_ADDR_UNSPEC, each.tag, 0, &each.context);
    if (result < 0 && result != -FI_EAGAIN)
      fail(text("libfabric refused a transfer (", fi_strerror(-result), ")"));
    return result != -FI_EAGAIN;
  }

  // Providers move data only while their queue is read. One thread at a time does that: a waiter if
  // it can, so that no other has to wake.
  void await(const Operation& operation) {
    std::unique_lock lock(mutex_);
    while (!operation.is_done) {
      if (!failure_.empty()) throw std::runtime_error(failure_);
      is_read_ ? ended_.wait(lock) : read_queue(lock, true);
    }
    if (unattended_ > 0 && !is_read_) has_work_.notify_one();
  }

  bool look_for(const Operation& operation) {
    std::unique_lock lock(mutex_);
    if (!operation.is_done && !is_read_ && failure_.empty()) read_queue(lock, false);
    return operation.is_done || !failure_.empty();
  }

  // For while our caller is elsewhere. Even with nothing posted, a peer may need an answer.
  void make_progress() {
    std::unique_lock lock(mutex_);
    while (failure_.empty()) {
      if (is_read_ || unattended_ == 0) has_work_.wait_for(lock, own_.can_sleep ? kTick : kMoment);
      if (!is_read_ && failure_.empty()) read_queue(lock, unattended_ > 0);
    }
  }

  void read_queue(std::unique_lock<std::mutex>& lock, bool waits) {
    fid_cq* const queue = own_.queue.get();
    const int milliseconds = (refused_.empty() ? kTick : kMoment).count();
    is_read_ = true;
    lock.unlock();
    fi_cq_entry entries[32];
    const ssize_t count = waits && own_.can_sleep ? fi_cq_sread(queue, entries, std::size(entries),
                                                                nullptr, milliseconds)
                                                  : fi_cq_read(queue, entries, std::size(entries));
    if (waits && !own_.can_sleep && count <= 0) std::this_thread::yield();
    lock.lock();
    is_read_ = false;
    ended_.notify_all();
    for (ssize_t at = 0; at < count; ++at) {
      Operation& ended = *static_cast<Operation*>(entries[at].op_context);
      ended.is_done = true;
      unattended_ -= ended.mover == Mover::kAnyThread;
    }
    if (fi_cq_err_entry error{}; count == -FI_EAVAIL && fi_cq_readerr(queue, &error, 0) > 0) {
      fail(text("a transfer failed in libfabric (", fi_strerror(error.err), ")"));
    }
    for (Operation* each : std::exchange(refused_, {})) {
      if (failure_.empty() && !offer(*each)) refused_.push_back(each);
    }
  }

  void fail(const std::string& symptom) {
    if (failure_.empty()) failure_ = symptom;
    ended_.notify_all();
    has_work_.notify_one();
  }

  void close() {
    std::call_once(closed_, [this] {
      FabricTransport::abort();
      if (own_.can_sleep) fi_cq_signal(own_.queue.get());
      thread_.join();
      own_.endpoint.reset();
    });
  }

  const int me_;
  Endpoint own_;
  std::vector<Peer> peers_;  // by member
  std::once_flag closed_;

  std::mutex mutex_;
  std::condition_variable ended_, has_work_;
  std::vector<Operation*> refused_;
  size_t unattended_ = 0;  // operations that must move even if nobody waits
  bool is_read_ = false;
  std::string failure_;
  std::thread thread_;
};

[[maybe_unused]] const bool kHasFabric = transports().add(
    "libfabric",
    [](const TransportSetup& setup) { return std::make_unique<FabricTransport>(setup); });

}  // namespace
}  // namespace pdc::fabric
