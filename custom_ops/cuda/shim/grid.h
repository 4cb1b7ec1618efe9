// Runs a kernel's grid on the host: one block at a time, and one fiber for each thread of the block.
#pragma once

#include <cstdint>
#include <functional>

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned width = 1, unsigned height = 1, unsigned depth = 1) : x(width), y(height), z(depth) {}
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

namespace onnxdrop::shim {

struct Schedule {
  // Takes blocks, warps and lanes from last to first. Each warp runs as far as it can before the next one starts, so a
  // missing barrier gives a wrong result in one order or the other.
  bool reversed = false;
  // Unless 0, only blocks this close to the grid's start, middle or end run: enough to try billions of elements.
  uint64_t sampled_blocks = 0;
  // Threads pass the barrier on this line of the source without waiting, as if it had been forgotten.
  int ignored_barrier = 0;
};

// Not reentrant.
void run_grid(dim3 grid, dim3 block, Schedule schedule, const std::function<void()>& kernel);

// The rest is for kernels to call. What CUDA leaves undefined, such as a barrier that threads disagree on, aborts.
void wait_for_block(int line);
// Gives the value of every lane in `mask`, by lane, once they have all arrived. It holds until the next call.
const uint64_t* exchange_in_warp(unsigned mask, uint64_t value);
unsigned own_lane();
[[noreturn]] void fault(const char* what);

}  // namespace onnxdrop::shim
