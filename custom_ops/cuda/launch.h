// Starting kernels and reporting CUDA's errors: what every launcher shares.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "core/host_device.h"

namespace onnxdrop::cuda {

constexpr unsigned kMaxThreads = 256;

// No result may depend on this. Tests vary it, so that small tensors take the paths that large ones do.
struct LaunchShape {
  // In a block: a multiple of 32, up to kMaxThreads.
  unsigned threads = kMaxThreads;
  // Kernels stride over the work that a grid of this size does not cover.
  unsigned max_blocks = 0x7fffffff;
  // Use 64-bit indices even where 32 bits would do.
  bool wide_indices = false;
};

inline LaunchShape launch_shape;

inline uint64_t blocks_for(int64_t threads) { return ceil_div(threads, launch_shape.threads); }

inline void check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA could not ") + action + ": " + cudaGetErrorString(error) + " (" +
                           cudaGetErrorName(error) + "). Run `onnxdrop doctor`, or use the CPU.");
}

// Starts up to `blocks` blocks of launch_shape.threads threads, and returns without waiting for them.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), uint64_t blocks, void* stream, const Arguments&... arguments) {
  if (blocks == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(std::min<uint64_t>(blocks, launch_shape.max_blocks)));
  config.blockDim = dim3(launch_shape.threads);
  config.stream = static_cast<cudaStream_t>(stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
}

}  // namespace onnxdrop::cuda
