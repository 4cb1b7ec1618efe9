// Stands in for CUDA's header of this name, so that a host compiler can build the kernels unchanged, for tests.
#pragma once

#include <math.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <tuple>

#include "grid.h"

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
// Blocks run one at a time. Each finds what the last one left, much as on a GPU.
#define __shared__ static

// The alignments are CUDA's, so UndefinedBehaviorSanitizer reports an access that would fault on a GPU.
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(16) double2 {
  double x, y;
};

inline void __syncthreads(int line = __builtin_LINE()) { onnxdrop::shim::wait_for_block(line); }
inline void __syncwarp(unsigned mask = ~0u) { onnxdrop::shim::exchange_in_warp(mask, 0); }

inline unsigned __ballot_sync(unsigned mask, int predicate) {
  const uint64_t* votes = onnxdrop::shim::exchange_in_warp(mask, predicate != 0);
  unsigned ballot = 0;
  for (unsigned lane = 0; lane < warpSize; ++lane) ballot |= unsigned(votes[lane] & 1) << lane;
  return ballot & mask;
}

template <class T>
T __shfl_sync(unsigned mask, T value, int source) {
  static_assert(sizeof(T) <= sizeof(uint64_t));
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  const uint64_t* values = onnxdrop::shim::exchange_in_warp(mask, bits);
  const unsigned lane = unsigned(source) % warpSize;
  if (!(mask >> lane & 1)) onnxdrop::shim::fault("a shuffle reads a lane that is not in its mask");
  std::memcpy(&value, &values[lane], sizeof value);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flipped) {
  return __shfl_sync(mask, value, int(onnxdrop::shim::own_lane()) ^ flipped);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta) {
  const unsigned lane = onnxdrop::shim::own_lane();
  return __shfl_sync(mask, value, int(lane + delta < warpSize ? lane + delta : lane));
}

// Threads take turns only at barriers and warp operations, so plain updates are atomic.
template <class T>
T atomicAdd(T* address, T value) {
  const T old = *address;
  *address = old + value;
  return old;
}

inline unsigned atomicOr(unsigned* address, unsigned value) {
  const unsigned old = *address;
  *address = old | value;
  return old;
}

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return unsigned(uint64_t{a} * b >> 32); }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return uint64_t(__uint128_t{a} * b >> 64); }

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorMemoryAllocation = 2,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorLaunchFailure = 719,
  cudaErrorStreamCaptureUnsupported = 900,
};
using cudaStream_t = struct CUstream_st*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace onnxdrop::shim {
// Queues a grid that runs `kernel` in each thread. The runtime that the kernels are linked to defines it.
cudaError_t submit(const cudaLaunchConfig_t& config, std::function<void()> kernel);
}  // namespace onnxdrop::shim

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "A kernel's parameters are limited to 4 KB.");
  return onnxdrop::shim::submit(
      *config, [kernel, copied = std::tuple<Parameters...>(arguments...)] { std::apply(kernel, copied); });
}

enum cudaMemcpyKind { cudaMemcpyDeviceToDevice = 3 };

// With CUDA's own linkage, so that any libcudart can supply them.
extern "C" {
const char* cudaGetErrorName(cudaError_t error);
const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaMalloc(void** pointer, size_t bytes);
cudaError_t cudaFree(void* pointer);
cudaError_t cudaMemsetAsync(void* pointer, int value, size_t bytes, cudaStream_t stream);
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
}
