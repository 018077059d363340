// Paddle exports the symbols of its Gloo, but does not ship Gloo's headers. These declarations
// name what we call. We never read these classes' fields, and create only subclasses of the pure
// interfaces, so no size is assumed, and a changed signature fails when the shim is linked.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace gloo {
namespace transport {

class Pair {
 public:
  virtual ~Pair();
};

class Context {
 public:
  std::unique_ptr<Pair>& getPair(int rank);
};

// All of the real class's virtual functions, in their order.
class Device {
 public:
  virtual ~Device();
  virtual std::string str() const = 0;
  virtual const std::string& getPCIBusID() const = 0;
  virtual int getInterfaceSpeed() const = 0;
  virtual bool hasGPUDirect() const = 0;
  virtual std::shared_ptr<Context> createContext(int rank, int size) = 0;
};

class UnboundBuffer {
 public:
  // The first virtual function of the real class too, so `delete` finds the right one.
  virtual ~UnboundBuffer();
};

class Buffer {
 public:
  virtual ~Buffer();  // likewise
};

namespace tcp {

// What a device's thread calls when a descriptor is ready.
class Handler {
 public:
  virtual ~Handler() = default;
  virtual void handleEvents(int events) = 0;
};

class Device : public transport::Device {
 public:
  void registerDescriptor(int fd, int events, Handler* handler);
  // On any thread but the device's, it waits until that one has ended its present round.
  void unregisterDescriptor(int fd);
};

class Pair : public transport::Pair {
 public:
  // Takes the pair's descriptor for a connection that has been made.
  void handleConnected();
  // From now on the device's thread leaves it alone, and its calls block.
  void setSync(bool is_sync, bool spins);
  // A send to a slot writes into the peer's buffer of that slot.
  std::unique_ptr<transport::Buffer> createSendBuffer(int slot, void* data, size_t bytes);
  std::unique_ptr<transport::Buffer> createRecvBuffer(int slot, void* data, size_t bytes);
  // Reads one such send.
  void recv();
};

class Buffer : public transport::Buffer {
 public:
  void send(size_t offset, size_t bytes, size_t remote_offset);
};

// Declared non-virtual, so that calls go by symbol and not by a position in the vtable.
class UnboundBuffer : public transport::UnboundBuffer {
 public:
  void send(int rank, uint64_t slot, size_t offset, size_t bytes);
  void recv(int rank, uint64_t slot, size_t offset, size_t bytes);
  // These return false if aborted.
  bool waitSend(int* rank, std::chrono::milliseconds timeout);
  bool waitRecv(int* rank, std::chrono::milliseconds timeout);
  void abortWaitSend();
  void abortWaitRecv();
};

}  // namespace tcp
}  // namespace transport

class Context {
 public:
  std::unique_ptr<transport::UnboundBuffer> createUnboundBuffer(void* data, size_t bytes);
  void closeConnections();
  void setTimeout(std::chrono::milliseconds timeout);
};

namespace rendezvous {

class Context : public gloo::Context {};

// The base of Paddle's GlooStore, which Paddle constructs and gives its vtable.
class Store {
 public:
  virtual ~Store();
  virtual void set(const std::string& key, const std::vector<char>& value) = 0;
  virtual std::vector<char> get(const std::string& key) = 0;
  virtual void wait(const std::vector<std::string>& keys) = 0;
  virtual void wait(const std::vector<std::string>& keys, const std::chrono::milliseconds&) = 0;
};

}  // namespace rendezvous
}  // namespace gloo

namespace phi::distributed {

std::shared_ptr<gloo::transport::Device> CreateDeviceForHostname(const std::string& hostname);

}  // namespace phi::distributed
