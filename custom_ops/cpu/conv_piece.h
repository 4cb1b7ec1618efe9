// What the loops of a layer work on: a piece of one sample's output, and where the values under its windows lie.
#pragma once

#include <cstdint>
#include <vector>

#include "core/conv.h"
#include "cpu/instruction_set.h"
#include "cpu/span.h"

namespace onnxdrop::cpu {

// Of the pixels whose sums are held in registers together.
constexpr int kMostTilePixels = 8;
// The bytes of a panel that meet one word of the input.
constexpr int64_t kStepBytes = kPanelColumns * sizeof(float);

// The least and the greatest of a sample's scaled values and 0. Both are NaN if a value is not finite.
struct Range {
  float low, high;
};

// A sample's value is (level - zero) * step.
struct Levels {
  float factor, step;
  int32_t zero;
};

struct Piece {
  int64_t sample;
  Span positions[kMapAxes];
  // Of all groups in turn.
  Span panels;
  Levels levels;
};

// Offsets in bytes: of a word from a window's start, and of the weights that it meets from a panel's.
struct Step {
  uint32_t input, weights;
};

// Offsets of an output pixel: of its window in bytes, and in the other tensors in floats.
struct Pixel {
  int64_t window, y, addend, factors;
};

// The part of the input that a piece reads, with its padding. Its buffers serve one piece after another.
class Patch {
 public:
  // Where it needs no padding and no rounding, a patch of a layer that mixes no channels is the input itself.
  void cut(const LayerCall& call, const Piece& piece);
  // The words of a window, for one group. With `seen`, only the channels that hold a value other than 0.
  void list_steps(const LayerCall& call, int64_t group, const float* seen);
  // The pixels that one phase gives. The last is repeated to fill the last tile.
  void list_pixels(const LayerCall& call, const Piece& piece, int64_t phase);

  const uint8_t* data = nullptr;
  // Null if nothing is to be copied.
  uint8_t* copy = nullptr;
  int64_t pixel_bytes = 0;
  // For each place of the copy along an axis, the place in the input, or -1 in the padding.
  std::vector<int64_t> places[kMapAxes];
  // A value for each channel, and a panel more.
  std::vector<float> by_channel;
  std::vector<Step> steps;
  std::vector<Pixel> pixels;
  int64_t pixel_count = 0;

 private:
  struct alignas(kStepBytes) Line {
    uint8_t bytes[kStepBytes];
  };

  int64_t strides_[kMapAxes] = {}, spacings_[kMapAxes] = {};
  std::vector<Line> buffer_;
};

struct LayerLoops {
  Range (*measure)(const LayerCall& call, int64_t sample, Span pixels);
  void (*compute)(const LayerCall& call, const Piece& piece, Patch& patch);
};

LayerLoops portable_layer_loops();
#ifdef ONNXDROP_X86
LayerLoops avx2_layer_loops(bool vnni);
LayerLoops avx512_layer_loops(bool vnni);
#endif

}  // namespace onnxdrop::cpu
