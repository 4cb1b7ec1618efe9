// What a backend implements to serve the domain ai.onnxdrop.sparse. The specification is onnxdrop/reference/window.py.
#pragma once

#include "core/dtype.h"
#include "core/executor.h"

namespace onnxdrop {

// One start for each example, as int64 when `wide` and otherwise as int32.
struct Starts {
  const void* data;
  bool wide;

  ONNXDROP_HD int64_t operator[](int64_t n) const {
    return wide ? static_cast<const int64_t*>(data)[n] : static_cast<const int32_t*>(data)[n];
  }
};

// W is [rows, columns]. Example n uses the [height, width] block whose corner is (top[n], left[n]).
struct Windows {
  int64_t batch;
  int64_t rows, columns;
  int64_t height, width;
  Starts top, left;

  // Nothing is added to a start before it has passed this test, so no start can overflow.
  ONNXDROP_HD bool fits(int64_t row, int64_t column) const {
    return row >= 0 && row <= rows - height && column >= 0 && column <= columns - width;
  }
};

// One validated run of a node. Pointers are in the backend's memory, and those that the operator lacks are null. Any
// size may be 0, but the first output of WindowSparse and of WindowSparseGrad is not empty. The host cannot read a
// device's starts, so there the kernel must check them.
struct WindowCall {
  Windows windows;
  DType dtype;
  const void *x, *dy, *w, *b;
  // Either float32, or of `dtype`.
  const void* scale;
  bool scale_is_float32;
  // Y, dX, or the new W, which may be w.
  void* result;
  // May be b.
  void* new_b;
};

template <class T>
ONNXDROP_HD Real<T> read_scale(const WindowCall& call) {
  return call.scale_is_float32 ? *static_cast<const float*>(call.scale) : widen(*static_cast<const T*>(call.scale));
}

// Calls `body(T{})` with the C++ type of one of this domain's three element types.
template <class Body>
void with_window_type(DType dtype, Body&& body) {
  dtype == DType::kFloat64 ? body(double{}) : dtype == DType::kFloat16 ? body(Float16{}) : body(float{});
}

// Each reports a failure by throwing.
struct WindowKernels {
  void (*forward)(const WindowCall& call, const Executor& executor);
  void (*grad)(const WindowCall& call, const Executor& executor);
  void (*accumulate)(const WindowCall& call, const Executor& executor);
};

}  // namespace onnxdrop
