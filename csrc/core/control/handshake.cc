#include "core/control/handshake.h"

#include "core/base/error.h"

namespace pdc {
namespace {

constexpr size_t kKnockBytes = kNonceBytes + 2 * Key::kSignatureBytes;

// With its length, so that no two lists of fields have the same bytes.
std::string field(const std::string& bytes) { return std::to_string(bytes.size()) + ':' + bytes; }

std::string route_of(const SocketAddress& caller, const SocketAddress& listener) {
  return field(caller.identity()) + field(listener.identity());
}

}  // namespace

Handshake::Handshake(const Key& key, std::string purpose, Fd socket, Step awaited)
    : key_(&key), purpose_(std::move(purpose)), link_(std::move(socket)), awaited_(awaited) {}

Handshake Handshake::call(const Key& key, std::string purpose, Fd socket, const SocketAddress& to) {
  Handshake own(key, std::move(purpose), std::move(socket), Step::kAnswer);
  own.route_ = route_of(SocketAddress::of(own.link_.fd()), to);
  try {
    own.nonces_ = make_nonce();
    // Also without the route, so that the listener can tell a relay from another key.
    own.say(Step::kKnock, own.nonces_ + key.sign(own.statement(Step::kKnock, own.route_)) +
                              key.sign(own.statement(Step::kKnock, "")));
    own.link_.flush();
  } catch (const CommunicationError&) {
    own.state_ = State::kBroken;  // the process is exiting
  }
  return own;
}

Handshake Handshake::answer(const Key& key, std::string purpose, Fd socket) {
  return {key, std::move(purpose), std::move(socket), Step::kKnock};
}

Handshake::State Handshake::advance(const Message& greeting) {
  if (state_ == State::kUnderWay) {
    try {
      // One message at most: the other end's next one depends on our reply.
      if (const auto message = link_.receive(kKnockBytes)) state_ = hear(*message, greeting);
    } catch (const CommunicationError&) {
      state_ = State::kBroken;  // the process is exiting
    }
    if (link_.broken()) state_ = State::kBroken;
  }
  if (link_.has_unsent()) link_.flush();
  return state_;
}

std::string Handshake::statement(Step step, const std::string& route) const {
  return field(purpose_) + field(std::to_string(static_cast<int>(step))) + field(route) + nonces_;
}

void Handshake::say(Step step, std::string body) {
  link_.queue({Message::Type::kHandshake, 0, static_cast<uint64_t>(step), std::move(body)});
}

Handshake::State Handshake::hear(const Message& message, const Message& greeting) {
  if (message.type != Message::Type::kHandshake) return State::kBroken;
  const auto step = static_cast<Step>(message.number);
  if (awaited_ == Step::kAnswer && step == Step::kOtherKey) return State::kOtherKey;
  if (awaited_ == Step::kAnswer && step == Step::kRelayed) return State::kRelayed;
  if (step != awaited_) return State::kBroken;
  if (step == Step::kKnock) return hear_knock(message.body);

  std::string_view signature = message.body;
  if (step == Step::kAnswer) {
    if (signature.size() < kNonceBytes) return State::kBroken;
    nonces_ += signature.substr(0, kNonceBytes);
    signature.remove_prefix(kNonceBytes);
  }
  if (!key_->has_signed(statement(step, route_), signature)) return State::kOtherKey;
  if (step == Step::kAnswer) {
    say(Step::kProof, key_->sign(statement(Step::kProof, route_)));
    link_.queue(greeting);
  }
  return State::kProven;
}

Handshake::State Handshake::hear_knock(std::string_view body) {
  if (body.size() != kKnockBytes) return State::kBroken;
  route_ = route_of(SocketAddress::of_peer(link_.fd()), SocketAddress::of(link_.fd()));
  nonces_ = body.substr(0, kNonceBytes);
  body.remove_prefix(kNonceBytes);
  if (!key_->has_signed(statement(Step::kKnock, route_), body.substr(0, Key::kSignatureBytes))) {
    const bool is_relayed =
        key_->has_signed(statement(Step::kKnock, ""), body.substr(Key::kSignatureBytes));
    say(is_relayed ? Step::kRelayed : Step::kOtherKey);
    return is_relayed ? State::kRelayed : State::kOtherKey;
  }
  const std::string nonce = make_nonce();
  nonces_ += nonce;
  say(Step::kAnswer, nonce + key_->sign(statement(Step::kAnswer, route_)));
  awaited_ = Step::kProof;
  return State::kUnderWay;
}

std::string explain_refusal(Handshake::State state, const std::string& other, const Key& key) {
  if (state == Handshake::State::kRelayed) {
    return text("the connection with ", other, " went through a relay, and was refused. Ranks ",
                "must reach each other's addresses directly, with no proxy or NAT between them.");
  }
  return text(other, " has another key, and was refused. This rank's is from ", key.origin(),
              ". All ranks need the same key: give the machines a shared home, or copy one's key ",
              "file with `scp -p` to ${XDG_CONFIG_HOME:-~/.config}/paddle-collective/key on the ",
              "others, or set PADDLE_COLLECTIVE_KEY, which overrides the file, to the same value ",
              "on all.");
}

}  // namespace pdc
