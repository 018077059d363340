#pragma once

#include <array>
#include <condition_variable>
#include <functional>
#include <thread>

#include "core/control/channel.h"
#include "cuda/runtime.h"

namespace pdc::gpu {

// A thread that follows a stream's transfers, which the host does not wait for at once. To the
// control channel each is a collective, so a dead or silent rank is named as it is on the CPU.
class Watch {
 public:
  struct Hooks {
    std::function<void()> poll;   // throws if a transfer has failed
    std::function<void()> abort;  // ends the kernels that wait for peers
  };

  // A failure on either channel fails both.
  Watch(Channel& parent, std::shared_ptr<Channel> own, int device, Hooks hooks);
  ~Watch() { stop(); }

  Channel& channel() const { return *own_; }

  // `enqueue` gives the stream one transfer. If it throws, the job fails. Returns its number.
  uint64_t transfer(const Call& call, cudaStream_t stream, const std::function<void()>& enqueue);
  // These return when the device has finished one transfer, or all. If not, they throw.
  void await(uint64_t number);
  void drain();
  // Waits as drain() does, and ends the thread.
  void stop();

 private:
  struct Transfer {
    Call call;
    Event end;
    bool is_enqueued = false;
  };
  // How far the host may be ahead of the device.
  static constexpr uint64_t kMostPending = 256;

  void follow_all();
  void follow(uint64_t number, Transfer& transfer);
  void give_up(const std::string& reason);
  // Fails the job, and throws the first reason. Call it only while handling an exception.
  [[noreturn]] void fail();

  Channel& parent_;
  const std::shared_ptr<Channel> own_;
  const int device_;
  const Hooks hooks_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::array<Transfer, kMostPending> transfers_;
  uint64_t begun_ = 0, ended_ = 0;
  bool is_stopping_ = false, has_given_up_ = false;
  std::thread thread_;
};

}  // namespace pdc::gpu
