// What the kernels share: hints that a host compiler would warn about, a thread's place in its grid, and what device
// code cannot take from the standard library.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#ifdef __CUDA_ARCH__
#define ONNXDROP_UNROLLED _Pragma("unroll")
#define ONNXDROP_ROLLED _Pragma("unroll 1")
#else
#define ONNXDROP_UNROLLED
#define ONNXDROP_ROLLED
#endif

namespace onnxdrop::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = ~0u;

__device__ __forceinline__ int64_t first_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ __forceinline__ int64_t thread_count() { return int64_t{gridDim.x} * blockDim.x; }

template <class T>
__device__ __forceinline__ T smaller(T a, T b) {
  return a < b ? a : b;
}

}  // namespace onnxdrop::cuda
