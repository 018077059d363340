#pragma once

#include <string>

#include "core/base/key.h"
#include "core/control/address.h"
#include "core/control/link.h"

namespace pdc {

// How the two ends of a new connection prove the job's key to each other:
//
//   caller    knock   its nonce, signed
//   listener  answer  its nonce, and both signed; or a refusal
//   caller    proof   both signed
//
// A signature covers its step, so it cannot be reflected; the purpose of the connection; and both
// ends' addresses and ports, so it cannot be relayed. The knock proves nothing, since it may be a
// recording. It keeps a listener from signing for strangers, and tells it whom to keep in a flood.
class Handshake {
 public:
  enum class State { kUnderWay, kProven, kOtherKey, kRelayed, kBroken };

  // How many callers that have not knocked a listener keeps, beside those that it expects.
  static constexpr size_t kMaxStrangers = 64;
  // How many it accepts before it reads from them, so that a flood cannot push out a knock unread.
  static constexpr int kAcceptsInARow = 16;

  // The key must outlive it. A caller's socket may still be connecting.
  static Handshake call(const Key& key, std::string purpose, Fd socket, const SocketAddress& to);
  static Handshake answer(const Key& key, std::string purpose, Fd socket);

  // Goes on as far as it can without waiting. `greeting` is what a caller says first once the
  // listener is proven. Nothing that follows the handshake is read.
  State advance(const Message& greeting);
  // Whether it is a stranger's call, for all that is known so far.
  bool awaits_knock() const { return awaited_ == Step::kKnock; }
  Link& link() { return link_; }
  const Link& link() const { return link_; }

 private:
  enum class Step : uint64_t { kKnock, kAnswer, kProof, kOtherKey, kRelayed };

  Handshake(const Key& key, std::string purpose, Fd socket, Step awaited);

  std::string statement(Step step, const std::string& route) const;
  void say(Step step, std::string body = {});
  State hear(const Message& message, const Message& greeting);
  State hear_knock(std::string_view body);

  const Key* key_;
  std::string purpose_;
  Link link_;
  Step awaited_;
  State state_ = State::kUnderWay;
  std::string route_;   // from the caller to the listener
  std::string nonces_;  // so far
};

// The cause of kOtherKey or kRelayed, and the way out. `other` names the other end.
std::string explain_refusal(Handshake::State state, const std::string& other, const Key& key);

}  // namespace pdc
