// Connections of their own among ranks that have already met on the control channel.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/base/fd.h"
#include "core/base/key.h"

namespace pdc {

// One of some ranks that are about to connect. Members are numbered from 0.
struct Pairing {
  int member;
  int size;
  std::vector<int> peers;  // to connect with, each of which has this member as one
  std::string address;     // numeric, and the only one to listen on; none for unix sockets
  Key key;
  // A member may share one value with each other, which must fetch it.
  std::function<void(int member, const std::string& value)> share;
  std::function<std::string(int member)> fetch;
  std::function<void()> check;  // throws if waiting is in vain
};

// The earlier of two peers listens. Returns, by member and then again for each further copy,
// non-blocking stream sockets on which both ends have proved the key. Nothing listens afterwards.
// Throws std::runtime_error with the symptom if a member cannot be reached.
std::vector<Fd> connect_pairs(const Pairing& pairing, int copies = 1);

}  // namespace pdc
