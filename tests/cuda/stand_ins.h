// NCCL and cuBLAS for where there are none, or where several ranks share one GPU.
#pragma once

#include <atomic>

#include "cuda/libraries.h"

// Bytes go through files in the temporary folder, so ranks may be threads or processes. As with a
// nonblocking communicator, nothing reaches the stream until the caller has polled.
void* find_in_nccl_stand_in(const char* name);

struct NcclFaults {
  // The rank, in any communicator, at which each happens.
  std::atomic<int> refuses_calls{-1}, reports_an_error{-1}, never_connects{-1};
  // So many more calls in this process are taken, and the next is refused.
  std::atomic<int> calls_left{-1};
  std::atomic<int> open_communicators{0}, version{21903};
};
inline NcclFaults nccl_faults;

// Only under the simulator.
void* find_in_cublas_stand_in(const char* name);
