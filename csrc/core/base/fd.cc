#include "core/base/fd.h"

#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <set>

namespace pdc {
namespace {

struct OpenFds {
  std::mutex mutex;
  std::set<int> fds;
};

OpenFds& open_fds() {
  // Never destroyed: descriptors may be closed while the process exits.
  static OpenFds* const all = [] {
    pthread_atfork([] { open_fds().mutex.lock(); }, [] { open_fds().mutex.unlock(); },
                   [] {
                     for (int fd : open_fds().fds) close(fd);
                     open_fds().fds.clear();
                     open_fds().mutex.unlock();
                   });
    return new OpenFds;
  }();
  return *all;
}

}  // namespace

Fd::Fd(const std::function<int()>& open) {
  std::lock_guard lock(open_fds().mutex);
  fd_ = open();
  if (fd_ >= 0) open_fds().fds.insert(fd_);
}

Fd::~Fd() {
  if (fd_ < 0) return;
  std::lock_guard lock(open_fds().mutex);
  if (open_fds().fds.erase(fd_) > 0) close(fd_);
}

}  // namespace pdc
