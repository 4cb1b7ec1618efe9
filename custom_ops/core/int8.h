// A product in 8 bits. The specification is onnxdrop/reference/int8.py.
#pragma once

#include <cstdint>

#include "core/executor.h"

namespace onnxdrop {

// A row is cut into this many parts, which are mixed.
constexpr int64_t kRowParts = 64;
// The level that stands for 0.
constexpr uint8_t kZeroLevel = 64;
// Weights come in panels of 16 columns, where 4 rows of a column lie together.
constexpr int64_t kPanelColumns = 16, kDepthRun = 4;
// Within this many rows of weights, a column's first two of each run sum in 16 bits, and so do its last two.
constexpr int64_t kBoundedDepth = 16;

inline int64_t padded_depth(int64_t depth) { return (depth + kRowParts - 1) / kRowParts * kRowParts; }
inline int64_t panel_count(int64_t columns) { return (columns + kPanelColumns - 1) / kPanelColumns; }

inline float rescaled(int32_t sum, float column_step, float row_step, float bias) {
  return static_cast<float>(sum) * column_step * row_step + bias;
}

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

struct MultiplyCall {
  int64_t rows, depth, columns;
  const uint8_t* levels;  // [rows, depth]
  const int8_t* panels;   // [panel_count(columns), depth / kDepthRun, kPanelColumns, kDepthRun]
  const int32_t* column_sums;
  const float *row_steps, *column_steps, *bias;
  float* y;
};

struct Int8Kernels {
  void (*quantize)(const QuantizeCall&, const Executor&);
  void (*rescale)(const RescaleCall&, const Executor&);
  void (*multiply)(const MultiplyCall&, const Executor&);
};

}  // namespace onnxdrop
