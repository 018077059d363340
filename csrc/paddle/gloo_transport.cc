#include "gloo_transport.h"

#include <mutex>
#include <stdexcept>

#include "core/base/error.h"
#include "core/collectives/routes.h"
#include "gloo_line.h"
#include "paddle/phi/core/distributed/comm_context_manager.h"

namespace pdc {
namespace {

using phi::distributed::GlooCommContext;
using TcpBuffer = gloo::transport::tcp::UnboundBuffer;

// Core keeps the time, because only it can name the rank that is late.
constexpr std::chrono::hours kForever{24 * 365 * 10};

// GlooCommContext's own methods block, with a fixed limit of 30 s, so we need the context that it
// keeps private. An explicit instantiation may name a private member: unlike an offset, this stops
// compiling if Paddle changes the class.
using ContextMember = std::shared_ptr<gloo::rendezvous::Context> GlooCommContext::*;
ContextMember context_member();
template <ContextMember kMember>
struct Expose {
  friend ContextMember context_member() { return kMember; }
};
template struct Expose<&GlooCommContext::gloo_context_>;

gloo::Context& inside(GlooCommContext& context) { return *(context.*context_member()); }

class GlooTransport : public Transport {
 public:
  explicit GlooTransport(const TransportSetup& setup)
      : me_(setup.member), peers_(connect_each(setup, posting_, [this] { end_waits(); })) {}

  std::unique_ptr<Transfer> send(int to, uint64_t tag, const void* data, size_t bytes) override {
    auto transfer = std::make_unique<GlooTransfer>(*this, to, const_cast<void*>(data), bytes, true);
    std::lock_guard lock(*posting_);
    transfer->buffer().send(to > me_, tag, 0, bytes);
    return transfer;
  }

  std::unique_ptr<Transfer> receive(int from, uint64_t tag, void* data, size_t bytes) override {
    auto transfer = std::make_unique<GlooTransfer>(*this, from, data, bytes, false);
    std::lock_guard lock(*posting_);
    transfer->buffer().recv(from > me_, tag, 0, bytes);
    return transfer;
  }

  std::unique_ptr<Transfer> send_in_turn(int to, uint64_t tag, const void* data,
                                         size_t bytes) override {
    if (peers_.at(to).line->send(data, bytes)) return std::make_unique<Sent>();
    return send(to, tag, data, bytes);
  }

  std::unique_ptr<Transfer> receive_in_turn(int from, uint64_t tag, void* data,
                                            size_t bytes) override {
    return std::make_unique<Expected>(*this, from, tag, Span{static_cast<char*>(data), bytes});
  }

  void abort() override {
    end_waits();
    for (const GlooPeer& each : peers_) {
      if (each.line) each.line->abort();
    }
  }

 private:
  struct Sent : Transfer {
    void wait() override {}
  };

  struct Expected : Transfer {
    Expected(GlooTransport& transport, int from, uint64_t tag, Span room)
        : transport(transport),
          line(*transport.peers_.at(from).line),
          from(from),
          tag(tag),
          room(room) {}
    bool has_come() override { return line.has_message(); }
    void wait() override {
      if (!line.receive(room.data, room.bytes))
        transport.receive(from, tag, room.data, room.bytes)->wait();
    }

    GlooTransport& transport;
    GlooLine& line;
    const int from;
    const uint64_t tag;
    const Span room;
  };

  class GlooTransfer : public Transfer {
   public:
    GlooTransfer(GlooTransport& transport, int peer, void* data, size_t bytes, bool is_send)
        : transport_(transport),
          buffer_(inside(*transport.peers_.at(peer).context).createUnboundBuffer(data, bytes)),
          is_send_(is_send) {}

    ~GlooTransfer() override {
      transport_.set_awaited(nullptr);
      // Gloo would spin on a socket whose data has nowhere to go.
      if (!done_) transport_.close();
    }

    TcpBuffer& buffer() { return static_cast<TcpBuffer&>(*buffer_); }

    void wait() override {
      done_ =
          transport_.set_awaited(&buffer()) &&
          (is_send_ ? buffer().waitSend(nullptr, kForever) : buffer().waitRecv(nullptr, kForever));
      if (!done_) throw std::runtime_error("a connection has broken");
    }

   private:
    GlooTransport& transport_;
    const std::unique_ptr<gloo::transport::UnboundBuffer> buffer_;
    const bool is_send_;
    bool done_ = false;
  };

  // Those of tagged transfers.
  void end_waits() {
    std::lock_guard lock(mutex_);
    aborted_ = true;
    if (awaited_ == nullptr) return;
    awaited_->abortWaitSend();
    awaited_->abortWaitRecv();
  }

  // Returns whether waiting is still allowed.
  bool set_awaited(TcpBuffer* buffer) {
    std::lock_guard lock(mutex_);
    awaited_ = buffer;
    return !aborted_;
  }

  void close() {
    std::call_once(closed_, [this] {
      for (const GlooPeer& each : peers_) {
        if (each.context) inside(*each.context).closeConnections();
      }
    });
  }

  const std::shared_ptr<std::timed_mutex> posting_ = std::make_shared<std::timed_mutex>();
  const int me_;
  std::once_flag closed_;
  std::mutex mutex_;
  TcpBuffer* awaited_ = nullptr;
  bool aborted_ = false;
  const std::vector<GlooPeer> peers_;  // last: their thread may call end_waits()
};

[[maybe_unused]] const bool kHasGloo = transports().add(
    "gloo", [](const TransportSetup& setup) { return std::make_unique<GlooTransport>(setup); });

}  // namespace

TransportFactory connect_paddle_ring(const std::string& ring, const Job& job, Seconds timeout) {
  static const std::string only_job = job.identity();
  if (job.identity() != only_job) {
    throw CommunicationError(
        "this process already uses backend=\"paddle\" in a job with other endpoints. Use another "
        "backend, or a process for each job.");
  }
  return [=](const TransportSetup& setup) {
    auto& rings = phi::distributed::CommContextManager::GetInstance();
    if (!rings.Has(ring)) rings.Emplace(ring, connect_all(setup));
    inside(*static_cast<GlooCommContext*>(rings.Get(ring)))
        .setTimeout(std::chrono::ceil<std::chrono::milliseconds>(timeout));
    return nullptr;
  };
}

}  // namespace pdc
