#include "core/base/yielder.h"

#include <sys/resource.h>

namespace pdc {

long Yielder::times_displaced() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_nivcsw;
}

}  // namespace pdc
