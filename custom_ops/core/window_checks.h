// What every caller of the WindowSparse kernels must check first.
#pragma once

#include "core/error.h"
#include "core/window.h"

namespace onnxdrop {

inline void check_starts(const char* name, Starts starts, int64_t batch, int64_t window, int64_t size,
                         const char* unit) {
  for (int64_t n = 0; n < batch; ++n) {
    if (starts[n] >= 0 && starts[n] <= size - window) continue;
    reject(name, " must be from 0 to ", size - window, ", but is ", starts[n], " in row ", n, ". Starts count from 0, ",
           "and a window of ", window, " must fit in the ", size, " ", unit, " of W.");
  }
}

// Throws InvalidArgument. The starts are read only if they are `on_host`.
inline void check_windows(const Windows& windows, bool on_host) {
  if (windows.height > windows.rows || windows.width > windows.columns) {
    reject("an output window of ", windows.height, " and an input window of ", windows.width,
           " do not fit in W, which has the shape ", Shape{windows.rows, windows.columns},
           ". W is [output size, input size].");
  }
  if (!on_host) return;
  check_starts("input_start", windows.left, windows.batch, windows.width, windows.columns, "columns");
  check_starts("output_start", windows.top, windows.batch, windows.height, windows.rows, "rows");
}

}  // namespace onnxdrop
