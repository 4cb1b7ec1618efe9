// Where a kernel's work goes: a stream on a device, or the runtime's threads on the host.
#pragma once

#include <cstddef>
#include <cstdint>

namespace onnxdrop {

struct Executor {
  using Task = void (*)(void* closure, size_t index);

  // The runtime's cudaStream_t. Null on the CPU.
  void* stream = nullptr;
  // Runs tasks 0 to count - 1 and waits for them. Null means the calling thread alone.
  void (*run_tasks)(const void* pool, Task task, void* closure, size_t count) = nullptr;
  const void* pool = nullptr;

  // Calls `body(index)` for each index below `count`, in any order and on any thread. `body` must not throw.
  template <class Body>
  void parallel_for(int64_t count, Body body) const {
    if (count > 1 && run_tasks) {
      const Task task = [](void* closure, size_t index) {
        (*static_cast<Body*>(closure))(static_cast<int64_t>(index));
      };
      run_tasks(pool, task, &body, static_cast<size_t>(count));
    } else {
      for (int64_t index = 0; index < count; ++index) body(index);
    }
  }
};

}  // namespace onnxdrop
