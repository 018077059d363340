// Stands in for CUDA, so that g++ builds csrc/cuda as it is and the host runs it. A stream is a
// thread, and the threads of a block are fibers on it. Stream 0 is its caller.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>

#define PDC_SIMULATED 1
#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static thread_local

struct dim3 {
  unsigned x;
  dim3(unsigned count = 1) : x(count) {}
};
inline thread_local dim3 blockIdx, threadIdx;

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorNotReady };
enum cudaMemcpyKind { cudaMemcpyDefault };
constexpr unsigned cudaEventDisableTiming = 2, cudaStreamNonBlocking = 1;
using cudaStream_t = class SimulatedStream*;
using cudaEvent_t = struct SimulatedEvent*;
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest);
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventQuery(cudaEvent_t event);
cudaError_t cudaMalloc(void** data, size_t bytes);
cudaError_t cudaFree(void* data);
cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream);
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);

namespace simulator {

void enqueue(cudaStream_t stream, std::function<void()> work);
// How often this thread has called cudaMalloc.
inline thread_local size_t allocations = 0;

void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& thread);
// Each returns when the whole block, or warp, has called it.
void meet_block();
const uint64_t* gather_in_warp(uint64_t own);

template <typename T>
T value_of_lane(T own, unsigned lane) {
  uint64_t bits = 0;
  std::memcpy(&bits, &own, sizeof own);
  std::memcpy(&own, gather_in_warp(bits) + lane, sizeof own);
  return own;
}

}  // namespace simulator

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  const unsigned blocks = config->gridDim.x, threads = config->blockDim.x;
  if (blocks == 0 || (sizeof(Parameters) + ...) > 4096) return cudaErrorInvalidValue;
  simulator::enqueue(config->stream,
                     [=] { simulator::run_grid(blocks, threads, [&] { kernel(arguments...); }); });
  return cudaSuccess;
}

inline void __syncthreads() { simulator::meet_block(); }
inline void __syncwarp() { simulator::gather_in_warp(0); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline unsigned atomicAdd(unsigned* sum, unsigned value) { return (*sum += value) - value; }
inline void atomicAdd(unsigned long long* sum, unsigned long long value) {
  *reinterpret_cast<uint64_t*>(sum) += value;
}

template <typename T>
T __shfl_xor_sync(unsigned, T own, int mask) {
  return simulator::value_of_lane(own, threadIdx.x % 32 ^ mask);
}
template <typename T>
T __shfl_up_sync(unsigned, T own, unsigned apart) {
  const unsigned lane = threadIdx.x % 32;
  return simulator::value_of_lane(own, lane >= apart ? lane - apart : lane);
}
inline unsigned __ballot_sync(unsigned, bool own) {
  const uint64_t* const all = simulator::gather_in_warp(own);
  unsigned bits = 0;
  for (unsigned lane = 0; lane < 32; ++lane) bits |= all[lane] << lane;
  return bits;
}
