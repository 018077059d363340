#pragma once

#include <memory>
#include <string>
#include <vector>

namespace pdc {

// Looks names up in the background, so that a slow name server never makes this rank seem silent.
class Resolver {
 public:
  Resolver();

  // The latest answer, which is empty until there has been one. A name is looked up again for as
  // long as it is asked for: a host that starts late may have no address yet, or still an old one.
  std::vector<std::string> addresses_of(const std::string& host);

 private:
  struct Names;

  // Shared with the thread, which is left behind because a look-up cannot be interrupted.
  const std::shared_ptr<Names> names_;
};

}  // namespace pdc
