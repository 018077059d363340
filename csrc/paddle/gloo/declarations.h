// Paddle exports the symbols of its Gloo, but does not ship Gloo's headers. These declarations
// name what we call. We never create these classes or read their fields, so no size is assumed,
// and a changed signature fails when the shim is linked.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace gloo {
namespace transport {

class Device;

class UnboundBuffer {
 public:
  // The first virtual function of the real class too, so `delete` finds the right one.
  virtual ~UnboundBuffer();
};

namespace tcp {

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
