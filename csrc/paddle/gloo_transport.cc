#include "gloo_transport.h"

#include <map>
#include <mutex>
#include <stdexcept>

#include "paddle/phi/core/distributed/gloo_comm_context.h"
#include "paddle/phi/core/distributed/store/gloo_store.h"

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

// Gloo's rendezvous stores one value for each member, under the member's number.
class SetupStore : public phi::distributed::Store {
 public:
  explicit SetupStore(TransportSetup setup) : setup_(std::move(setup)) {}

  void set(const std::string&, const std::vector<uint8_t>& value) override {
    setup_.share({value.begin(), value.end()});
  }
  void wait(const std::string& key) override {
    if (values_.count(key) == 0) values_[key] = setup_.fetch(std::stoi(key));
  }
  std::vector<uint8_t> get(const std::string& key) override {
    wait(key);
    return {values_[key].begin(), values_[key].end()};
  }

 private:
  const TransportSetup setup_;
  std::map<std::string, std::string> values_;
};

class GlooTransport : public Transport {
 public:
  explicit GlooTransport(const TransportSetup& setup)
      : paddle_context_(
            setup.member, setup.size,
            std::make_shared<phi::distributed::GlooStore>(std::make_shared<SetupStore>(setup)),
            phi::distributed::CreateDeviceForHostname(setup.address)) {}

  std::unique_ptr<Transfer> send(int to, uint64_t tag, const void* data, size_t bytes) override {
    auto transfer = std::make_unique<GlooTransfer>(*this, const_cast<void*>(data), bytes, true);
    transfer->buffer().send(to, tag, 0, bytes);
    return transfer;
  }

  std::unique_ptr<Transfer> receive(int from, uint64_t tag, void* data, size_t bytes) override {
    auto transfer = std::make_unique<GlooTransfer>(*this, data, bytes, false);
    transfer->buffer().recv(from, tag, 0, bytes);
    return transfer;
  }

  void abort() override {
    std::lock_guard lock(mutex_);
    aborted_ = true;
    if (awaited_ == nullptr) return;
    awaited_->abortWaitSend();
    awaited_->abortWaitRecv();
  }

 private:
  class GlooTransfer : public Transfer {
   public:
    GlooTransfer(GlooTransport& transport, void* data, size_t bytes, bool is_send)
        : transport_(transport),
          buffer_(transport.context().createUnboundBuffer(data, bytes)),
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
      if (!done_) throw std::runtime_error("the transfer was aborted");
    }

   private:
    GlooTransport& transport_;
    const std::unique_ptr<gloo::transport::UnboundBuffer> buffer_;
    const bool is_send_;
    bool done_ = false;
  };

  gloo::Context& context() { return *(paddle_context_.*context_member()); }

  // Returns whether waiting is still allowed.
  bool set_awaited(TcpBuffer* buffer) {
    std::lock_guard lock(mutex_);
    awaited_ = buffer;
    return !aborted_;
  }

  void close() {
    std::call_once(closed_, [this] { context().closeConnections(); });
  }

  GlooCommContext paddle_context_;
  std::once_flag closed_;
  std::mutex mutex_;
  TcpBuffer* awaited_ = nullptr;
  bool aborted_ = false;
};

}  // namespace

std::unique_ptr<Transport> connect_gloo(const TransportSetup& setup) {
  return std::make_unique<GlooTransport>(setup);
}

}  // namespace pdc
