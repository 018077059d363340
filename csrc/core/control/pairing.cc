#include "core/control/pairing.h"

#include <poll.h>

#include <algorithm>
#include <list>
#include <map>

#include "core/base/clock.h"
#include "core/base/error.h"
#include "core/control/congestion.h"
#include "core/control/handshake.h"

namespace pdc {
namespace {

// A listener shares an invitation: a nonce, which is the purpose of its handshakes, so that no
// other socket of this or another job can be taken for it; and then its address.
class Pairs {
 public:
  Pairs(const Pairing& pairing, int copies)
      : pairing_(pairing),
        sockets_(copies * pairing.size),
        missing_(copies * pairing.peers.size()) {
    for (const int peer : pairing.peers) {
      if (peer > pairing.member) invite(peer);
    }
    for (const int peer : pairing.peers) {
      if (peer > pairing.member) continue;
      invitations_[peer] = pairing.fetch(peer);
      for (int copy = 0; copy < copies; ++copy) to_call_.push_back(copy * pairing.size + peer);
    }
  }

  std::vector<Fd> connect_all() {
    while (missing_ > 0) {
      pairing_.check();
      for (int place : std::exchange(to_call_, {})) call(place);
      wait();
      admit();
      attempts_.remove_if([this](Attempt& attempt) { return has_ended(attempt); });
    }
    return std::move(sockets_);
  }

 private:
  struct Attempt {
    Handshake handshake;
    int called;  // its place among the sockets, or -1 if the other end called us
  };

  // A unix caller is bound too, because a handshake tells connections apart by their ends' names.
  Fd open(const SocketAddress& like, bool listens) const {
    Fd socket = open_stream_socket(like.family());
    checked(socket.get(), "open a socket");
    if (listens || like.family() == AF_UNIX) {
      const auto own = listens ? like : SocketAddress::any_unix();
      checked(bind(socket.get(), own.get(), own.length), "bind a socket");
    }
    return socket;
  }

  void invite(int peer) {
    if (const std::string& address = pairing_.address; !listener_) {
      listener_ =
          open(address.empty() ? SocketAddress::any_unix() : SocketAddress(address, "0"), true);
      checked(listen(listener_.get(), SOMAXCONN), "listen on a socket");
      purpose_ = make_nonce();
    }
    pairing_.share(peer, purpose_ + SocketAddress::of(listener_.get()).bytes());
  }

  const std::string& invitation_for(int place) const {
    return invitations_.at(place % pairing_.size);
  }
  SocketAddress address_of(int place) const {
    return SocketAddress::from_bytes(invitation_for(place).substr(kNonceBytes));
  }

  void call(int place) {
    const SocketAddress to = address_of(place);
    Fd socket = open(to, false);
    if (connect(socket.get(), to.get(), to.length) < 0 && errno != EINPROGRESS) {
      return call_again(place, errno);
    }
    const std::string purpose = invitation_for(place).substr(0, kNonceBytes);
    attempts_.push_back({Handshake::call(pairing_.key, purpose, std::move(socket), to), place});
  }

  // A listener in a flood may have no room for a call, or drop it before its knock has come.
  void call_again(int place, int error) {
    if (error != 0 && error != EAGAIN && error != ECONNRESET && error != EPIPE) {
      throw std::system_error(error, std::generic_category(),
                              "cannot connect to " + address_of(place).host());
    }
    to_call_.push_back(place);
  }

  void wait() {
    std::vector<pollfd> watched{{listener_.get(), POLLIN, 0}};
    for (Attempt& attempt : attempts_) {
      const Link& link = attempt.handshake.link();
      watched.push_back({link.fd(), short(link.has_unsent() ? POLLOUT : POLLIN), 0});
    }
    poll(watched.data(), watched.size(), to_call_.empty() ? kTick.count() : 1);
  }

  void admit() {
    for (int count = 0; listener_ && count < Handshake::kAcceptsInARow; ++count) {
      Fd socket = accept_from(listener_.get());
      if (!socket) return;
      const auto is_stranger = [](const Attempt& each) { return each.handshake.awaits_knock(); };
      if (attempts_.size() >= Handshake::kMaxStrangers + missing_) {
        const auto oldest = std::find_if(attempts_.begin(), attempts_.end(), is_stranger);
        if (oldest != attempts_.end()) attempts_.erase(oldest);
      }
      attempts_.push_back({Handshake::answer(pairing_.key, purpose_, std::move(socket)), -1});
    }
  }

  bool has_ended(Attempt& attempt) {
    const int copy = std::max(attempt.called, 0) / pairing_.size;
    const uint64_t own_place = copy * pairing_.size + pairing_.member;
    const Handshake::State state =
        attempt.handshake.advance({Message::Type::kHello, 0, 0, {}, own_place});
    Link& link = attempt.handshake.link();
    if (state == Handshake::State::kUnderWay) return false;
    if (state == Handshake::State::kProven) {
      if (attempt.called >= 0) return !link.has_unsent() && keep(attempt.called, link);
      const auto greeting = link.receive(0);
      return greeting ? keep(greeting->rank, link) : link.broken();
    }
    if (attempt.called < 0) return true;
    if (state != Handshake::State::kBroken) {
      throw std::runtime_error(
          explain_refusal(state, address_of(attempt.called).host(), pairing_.key));
    }
    call_again(attempt.called, link.error());
    return true;
  }

  bool keep(size_t place, Link& link) {
    avoid_bbr_on_a_short_path(link.fd());
    if (!std::exchange(sockets_.at(place), link.release())) --missing_;
    return true;
  }

  const Pairing& pairing_;
  Fd listener_;
  std::string purpose_;
  std::map<int, std::string> invitations_;
  std::vector<int> to_call_;
  std::list<Attempt> attempts_;
  std::vector<Fd> sockets_;
  size_t missing_;
};

}  // namespace

std::vector<Fd> connect_pairs(const Pairing& pairing, int copies) {
  return Pairs(pairing, copies).connect_all();
}

}  // namespace pdc
