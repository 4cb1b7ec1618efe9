// The work on either side of a product in 8 bits. The specification is onnxdrop/reference/int8.py.
#pragma once

#include <cstdint>

#include "core/executor.h"

namespace onnxdrop {

// A row is cut into this many parts, which are mixed.
constexpr int64_t kRowParts = 16;

inline int64_t padded_depth(int64_t depth) { return (depth + kRowParts - 1) / kRowParts * kRowParts; }

struct QuantizeCall {
  int64_t rows, depth;
  const float* x;   // [rows, depth]
  uint8_t* levels;  // [rows, padded_depth(depth)]
  float* steps;     // [rows]
};

struct RescaleCall {
  int64_t rows, columns;
  const int32_t* sums;  // [rows, columns]
  const float *row_steps, *column_steps, *bias;
  float* y;
};

struct Int8Kernels {
  void (*quantize)(const QuantizeCall&, const Executor&);
  void (*rescale)(const RescaleCall&, const Executor&);
};

}  // namespace onnxdrop
