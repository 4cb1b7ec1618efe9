// Work runs at once, unless its stream is capturing. This header names no type of CUDA's, as the shim has its own.
#pragma once

#include <functional>
#include <string>
#include <thread>
#include <vector>

namespace standin {

using Work = std::function<void()>;
using Graph = std::vector<Work>;
// A cudaError_t.
using Status = int;

struct Stream {
  int card;
  // The rest describes the capture under way, if `graph` is set.
  Graph* graph = nullptr;
  bool invalidated = false;
  int mode = 0;
  std::thread::id thread = {};
};

// Null for the default streams.
Stream* stream_of(void* handle);
bool is_capturing(void* handle);

Status enqueue_copy(void* stream, const std::string& name, Work work);
// For a kernel or a library's call. An empty `work` says that it is not emulated.
Status enqueue_kernel(void* stream, const std::string& name, Work work);

struct Extent {
  unsigned x, y, z;
};
// As enqueue_kernel, if CUDA accepts such a grid.
Status launch(void* stream, const std::string& name, Extent grid, Extent block, Work work);
Status launch_onnxdrop_kernel(void* stream, Extent grid, Extent block, Work work);

// The verdict on a call that allocates or waits, and so invalidates a capture.
Status check_blocking_call(const char* name);
Status check_wait_for(void* stream);

Status begin_capture(void* stream, int mode);
Status end_capture(void* stream, Graph** graph);
Status replay(const Graph& graph, void* stream);

}  // namespace standin
