// Checks the arguments of the C functions, and hands them to a backend. Each library compiles this for itself.
#include "direct/onnxdrop.h"

#include <algorithm>
#include <atomic>
#include <cstdio>

#include "core/dropout_checks.h"
#include "core/window_checks.h"
#include "cpu/dropout.h"
#include "cpu/instruction_set.h"
#include "cpu/window.h"

#if defined(ONNXDROP_WITH_CUDA) || defined(ONNXDROP_CUDA_SHIM)
#define ONNXDROP_HAS_CUDA_KERNELS
#include "cuda/dropout.h"
#include "cuda/window.h"
#endif

namespace onnxdrop::direct {
namespace {

thread_local char last_error[512];

// Runs `body` at the ABI's edge: whatever it throws becomes a status.
template <class Body>
OnnxdropStatus guarded(Body body) noexcept {
  try {
    body();
    return kOnnxdropOk;
  } catch (const std::exception& error) {
    std::snprintf(last_error, sizeof last_error, "%s", error.what());
    return dynamic_cast<const InvalidArgument*>(&error) ? kOnnxdropInvalidArgument : kOnnxdropFailure;
  }
}

// Each thread of the team takes the next task when it is free.
void run_on_team(const void* pool, Executor::Task task, void* closure, size_t count) {
  struct Tasks {
    Executor::Task task;
    void* closure;
    size_t count;
    std::atomic<size_t> next;
  } tasks{task, closure, count, {0}};
  const auto work = [](void* data) {
    Tasks& shared = *static_cast<Tasks*>(data);
    for (size_t index = shared.next++; index < shared.count; index = shared.next++) shared.task(shared.closure, index);
  };
  // The whole team even for few tasks: OpenMP ends the threads that a smaller team leaves over.
  const auto& queue = *static_cast<const OnnxdropQueue*>(pool);
  queue.run_team(work, &tasks, static_cast<unsigned>(queue.threads), 0);
}

struct Backend {
  const DropoutKernels& dropout;
  const WindowKernels& window;
  Executor executor;
};

Backend backend_for(const OnnxdropQueue& queue) {
  if (queue.on_gpu) {
#ifdef ONNXDROP_HAS_CUDA_KERNELS
    return {cuda::dropout_kernels(), cuda::window_kernels(), {queue.stream, nullptr, nullptr}};
#else
    throw std::runtime_error("this library has no CUDA kernels. Call the CUDA library instead.");
#endif
  }
  try {
    cpu::instruction_set();  // A bad ONNXDROP_ISA fails here, and not on a thread of the team.
  } catch (const InvalidArgument& error) {
    throw std::runtime_error(error.what());
  }
  const bool has_team = queue.run_team && queue.threads > 1;
  return {cpu::dropout_kernels(), cpu::window_kernels(), {nullptr, has_team ? run_on_team : nullptr, &queue}};
}

DType checked_type(int32_t number, std::initializer_list<DType> allowed) {
  const auto dtype = static_cast<DType>(number);
  if (std::find(allowed.begin(), allowed.end(), dtype) == allowed.end()) {
    reject("there is no kernel for ONNX's element type ", number, ". Convert the tensors to float32.");
  }
  return dtype;
}

void check_sizes(const Shape& sizes) {
  if (std::any_of(sizes.begin(), sizes.end(), [](int64_t size) { return size < 0; })) {
    reject("sizes must be at least 0, but are ", sizes, ".");
  }
}

void dropout(const OnnxdropDropoutSpec& spec, const void* x, const int64_t* keys, void* y, const OnnxdropQueue& queue) {
  check_sizes({spec.parts, spec.rank, spec.shared_axis_count});
  const Shape shape(spec.shape, spec.shape + spec.rank);
  check_sizes(shape);
  check_ratio(spec.ratio);
  const bool active = spec.active != 0;
  DropoutCall call{};
  call.layout = make_layout(shape, spec.parts, 0, {spec.shared_axes, spec.shared_axes + spec.shared_axis_count});
  call.dtype = checked_type(spec.dtype, {DType::kFloat32, DType::kFloat64, DType::kFloat16, DType::kBFloat16});
  call.variant = checked_variant(spec.variant);
  call.forward = !spec.gradient;
  call.x = x;
  call.ratio = &spec.ratio;
  call.keys = keys;
  call.active = &active;
  call.y = y;
  call.scalars_on_host = true;
  const Backend backend = backend_for(queue);
  if (call.layout.count > 0) backend.dropout.dropout(call, backend.executor);
}

WindowCall window_call(const OnnxdropWindows& given, const void* w, void* result, const OnnxdropQueue& queue) {
  check_sizes({given.batch, given.rows, given.columns, given.height, given.width});
  const Starts top{given.output_start, true}, left{given.input_start, true};
  WindowCall call{};
  call.windows = {given.batch, given.rows, given.columns, given.height, given.width, top, left};
  check_windows(call.windows, !queue.on_gpu);
  call.dtype = checked_type(given.dtype, {DType::kFloat32, DType::kFloat64, DType::kFloat16});
  call.w = w;
  call.result = result;
  return call;
}

}  // namespace
}  // namespace onnxdrop::direct

using namespace onnxdrop::direct;

const char* OnnxdropLastError() { return last_error; }

OnnxdropStatus OnnxdropDropout(const OnnxdropDropoutSpec* spec, const void* x, const int64_t* keys, void* y,
                               const OnnxdropQueue* queue) {
  return guarded([&] { dropout(*spec, x, keys, y, *queue); });
}

OnnxdropStatus OnnxdropWindowSparse(const OnnxdropWindows* windows, const void* x, const void* w, const void* b,
                                    void* y, const OnnxdropQueue* queue) {
  return guarded([&] {
    onnxdrop::WindowCall call = window_call(*windows, w, y, *queue);
    call.x = x;
    call.b = b;
    const Backend backend = backend_for(*queue);
    if (windows->batch > 0 && windows->height > 0) backend.window.forward(call, backend.executor);
  });
}

OnnxdropStatus OnnxdropWindowSparseGrad(const OnnxdropWindows* windows, const void* dy, const void* w, void* dx,
                                        const OnnxdropQueue* queue) {
  return guarded([&] {
    onnxdrop::WindowCall call = window_call(*windows, w, dx, *queue);
    call.dy = dy;
    const Backend backend = backend_for(*queue);
    if (windows->batch > 0 && windows->width > 0) backend.window.grad(call, backend.executor);
  });
}

OnnxdropStatus OnnxdropWindowSparseAccumulate(const OnnxdropWindows* windows, const void* x, const void* dy,
                                              const float* scale, void* w, void* b, const OnnxdropQueue* queue) {
  return guarded([&] {
    onnxdrop::WindowCall call = window_call(*windows, w, w, *queue);
    call.x = x;
    call.dy = dy;
    call.b = call.new_b = b;
    call.scale = scale;
    call.scale_is_float32 = true;
    const Backend backend = backend_for(*queue);
    backend.window.accumulate(call, backend.executor);
  });
}
