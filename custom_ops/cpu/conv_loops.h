// The loops of a layer, over vectors of 16 channels. Internal linkage lets each instruction set compile its own.
//
// The file that includes this defines ONNXDROP_TARGET, and in this namespace: Floats and Ints with the functions on
// them that are used here, and the sizes of the tiles whose sums fit the registers. A tile has kTilePanels panels by
// kTilePixels pixels, or kNarrowTilePixels in a layer that has fewer panels.
#pragma once

#include <algorithm>
#include <cstring>
#include <limits>

#include "cpu/conv_piece.h"

namespace onnxdrop::cpu {
namespace {

// The weights that meet all of a patch's tiles in turn, and so should stay in the second cache.
constexpr int64_t kWeightBytes = 1 << 17;
// How many bytes ahead a pass over the input asks for memory. The processor's own guesses stop at a page's end.
constexpr int64_t kAhead = 4096;
// Adding this rounds to a whole number, to even, and leaves that number in the lowest bits.
constexpr float kRounder = 3 << 22;

// The sums of a tile: floats, or the bits of integers.
struct Tile {
  Floats sums[kTilePanels][kMostTilePixels];
};

inline int lanes_from(int64_t first, int64_t count) { return static_cast<int>(std::min(kPanelColumns, count - first)); }

ONNXDROP_TARGET Range measure(const LayerCall& call, int64_t sample, Span pixels) {
  Floats low = splat(0), high = low, fault = low;
  const float* input_scales = call.input_scales;
  for (const Source& source : call.sources) {
    const int64_t channels = source.channels;
    const float* x = source.data + sample * source.sample_stride;
    // Two pixels at a time, as each result waits for the one before.
    for (int64_t pixel = pixels.begin; pixel < pixels.end; pixel += 2) {
      const float *first = x + pixel * channels, *second = x + std::min(pixel + 1, pixels.end - 1) * channels;
      for (int64_t at = 0; at < channels; at += kPanelColumns) {
        const int lanes = lanes_from(at, channels);
        prefetch(first + at, kAhead), prefetch(second + at, kAhead);
        const Floats scales = load(input_scales + at, lanes);
        const Floats a = times(load(first + at, lanes), scales), b = times(load(second + at, lanes), scales);
        low = least(low, least(a, b));
        high = greatest(high, greatest(a, b));
        fault = either(fault, times(plus(a, b), splat(0)));
      }
    }
    input_scales += channels;
  }
  float lanes[3][kPanelColumns];
  store(lanes[0], low, kPanelColumns), store(lanes[1], high, kPanelColumns), store(lanes[2], fault, kPanelColumns);
  Range range{0, 0};
  for (int i = 0; i < kPanelColumns; ++i) {
    if (lanes[2][i] != 0) return {lanes[2][i], lanes[2][i]};
    range = {std::min(range.low, lanes[0][i]), std::max(range.high, lanes[1][i])};
  }
  return range;
}

// Where a line of a source goes in the patch. For levels, `by_channel` holds each channel's factor. For a dense layer,
// it gathers the bits of each channel's values.
struct Target {
  uint8_t* start;
  int64_t pixel_bytes;
  float* by_channel;
  int32_t zero;
};

template <LayerKind kKind>
ONNXDROP_INLINE void put(Floats values, int lanes, uint8_t* pixel, int64_t at, float* by_channel, Ints zero) {
  if constexpr (kKind == LayerKind::kLevels) {
    store_levels(pixel + at, plus(rounded(times(values, load(by_channel + at, kPanelColumns))), zero), lanes);
  } else {
    store(reinterpret_cast<float*>(pixel) + at, values, lanes);
  }
  if constexpr (kKind == LayerKind::kDense) {
    store(by_channel + at, either(load(by_channel + at, kPanelColumns), values), kPanelColumns);
  }
}

// `line` is null in the padding.
template <LayerKind kKind>
ONNXDROP_TARGET ONNXDROP_APART void fill_line(const float* line, int64_t channels, const std::vector<int64_t>& places,
                                              Target target) {
  const Floats padding = splat(kKind == LayerKind::kMaximum ? -std::numeric_limits<float>::infinity() : 0);
  const Ints zero = splat_word(&target.zero);
  const int64_t whole = channels / kPanelColumns * kPanelColumns;
  const int rest = static_cast<int>(channels - whole);
  uint8_t* to = target.start;
  for (const int64_t x : places) {
    if (line && x >= 0) {
      const float* from = line + x * channels;
      for (int64_t at = 0; at < whole; at += kPanelColumns) {
        prefetch(from + at, kAhead);
        put<kKind>(load(from + at, kPanelColumns), kPanelColumns, to, at, target.by_channel, zero);
      }
      if (rest) put<kKind>(load(from + whole, rest), rest, to, whole, target.by_channel, zero);
    } else {
      for (int64_t at = 0; at < channels; at += kPanelColumns) {
        put<kKind>(padding, lanes_from(at, channels), to, at, target.by_channel, zero);
      }
    }
    to += target.pixel_bytes;
  }
}

template <LayerKind kKind>
void fill(const LayerCall& call, const Piece& piece, Patch& patch) {
  float* const by_channel = patch.by_channel.data();
  for (int64_t i = 0; kKind == LayerKind::kLevels && i < call.channels; ++i) {
    by_channel[i] = call.input_scales[i] * piece.levels.factor;
  }
  const int64_t line_bytes = static_cast<int64_t>(patch.places[2].size()) * patch.pixel_bytes;
  uint8_t* to = patch.copy;
  for (const int64_t z : patch.places[0]) {
    for (const int64_t y : patch.places[1]) {
      Target target{to, patch.pixel_bytes, by_channel, piece.levels.zero};
      for (const Source& source : call.sources) {
        const int64_t first = (z * call.axes[1].input + y) * call.axes[2].input * source.channels;
        const float* line = z < 0 || y < 0 ? nullptr : source.data + piece.sample * source.sample_stride + first;
        fill_line<kKind>(line, source.channels, patch.places[2], target);
        target.start += source.channels * (kKind == LayerKind::kLevels ? 1 : sizeof(float));
        target.by_channel += source.channels;
      }
      to += line_bytes;
    }
  }
}

struct Windows {
  const uint8_t* starts[kMostTilePixels];
  const Step *steps, *end;
};

template <int kPixels, int kPanels, LayerKind kKind, bool kVnni>
ONNXDROP_TARGET ONNXDROP_APART void multiply(const Windows& windows, const uint8_t* weights, int64_t panel_bytes,
                                             Tile& tile) {
  using Sum = std::conditional_t<kKind == LayerKind::kLevels, Ints, Floats>;
  Sum sums[kPanels][kPixels];
  ONNXDROP_UNROLL
  for (int panel = 0; panel < kPanels; ++panel) {
    ONNXDROP_UNROLL
    for (int pixel = 0; pixel < kPixels; ++pixel) sums[panel][pixel] = Sum{};
  }
  for (const Step* step = windows.steps; step < windows.end; ++step) {
    Ints row[kPanels];
    ONNXDROP_UNROLL
    for (int panel = 0; panel < kPanels; ++panel)
      row[panel] = load_words(weights + panel * panel_bytes + step->weights);
    ONNXDROP_UNROLL
    for (int pixel = 0; pixel < kPixels; ++pixel) {
      const Ints word = splat_word(windows.starts[pixel] + step->input);
      ONNXDROP_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        if constexpr (kKind == LayerKind::kLevels) {
          sums[panel][pixel] = add_products<kVnni>(sums[panel][pixel], word, row[panel]);
        } else {
          sums[panel][pixel] = multiply_add(as_floats(word), as_floats(row[panel]), sums[panel][pixel]);
        }
      }
    }
  }
  ONNXDROP_UNROLL
  for (int panel = 0; panel < kPanels; ++panel) {
    ONNXDROP_UNROLL
    for (int pixel = 0; pixel < kPixels; ++pixel) tile.sums[panel][pixel] = as_floats(sums[panel][pixel]);
  }
}

template <int kPixels, int kMost, LayerKind kKind, bool kVnni>
ONNXDROP_INLINE void multiply_some(int64_t panels, const Windows& windows, const uint8_t* weights, int64_t panel_bytes,
                                   Tile& tile) {
  if constexpr (kMost > 1) {
    if (panels < kMost)
      return multiply_some<kPixels, kMost - 1, kKind, kVnni>(panels, windows, weights, panel_bytes, tile);
  }
  multiply<kPixels, kMost, kKind, kVnni>(windows, weights, panel_bytes, tile);
}

// One panel of a layer that mixes no channels.
template <int kPixels, LayerKind kKind>
ONNXDROP_INLINE void combine(const Windows& windows, int64_t column, int lanes, const uint8_t* weights, Floats* sums) {
  Floats held[kPixels];
  ONNXDROP_UNROLL
  for (Floats& each : held) each = splat(kKind == LayerKind::kMaximum ? -std::numeric_limits<float>::infinity() : 0);
  for (const Step* step = windows.steps; step < windows.end; ++step) {
    ONNXDROP_UNROLL
    for (int pixel = 0; pixel < kPixels; ++pixel) {
      const Floats values = load(reinterpret_cast<const float*>(windows.starts[pixel] + step->input) + column, lanes);
      if constexpr (kKind == LayerKind::kMaximum) {
        held[pixel] = greatest(held[pixel], values);
      } else {
        held[pixel] = multiply_add(values, as_floats(load_words(weights + step->weights)), held[pixel]);
      }
    }
  }
  ONNXDROP_UNROLL
  for (int pixel = 0; pixel < kPixels; ++pixel) sums[pixel] = held[pixel];
}

// 2^n e^r, with |r| at most ln(2) / 2, and Taylor's series for that.
ONNXDROP_INLINE Floats exponential(Floats x) {
  x = least(splat(88), greatest(splat(-87), x));
  const Floats shifted = multiply_add(x, splat(1.442695041f), splat(kRounder + 127));
  const Floats n = plus(shifted, splat(-kRounder - 127));
  const Floats r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
  Floats series = splat(1.0f / 720);
  for (const float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = multiply_add(series, r, splat(term));
  }
  return times(series, as_exponent(shifted));
}

// Of two arguments, `least` and `greatest` give the second if either is NaN. So a NaN stays.
template <Activation kActivation>
ONNXDROP_INLINE Floats activated(Floats x, const Floats* row) {
  if constexpr (kActivation == Activation::kClip) {
    return least(row[kHigh], greatest(row[kLow], x));
  } else if constexpr (kActivation == Activation::kLeaky) {
    return multiply_add(least(splat(0), x), row[kSlope], greatest(splat(0), x));
  } else if constexpr (kActivation == Activation::kGate) {
    return times(x, least(row[kHigh], greatest(row[kLow], multiply_add(x, row[kSlope], row[kOffset]))));
  } else {
    return over(x, plus(splat(1), exponential(times(x, splat(-1)))));
  }
}

// Where a tile's sums go: these pixels, and this many channels from `column` on.
struct Place {
  const Pixel* pixels;
  int64_t pixel_count, column, columns, phase;
};

template <bool kFromLevels, Activation kActivation>
ONNXDROP_TARGET ONNXDROP_APART void finish(const LayerCall& call, const Levels& levels, const Place& place,
                                           const Tile& tile) {
  for (int64_t first = 0; first < place.columns; first += kPanelColumns) {
    const int64_t column = place.column + first;
    const int lanes = lanes_from(first, place.columns);
    Floats row[kTableRows];
    ONNXDROP_UNROLL
    for (int i = 0; i < kTableRows; ++i) row[i] = load(call.table + i * call.columns + column, lanes);
    [[maybe_unused]] Ints offsets{};
    if constexpr (kFromLevels) {
      const int32_t negated = -levels.zero;
      const auto* column_sums = reinterpret_cast<const float*>(call.column_sums + place.phase * call.columns + column);
      offsets = times(as_ints(load(column_sums, lanes)), splat_word(&negated));
      row[kScale] = times(row[kScale], splat(levels.step));
    }
    const float *addend = call.addend.data + column, *factors = call.factors.data + column;
    float* const y = call.y + column;
    const Floats* sums = tile.sums[first / kPanelColumns];
    for (const Pixel *pixel = place.pixels, *end = pixel + place.pixel_count; pixel < end; ++pixel, ++sums) {
      Floats value = *sums;
      if constexpr (kFromLevels) value = converted(plus(as_ints(value), offsets));
      value = plus(multiply_add(value, row[kScale], row[kBias]), load(addend + pixel->addend, lanes));
      value = multiply_add(activated<kActivation>(value, row), row[kGain], row[kShift]);
      store(y + pixel->y, multiply_add(value, load(factors + pixel->factors, lanes), row[kLast]), lanes);
    }
  }
}

template <bool kFromLevels>
constexpr decltype(&finish<kFromLevels, Activation::kClip>) kFinishes[kActivationCount] = {
    finish<kFromLevels, Activation::kClip>, finish<kFromLevels, Activation::kLeaky>,
    finish<kFromLevels, Activation::kGate>, finish<kFromLevels, Activation::kSwish>};

// Some panels of one group and phase, for all the listed pixels.
template <int kPixels, LayerKind kKind, bool kVnni>
ONNXDROP_TARGET void compute_tiles(const LayerCall& call, const Piece& piece, const Patch& patch, int64_t phase,
                                   int64_t group, Span panels) {
  const auto finish_tile = kFinishes<kKind == LayerKind::kLevels>[static_cast<int>(call.activation)];
  const int64_t columns = call.columns / call.groups;
  const int64_t panel_bytes = kKind == LayerKind::kMaximum ? 0 : call.taps() * call.group_words() * kStepBytes;
  const uint8_t* weights =
      static_cast<const uint8_t*>(call.panels) + (phase * call.groups + group) * panel_count(columns) * panel_bytes;
  const int64_t at_once = std::max<int64_t>(1, kWeightBytes / (panel_bytes + 1) / kTilePanels) * kTilePanels;
  Windows windows{{}, patch.steps.data(), patch.steps.data() + patch.steps.size()};
  Tile tile;
  for (int64_t first = panels.begin; first < panels.end; first += at_once) {
    const int64_t last = std::min(panels.end, first + at_once);
    for (int64_t top = 0; top < patch.pixel_count; top += kPixels) {
      const Pixel* pixels = patch.pixels.data() + top;
      for (int i = 0; i < kPixels; ++i) windows.starts[i] = patch.data + pixels[i].window;
      for (int64_t panel = first; panel < last; panel += kTilePanels) {
        const int64_t count = std::min<int64_t>(kTilePanels, last - panel), column = panel * kPanelColumns;
        const Place place{pixels, std::min<int64_t>(kPixels, patch.pixel_count - top), group * columns + column,
                          std::min(count * kPanelColumns, columns - column), phase};
        if constexpr (mixes_channels(kKind)) {
          for (const Pixel* pixel = pixels; pixel < pixels + kPixels; ++pixel) {
            for (int64_t at = place.column; at < place.column + place.columns; at += kPanelColumns) {
              prefetch(call.y + pixel->y + at, 0), prefetch(call.addend.data + pixel->addend + at, 0);
            }
          }
          constexpr int kMost = kPixels == kTilePixels ? kTilePanels : kTilePanels - 1;
          multiply_some<kPixels, kMost, kKind, kVnni>(count, windows, weights + panel * panel_bytes, panel_bytes, tile);
        } else {
          for (int64_t i = 0; i < count; ++i) {
            const int64_t own = column + i * kPanelColumns;
            combine<kPixels, kKind>(windows, own, lanes_from(own, columns), weights + (panel + i) * panel_bytes,
                                    tile.sums[i]);
          }
        }
        finish_tile(call, piece.levels, place, tile);
      }
    }
  }
}

template <LayerKind kKind, bool kVnni = false>
void compute_piece(const LayerCall& call, const Piece& piece, Patch& patch) {
  patch.cut(call, piece);
  if (patch.copy) fill<kKind>(call, piece, patch);
  const int64_t per_group = panel_count(call.columns / call.groups);
  for (int64_t phase = 0; phase < call.phases(); ++phase) {
    patch.list_pixels(call, piece, phase);
    for (int64_t group = piece.panels.begin / per_group; group * per_group < piece.panels.end; ++group) {
      patch.list_steps(call, group, kKind == LayerKind::kDense ? patch.by_channel.data() : nullptr);
      const Span panels{std::max<int64_t>(piece.panels.begin - group * per_group, 0),
                        std::min(piece.panels.end - group * per_group, per_group)};
      const bool is_narrow = per_group < kTilePanels || !mixes_channels(call.kind);
      const auto tiles =
          is_narrow ? compute_tiles<kNarrowTilePixels, kKind, kVnni> : compute_tiles<kTilePixels, kKind, kVnni>;
      tiles(call, piece, patch, phase, group, panels);
    }
  }
}

template <bool kVnni>
void compute(const LayerCall& call, const Piece& piece, Patch& patch) {
  switch (call.kind) {
    case LayerKind::kDense:
      return compute_piece<LayerKind::kDense>(call, piece, patch);
    case LayerKind::kLevels:
      return compute_piece<LayerKind::kLevels, kVnni>(call, piece, patch);
    case LayerKind::kDepthwise:
      return compute_piece<LayerKind::kDepthwise>(call, piece, patch);
    case LayerKind::kMaximum:
      return compute_piece<LayerKind::kMaximum>(call, piece, patch);
  }
}

}  // namespace
}  // namespace onnxdrop::cpu
