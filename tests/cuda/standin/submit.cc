// Puts the shim's emulated grids on the stand-in's streams. The shim's other CUDA calls link to runtime.cc by name.
#include <cuda_runtime.h>

#include <utility>

#include "streams.h"

cudaError_t onnxdrop::shim::submit(const cudaLaunchConfig_t& config, std::function<void()> kernel) {
  const dim3 grid = config.gridDim, block = config.blockDim;
  return static_cast<cudaError_t>(standin::launch_onnxdrop_kernel(
      config.stream, {grid.x, grid.y, grid.z}, {block.x, block.y, block.z},
      [grid, block, kernel = std::move(kernel)] { run_grid(grid, block, {}, kernel); }));
}
