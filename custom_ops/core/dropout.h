// What a backend implements to serve the domain ai.onnxdrop.
#pragma once

#include <functional>

#include "core/dtype.h"
#include "core/executor.h"
#include "core/layout.h"
#include "core/scaling.h"

namespace onnxdrop {

// One validated run of a node on a tensor that is not empty. Pointers are in the backend's memory, aligned to their
// element type only. The host cannot read a device's ratio, so there the kernel must check it.
struct DropoutCall {
  Layout layout;
  DType dtype;
  Variant variant;
  bool forward;  // Dropout itself, as opposed to its linear part
  int64_t site;
  const void* x;  // null for DropoutMask
  const float* ratio;
  const int64_t* keys;  // [parts, 4]; null for DropoutApply
  const uint8_t* mask;  // [parts, mask_row_bytes]; DropoutApply only
  const bool* active;
  void* y;  // may be x; for DropoutMask, [parts, mask_row_bytes]
  // For `dropout` and `apply`: ratio and active are in the host's memory, and are read before the launch returns.
  bool scalars_on_host = false;
};

// Stores seed_value(seed, 0) on its first call, seed_value(seed, 1) on the next, and so on.
using Seeder = std::function<void(int64_t* output, const Executor& executor)>;

// Each reports a failure by throwing.
struct DropoutKernels {
  // Dropout and DropoutGrad.
  void (*dropout)(const DropoutCall& call, const Executor& executor);
  // The layout is already by_part.
  void (*mask)(const DropoutCall& call, const Executor& executor);
  // Of the layout, only count, parts, part_size and run matter.
  void (*apply)(const DropoutCall& call, const Executor& executor);
  // Called once for each Seed node. Null on the host, where the adapter stores the value itself.
  Seeder (*make_seeder)(int64_t seed);
};

}  // namespace onnxdrop
