#include "streams.h"

#include <driver_types.h>

#include <set>
#include <utility>

#include "ledger.h"
#include "memory.h"

namespace standin {
namespace {

auto& capturing_streams = *new std::set<Stream*>;

Status enqueue(void* handle, Work work) {
  const auto held = lock();
  if (!is_capturing(handle)) {
    work();
    return cudaSuccess;
  }
  if (stream_of(handle)->invalidated) return cudaErrorStreamCaptureInvalidated;
  stream_of(handle)->graph->push_back(std::move(work));
  return cudaSuccess;
}

Status invalidate(Stream& stream, const std::string& call) {
  if (!stream.invalidated) fault("illegal call during capture: " + call);
  stream.invalidated = true;
  return cudaErrorStreamCaptureUnsupported;
}

bool is_within(Extent size, Extent most) { return size.x - 1 < most.x && size.y - 1 < most.y && size.z - 1 < most.z; }

Status check_card(void* handle, const std::string& name) {
  const Stream* stream = stream_of(handle);
  if (!stream || stream->card == current_card()) return cudaSuccess;
  fault("wrong device: " + name + " is put on a stream of card " + std::to_string(stream->card) + " while card " +
        std::to_string(current_card()) + " is current");
  return cudaErrorInvalidResourceHandle;
}

Status check_grid(const std::string& name, Extent grid, Extent block) {
  if (is_within(grid, {0x7fffffff, 65535, 65535}) && is_within(block, {1024, 1024, 64}) &&
      block.x * block.y * block.z <= 1024) {
    return cudaSuccess;
  }
  fault("invalid grid for " + name);
  return cudaErrorInvalidConfiguration;
}

Work as_kernel(const std::string& name, Work work) {
  return [name, work = std::move(work), card = current_card()] {
    if (!work) return unemulated(name);
    if (!ledger().compute) return;
    const DeviceAccess access(name, card);
    work();
  };
}

}  // namespace

Stream* stream_of(void* handle) {
  return handle == cudaStreamLegacy || handle == cudaStreamPerThread ? nullptr : static_cast<Stream*>(handle);
}

bool is_capturing(void* handle) {
  const auto held = lock();
  return stream_of(handle) && stream_of(handle)->graph;
}

Status enqueue_copy(void* stream, const std::string& name, Work work) {
  return enqueue(stream, [name, work = std::move(work)] {
    const DeviceAccess access(name, kAnyCard);
    work();
  });
}

Status enqueue_kernel(void* stream, const std::string& name, Work work) {
  if (const Status error = check_card(stream, name)) return error;
  return enqueue(stream, as_kernel(name, std::move(work)));
}

Status launch(void* stream, const std::string& name, Extent grid, Extent block, Work work) {
  if (const Status error = check_grid(name, grid, block)) return error;
  return enqueue_kernel(stream, name, std::move(work));
}

Status launch_onnxdrop_kernel(void* stream, Extent grid, Extent block, Work work) {
  const std::string name = "a kernel of onnxdrop";
  if (const Status error = check_grid(name, grid, block)) return error;
  if (const Status error = check_card(stream, name)) return error;
  return enqueue(stream, [kernel = as_kernel(name, std::move(work))] {
    count("onnxdrop kernels");
    if (!ledger().corrupt_kernels) kernel();
  });
}

Status check_blocking_call(const char* name) {
  const auto held = lock();
  Status status = cudaSuccess;
  for (Stream* stream : capturing_streams) {
    const bool is_own = stream->thread == std::this_thread::get_id();
    if (stream->mode == cudaStreamCaptureModeGlobal || (stream->mode == cudaStreamCaptureModeThreadLocal && is_own)) {
      status = invalidate(*stream, name);
    }
  }
  return status;
}

Status check_wait_for(void* stream) {
  const auto held = lock();
  return is_capturing(stream) ? invalidate(*stream_of(stream), "a wait for the stream") : cudaSuccess;
}

Status begin_capture(void* handle, int mode) {
  const auto held = lock();
  Stream* stream = stream_of(handle);
  if (!stream || stream->graph) {
    fault("a capture begins on the default stream, or on one that is capturing");
    return cudaErrorIllegalState;
  }
  count("captures");
  *stream = {stream->card, new Graph, ledger().break_captures, mode, std::this_thread::get_id()};
  capturing_streams.insert(stream);
  return cudaSuccess;
}

Status end_capture(void* handle, Graph** graph) {
  const auto held = lock();
  if (!is_capturing(handle)) return cudaErrorIllegalState;
  Stream* stream = stream_of(handle);
  capturing_streams.erase(stream);
  *graph = std::exchange(stream->graph, nullptr);
  if (!stream->invalidated) return cudaSuccess;
  delete std::exchange(*graph, nullptr);
  return cudaErrorStreamCaptureInvalidated;
}

Status replay(const Graph& graph, void* stream) {
  const auto held = lock();
  if (is_capturing(stream)) return invalidate(*stream_of(stream), "cudaGraphLaunch");
  count("replays");
  for (const Work& work : graph) work();
  return cudaSuccess;
}

}  // namespace standin
