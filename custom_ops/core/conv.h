// The layers of a convolutional net whose channels come last. The specification is onnxdrop/reference/conv.py.
#pragma once

#include <cstdint>
#include <vector>

#include "core/executor.h"
#include "core/int8.h"

namespace onnxdrop {

// Maps of fewer axes get further ones of size 1.
constexpr int kMapAxes = 3;

// What is made of the values under a window.
enum class LayerKind { kDense, kLevels, kDepthwise, kMaximum };

constexpr bool mixes_channels(LayerKind kind) { return kind == LayerKind::kDense || kind == LayerKind::kLevels; }

enum class Activation { kClip, kLeaky, kGate, kSwish };
constexpr int kActivationCount = 4;

// The rows of a layer's `table`, each with a value for each output channel.
enum TableRow { kScale, kBias, kLow, kHigh, kSlope, kOffset, kGain, kShift, kLast, kTableRows };

struct MapAxis {
  int64_t input = 1, kernel = 1, stride = 1, dilation = 1, pad = 0;
  // The window has this many positions. Each gives `phases` outputs, of which the axis's first `crop` are left out.
  int64_t positions = 1, phases = 1, crop = 0;
  int64_t output = 1;
};

// A tensor that is broadcast to the output. A stride is 0 where its size is 1.
struct Operand {
  const float* data;
  int64_t sample_stride, strides[kMapAxes];
};

// One of the tensors whose channels, side by side, are a layer's input.
struct Source {
  const float* data;
  int64_t sample_stride, channels;
};

// One validated run, with an output that is not empty.
struct LayerCall {
  LayerKind kind;
  Activation activation;
  int64_t samples, channels, columns, groups;
  MapAxis axes[kMapAxes];
  std::vector<Source> sources;
  // kDense: float [phases, groups, panels, taps, channels / groups, 16]
  // kLevels: int8 [phases, groups, panels, taps, runs of 4 channels, 16, 4]
  // kDepthwise: float [panels, taps, 16]
  const void* panels;
  const float* table;  // [kTableRows, columns]
  Operand addend, factors;
  const float* input_scales;   // kLevels: [channels]
  const int32_t* column_sums;  // kLevels: [phases, columns]
  float* y;

  int64_t taps() const { return axes[0].kernel * axes[1].kernel * axes[2].kernel; }
  int64_t phases() const { return axes[0].phases * axes[1].phases * axes[2].phases; }
  int64_t input_pixels() const { return axes[0].input * axes[1].input * axes[2].input; }
  // The 32-bit words of a pixel that one output reads.
  int64_t group_words() const {
    if (!mixes_channels(kind)) return 1;
    return kind == LayerKind::kLevels ? (channels / groups + kDepthRun - 1) / kDepthRun : channels / groups;
  }
};

// The samples, the map's axes and the channels.
constexpr int kResampledAxes = kMapAxes + 2;

struct ResampleCall {
  int64_t input[kResampledAxes], output[kResampledAxes];
  // For each output along the axis, where it lies in the input: from 0 to input - 1.
  const float* coordinates[kResampledAxes];
  const float* x;
  float* y;
};

struct TransposeCall {
  int64_t samples, rows, columns;
  const float* x;  // [samples, rows, columns]
  float* y;        // [samples, columns, rows]
};

struct ConvKernels {
  void (*layer)(const LayerCall&, const Executor&);
  void (*resample)(const ResampleCall&, const Executor&);
  void (*transpose)(const TransposeCall&, const Executor&);
};

}  // namespace onnxdrop
