// The emulated CUDA runtime, and the functions through which tests steer it.
#include <cstdlib>
#include <mutex>
#include <utility>
#include <vector>

#include "cuda/launch.h"
#include "cuda_runtime.h"

namespace {

std::mutex device_mutex;
onnxdrop::shim::Schedule schedule;
bool capturing = false;
std::vector<std::vector<std::function<void()>>> graphs;
int calls_until_failure = -1;
int current_device = 0;
int64_t operations = 0;
cudaStream_t last_stream = nullptr;

bool fails() { return calls_until_failure >= 0 && calls_until_failure-- == 0; }

cudaError_t enqueue(cudaStream_t stream, std::function<void()> work) {
  const std::lock_guard lock(device_mutex);
  if (fails()) return cudaErrorLaunchFailure;
  ++operations;
  last_stream = stream;
  if (capturing) {
    graphs.back().push_back(std::move(work));
  } else {
    work();
  }
  return cudaSuccess;
}

// The verdict on a call that allocates or waits, which no graph can hold.
cudaError_t blocking() {
  const std::lock_guard lock(device_mutex);
  return capturing ? cudaErrorStreamCaptureUnsupported : fails() ? cudaErrorLaunchFailure : cudaSuccess;
}

bool within(dim3 size, dim3 most) { return size.x - 1 < most.x && size.y - 1 < most.y && size.z - 1 < most.z; }

}  // namespace

cudaError_t onnxdrop::shim::submit(const cudaLaunchConfig_t& config, std::function<void()> kernel) {
  const dim3 grid = config.gridDim, block = config.blockDim;
  if (!within(grid, {0x7fffffff, 65535, 65535}) || !within(block, {1024, 1024, 64}) ||
      block.x * block.y * block.z > 1024) {
    return cudaErrorInvalidConfiguration;
  }
  return enqueue(config.stream, [grid, block, kernel = std::move(kernel)] { run_grid(grid, block, schedule, kernel); });
}

const char* cudaGetErrorName(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return "cudaSuccess";
    case cudaErrorMemoryAllocation:
      return "cudaErrorMemoryAllocation";
    case cudaErrorInvalidConfiguration:
      return "cudaErrorInvalidConfiguration";
    case cudaErrorLaunchFailure:
      return "cudaErrorLaunchFailure";
    case cudaErrorStreamCaptureUnsupported:
      return "cudaErrorStreamCaptureUnsupported";
  }
  return "cudaErrorUnknown";
}

const char* cudaGetErrorString(cudaError_t) { return "emulated"; }

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  if (const cudaError_t error = blocking()) return error;
  *pointer = std::malloc(bytes);
  if (!*pointer) return cudaErrorMemoryAllocation;
  std::memset(*pointer, 0xa5, bytes);
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  std::free(pointer);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* pointer, int value, size_t bytes, cudaStream_t stream) {
  return enqueue(stream, [=] { std::memset(pointer, value, bytes); });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  return enqueue(stream, [=] { std::memcpy(to, from, bytes); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t) { return blocking(); }

// None of these may be called while an operator runs.
#pragma GCC visibility push(default)
extern "C" {

void OnnxdropShimSetLaunchShape(unsigned threads, unsigned max_blocks, bool wide_indices, bool reverse) {
  onnxdrop::cuda::launch_shape = {threads, max_blocks, wide_indices};
  schedule.reversed = reverse;
}

void OnnxdropShimSampleBlocks(unsigned count) { schedule.sampled_blocks = count; }
void OnnxdropShimIgnoreBarrier(int line) { schedule.ignored_barrier = line; }

// Until the capture ends, work is recorded and not run.
void OnnxdropShimBeginCapture() {
  graphs.emplace_back();
  capturing = true;
}

int OnnxdropShimEndCapture() {
  capturing = false;
  return static_cast<int>(graphs.size()) - 1;
}

void OnnxdropShimReplay(int graph) {
  for (const auto& work : graphs.at(graph)) work();
}

void OnnxdropShimFailCall(int after_successes) { calls_until_failure = after_successes; }
void OnnxdropShimSetDevice(int device) { current_device = device; }
int64_t OnnxdropShimOperations() { return operations; }
void* OnnxdropShimLastStream() { return last_stream; }
}
#pragma GCC visibility pop
