// Hints to nvcc that a host compiler would warn about, and what device code cannot take from the standard library.
#pragma once

#include <cuda_runtime.h>

#ifdef __CUDA_ARCH__
#define ONNXDROP_UNROLLED _Pragma("unroll")
#define ONNXDROP_ROLLED _Pragma("unroll 1")
#else
#define ONNXDROP_UNROLLED
#define ONNXDROP_ROLLED
#endif

namespace onnxdrop::cuda {

template <class T>
__device__ __forceinline__ T smaller(T a, T b) {
  return a < b ? a : b;
}

}  // namespace onnxdrop::cuda
