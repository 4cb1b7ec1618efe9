// libcudart's errors, devices, memory, streams and graphs.
#include "runtime.h"

#include <cstring>
#include <utility>

#include "ledger.h"
#include "memory.h"

using namespace standin;

namespace {

thread_local cudaError_t last_error = cudaSuccess;

struct ErrorText {
  cudaError_t error;
  const char* name;
  const char* description;
};

// In CUDA's own words, since onnxdrop reads some of them.
constexpr ErrorText kErrorTexts[] = {
    {cudaSuccess, "cudaSuccess", "no error"},
    {cudaErrorInvalidValue, "cudaErrorInvalidValue", "invalid argument"},
    {cudaErrorMemoryAllocation, "cudaErrorMemoryAllocation", "out of memory"},
    {cudaErrorInvalidConfiguration, "cudaErrorInvalidConfiguration", "invalid configuration argument"},
    {cudaErrorNoDevice, "cudaErrorNoDevice", "no CUDA-capable device is detected"},
    {cudaErrorInvalidDevice, "cudaErrorInvalidDevice", "invalid device ordinal"},
    {cudaErrorInvalidResourceHandle, "cudaErrorInvalidResourceHandle", "invalid resource handle"},
    {cudaErrorIllegalState, "cudaErrorIllegalState", "the operation cannot be performed in the present state"},
    {cudaErrorStreamCaptureUnsupported, "cudaErrorStreamCaptureUnsupported",
     "operation not permitted when stream is capturing"},
    {cudaErrorStreamCaptureInvalidated, "cudaErrorStreamCaptureInvalidated",
     "operation failed due to a previous error during capture"},
};

ErrorText text_of(cudaError_t error) {
  for (const ErrorText& text : kErrorTexts) {
    if (text.error == error) return text;
  }
  return {error, "cudaErrorUnknown", "unknown error"};
}

cudaError_t refuse_free(const std::string& call) {
  fault(call + " of memory that is not allocated");
  return returned(cudaErrorInvalidValue);
}

void copy(void* to, const void* from, size_t bytes) {
  if (is_on_device(to) && !is_on_device(from)) count("bytes up", bytes);
  if (!is_on_device(to) && is_on_device(from)) {
    count("bytes down", bytes);
    count("copies down");
  }
  std::memmove(to, from, bytes);
}

// A graph keeps the host's address, not what it held. The bytes of the capture are copied all the same, because a
// kernel might take the new ones for pointers and end the process before a test could read the fault.
Work captured_upload(void* to, const void* from, size_t bytes) {
  return [=, was_pinned = is_pinned(from), captured = std::string(static_cast<const char*>(from), bytes)] {
    if (was_pinned && !is_pinned(from)) {
      fault("use after free: a replay reads pinned memory that was freed");
    } else if (std::memcmp(from, captured.data(), bytes)) {
      fault("a replay reads host memory that changed after the capture");
    }
    copy(to, captured.data(), bytes);
  };
}

}  // namespace

cudaError_t standin::returned(Status status) {
  if (status) last_error = static_cast<cudaError_t>(status);
  return static_cast<cudaError_t>(status);
}

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorName(cudaError_t error) { return text_of(error).name; }
const char* cudaGetErrorString(cudaError_t error) { return text_of(error).description; }

cudaError_t cudaGetDeviceCount(int* cards) {
  *cards = card_count();
  return returned(*cards ? cudaSuccess : cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int* card) {
  *card = current_card();
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int card) {
  if (card < 0 || card >= card_count()) return returned(cudaErrorInvalidDevice);
  current_card() = card;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() { return returned(check_blocking_call(__func__)); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const auto held = lock();
  *free = free_bytes(current_card());
  *total = usage().limit;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  if (const Status error = check_blocking_call(__func__)) return returned(error);
  *pointer = bytes ? allocate(bytes) : nullptr;
  if (*pointer || !bytes) return cudaSuccess;
  count("out of memory");
  return returned(cudaErrorMemoryAllocation);
}

cudaError_t cudaFree(void* pointer) {
  if (!pointer) return cudaSuccess;
  if (const Status error = check_blocking_call(__func__)) return returned(error);
  return release(pointer) ? cudaSuccess : refuse_free(__func__);
}

cudaError_t cudaMallocHost(void** pointer, size_t bytes) {
  if (const Status error = check_blocking_call(__func__)) return returned(error);
  *pointer = allocate_pinned(bytes);
  return returned(*pointer ? cudaSuccess : cudaErrorMemoryAllocation);
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) { return cudaMallocHost(pointer, bytes); }

cudaError_t cudaFreeHost(void* pointer) {
  if (!pointer) return cudaSuccess;
  if (const Status error = check_blocking_call(__func__)) return returned(error);
  return release_pinned(pointer) ? cudaSuccess : refuse_free(__func__);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  if (is_capturing(stream) && !is_on_device(from)) {
    return returned(enqueue_copy(stream, "a copy", captured_upload(to, from, bytes)));
  }
  return returned(enqueue_copy(stream, "a copy", [=] { copy(to, from, bytes); }));
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  if (const Status error = check_blocking_call(__func__)) return returned(error);
  return cudaMemcpyAsync(to, from, bytes, kind, nullptr);
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width,
                              size_t height, cudaMemcpyKind, cudaStream_t stream) {
  return returned(enqueue_copy(stream, "a copy of rows", [=] {
    for (size_t row = 0; row < height; ++row) {
      copy(static_cast<char*>(to) + row * to_pitch, static_cast<const char*>(from) + row * from_pitch, width);
    }
  }));
}

cudaError_t cudaMemsetAsync(void* pointer, int value, size_t bytes, cudaStream_t stream) {
  return returned(enqueue_copy(stream, "a memset", [=] { std::memset(pointer, value, bytes); }));
}

cudaError_t cudaMemset(void* pointer, int value, size_t bytes) {
  return cudaMemsetAsync(pointer, value, bytes, nullptr);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  *stream = reinterpret_cast<cudaStream_t>(new Stream{current_card()});
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return returned(check_wait_for(stream)); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return cudaStreamSynchronize(stream); }

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  Graph* unfinished = nullptr;
  end_capture(stream, &unfinished);
  delete unfinished;
  delete stream_of(stream);
  return cudaSuccess;
}

// All work is done by the time its call returns, so an event has nothing to hold.
cudaError_t cudaEventCreate(cudaEvent_t* event) {
  static char any;
  *event = reinterpret_cast<cudaEvent_t>(&any);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  if (is_capturing(stream)) return returned(enqueue_copy(stream, "a host function", [=] { function(data); }));
  // Outside the lock, since the function takes onnxruntime's.
  function(data);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return returned(begin_capture(stream, mode));
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  Graph* captured = nullptr;
  const Status status = end_capture(stream, &captured);
  *graph = reinterpret_cast<cudaGraph_t>(captured);
  return returned(status);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const auto held = lock();
  if (!is_capturing(stream)) {
    *status = cudaStreamCaptureStatusNone;
  } else {
    *status = stream_of(stream)->invalidated ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  }
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  if (!graph) return returned(cudaErrorInvalidValue);
  *executable = reinterpret_cast<cudaGraphExec_t>(new Graph(*reinterpret_cast<Graph*>(graph)));
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return returned(replay(*reinterpret_cast<Graph*>(executable), stream));
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete reinterpret_cast<Graph*>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete reinterpret_cast<Graph*>(executable);
  return cudaSuccess;
}
}
