#pragma once

#include <cerrno>
#include <cstdio>
#include <sstream>
#include <stdexcept>
#include <string>
#include <system_error>

namespace pdc {

// The job cannot go on. The text names the rank, the cause and the way out.
class CommunicationError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <typename... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

inline void log(const std::string& line) {
  std::fprintf(stderr, "paddle-collective: %s\n", line.c_str());
}

inline std::string errno_text() { return std::generic_category().message(errno); }

// Passes on the result of a system call, or throws if it failed.
template <typename Result>
Result checked(Result result, const char* action) {
  if (result < 0) throw CommunicationError(text("could not ", action, ": ", errno_text()));
  return result;
}

}  // namespace pdc
