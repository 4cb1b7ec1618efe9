// Dividing work among the runtime's threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <new>
#include <stdexcept>
#include <thread>

#include "core/executor.h"
#include "cpu/span.h"

namespace onnxdrop::cpu {

// How many tasks to make of work that is worth `grains` of them.
// The runtime does not say how many threads it has, so the machine's count stands in.
inline int64_t task_count(double grains, int64_t tasks_per_thread) {
  static const int64_t threads = std::max(1u, std::thread::hardware_concurrency());
  return static_cast<int64_t>(std::clamp(grains, 1.0, static_cast<double>(threads * tasks_per_thread)));
}

// Part `index` of `size` things, among `parts` nearly equal ones.
inline Span share(int64_t size, int64_t parts, int64_t index) {
  return {size * index / parts, size * (index + 1) / parts};
}

// Unlike parallel_for's, this body may run out of memory.
template <class Body>
void run_tasks(const Executor& executor, int64_t count, Body body) {
  std::atomic<bool> failed{false};
  executor.parallel_for(count, [&](int64_t index) {
    try {
      body(index);
    } catch (const std::bad_alloc&) {
      failed = true;
    }
  });
  if (failed) throw std::runtime_error("onnxdrop ran out of memory. Use a smaller batch.");
}

}  // namespace onnxdrop::cpu
