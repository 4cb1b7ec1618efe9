#include "grid.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <deque>

#include "fiber.h"

namespace onnxdrop::shim {
namespace {

enum class State { kReady, kAtBarrier, kAtExchange, kDone };

void run_kernels();

struct Thread {
  Fiber fiber{run_kernels};
  State state = State::kDone;
  dim3 index;
  unsigned lane = 0;
  int barrier_line = 0;
  unsigned mask = 0;
  uint64_t offered = 0;
};

std::deque<Thread> threads;
Thread* current = nullptr;
const std::function<void()>* current_kernel = nullptr;
int ignored_line = 0;
// One warp runs at a time, and its lanes read an exchange before any of them completes the next.
uint64_t exchanged[warpSize];

void wait(State state) {
  current->state = state;
  current->fiber.pause();
}

void run_kernels() {
  for (;;) {
    (*current_kernel)();
    wait(State::kDone);
  }
}

unsigned ordered(unsigned i, unsigned count, bool reversed) { return reversed ? count - 1 - i : i; }

dim3 unflatten(uint64_t i, dim3 size) {
  return {unsigned(i % size.x), unsigned(i / size.x % size.y), unsigned(i / size.x / size.y)};
}

// Releases the lanes of every exchange that is complete, and says whether there was one.
bool complete_exchanges(Thread* const* warp, unsigned lanes) {
  bool waiting = false, released = false;
  for (unsigned lane = 0; lane < lanes; ++lane) {
    if (warp[lane]->state != State::kAtExchange) continue;
    waiting = true;
    const unsigned mask = warp[lane]->mask;
    bool complete = true;
    for (unsigned other = 0; other < warpSize && complete; ++other) {
      if (mask >> other & 1) {
        complete = other < lanes && warp[other]->state == State::kAtExchange && warp[other]->mask == mask;
      }
    }
    if (!complete) continue;
    for (unsigned other = 0; other < lanes; ++other) {
      if (!(mask >> other & 1)) continue;
      exchanged[other] = warp[other]->offered;
      warp[other]->state = State::kReady;
    }
    released = true;
  }
  if (waiting && !released) fault("a warp operation names a lane that never takes part in it");
  return released;
}

void run_warp(unsigned first, unsigned lanes, bool reversed) {
  Thread* warp[warpSize];
  for (unsigned lane = 0; lane < lanes; ++lane) warp[lane] = &threads[first + lane];
  do {
    for (unsigned i = 0; i < lanes; ++i) {
      current = warp[ordered(i, lanes, reversed)];
      if (current->state != State::kReady) continue;
      threadIdx = current->index;
      current->fiber.resume();
    }
  } while (complete_exchanges(warp, lanes));
}

// Says whether any thread was waiting. As on a GPU, threads that have returned are not waited for.
bool release_barrier(unsigned count) {
  int line = 0;
  for (unsigned i = 0; i < count; ++i) {
    Thread& thread = threads[i];
    if (thread.state != State::kAtBarrier) continue;
    if (line && line != thread.barrier_line) fault("the threads of a block wait at different barriers");
    line = thread.barrier_line;
    thread.state = State::kReady;
  }
  return line != 0;
}

}  // namespace

void run_grid(dim3 grid, dim3 block, Schedule schedule, const std::function<void()>& kernel) {
  const auto [reversed, sampled, ignored_barrier] = schedule;
  const unsigned count = block.x * block.y * block.z;
  const unsigned warps = (count + warpSize - 1) / warpSize;
  while (threads.size() < count) threads.emplace_back();
  for (unsigned i = 0; i < count; ++i) {
    threads[i].index = unflatten(i, block);
    threads[i].lane = i % warpSize;
  }
  gridDim = grid;
  blockDim = block;
  current_kernel = &kernel;
  ignored_line = ignored_barrier;

  const uint64_t blocks = uint64_t{grid.x} * grid.y * grid.z;
  for (uint64_t b = 0; b < blocks; ++b) {
    const uint64_t from_an_end = std::min(b, blocks - 1 - b);
    if (sampled && from_an_end > sampled && from_an_end + sampled < blocks / 2) continue;
    blockIdx = unflatten(reversed ? blocks - 1 - b : b, grid);
    for (unsigned i = 0; i < count; ++i) threads[i].state = State::kReady;
    do {
      for (unsigned w = 0; w < warps; ++w) {
        const unsigned first = ordered(w, warps, reversed) * warpSize;
        run_warp(first, std::min<unsigned>(warpSize, count - first), reversed);
      }
    } while (release_barrier(count));
  }
}

void wait_for_block(int line) {
  if (line == ignored_line) return;
  current->barrier_line = line;
  wait(State::kAtBarrier);
}

const uint64_t* exchange_in_warp(unsigned mask, uint64_t value) {
  if (!(mask >> current->lane & 1)) fault("a lane is missing from the mask of its own warp operation");
  current->mask = mask;
  current->offered = value;
  wait(State::kAtExchange);
  return exchanged;
}

unsigned own_lane() { return current->lane; }

void fault(const char* what) {
  std::fprintf(stderr, "Emulated CUDA fault in block (%u, %u, %u): %s.\n", blockIdx.x, blockIdx.y, blockIdx.z, what);
  std::abort();
}

}  // namespace onnxdrop::shim
