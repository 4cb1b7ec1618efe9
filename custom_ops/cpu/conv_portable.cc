// For processors on which onnxdrop does not choose these operators, but may be given a model that holds them.
#include <array>
#include <cmath>
#include <cstring>

#include "core/host_device.h"
#include "cpu/conv_piece.h"

#define ONNXDROP_TARGET
#define ONNXDROP_INLINE inline
#define ONNXDROP_APART
#define ONNXDROP_UNROLL

namespace onnxdrop::cpu {
namespace {

constexpr int kTilePanels = 1, kTilePixels = 6, kNarrowTilePixels = 6;

using Floats = std::array<float, kPanelColumns>;
// Unsigned, so that sums wrap around as they do in vectors.
using Ints = std::array<uint32_t, kPanelColumns>;

template <class Lane>
auto by_lane(Lane lane) {
  std::array<decltype(lane(0)), kPanelColumns> result;
  for (int i = 0; i < kPanelColumns; ++i) result[i] = lane(i);
  return result;
}

void prefetch(const void*, int64_t) {}

Floats splat(float value) {
  return by_lane([&](int) { return value; });
}
Floats load(const float* from, int lanes) {
  Floats x{};
  std::memcpy(x.data(), from, lanes * sizeof(float));
  return x;
}
void store(float* to, const Floats& x, int lanes) { std::memcpy(to, x.data(), lanes * sizeof(float)); }

template <class Vector>
Vector plus(const Vector& a, const Vector& b) {
  return by_lane([&](int i) { return a[i] + b[i]; });
}
template <class Vector>
Vector times(const Vector& a, const Vector& b) {
  return by_lane([&](int i) { return a[i] * b[i]; });
}
Floats over(const Floats& a, const Floats& b) {
  return by_lane([&](int i) { return a[i] / b[i]; });
}
Floats multiply_add(const Floats& a, const Floats& b, const Floats& c) {
  return by_lane([&](int i) { return std::fma(a[i], b[i], c[i]); });
}
Floats least(const Floats& a, const Floats& b) {
  return by_lane([&](int i) { return a[i] < b[i] ? a[i] : b[i]; });
}
Floats greatest(const Floats& a, const Floats& b) {
  return by_lane([&](int i) { return a[i] > b[i] ? a[i] : b[i]; });
}
Floats either(const Floats& a, const Floats& b) {
  return by_lane([&](int i) { return bit_cast<float>(bit_cast<uint32_t>(a[i]) | bit_cast<uint32_t>(b[i])); });
}

template <class Vector>
Floats as_floats(const Vector& x) {
  return bit_cast<Floats>(x);
}
Ints as_ints(const Floats& x) { return bit_cast<Ints>(x); }
Floats as_exponent(const Floats& x) {
  return by_lane([&](int i) { return bit_cast<float>(bit_cast<uint32_t>(x[i]) << 23); });
}
Floats converted(const Ints& x) {
  return by_lane([&](int i) { return static_cast<float>(static_cast<int32_t>(x[i])); });
}
// Only a sample that is not finite has values beyond the levels, and its step is NaN.
Ints rounded(const Floats& x) {
  return by_lane([&](int i) { return static_cast<uint32_t>(std::abs(x[i]) < 1024 ? std::lrint(x[i]) : 0); });
}

Ints splat_word(const void* from) {
  uint32_t word;
  std::memcpy(&word, from, sizeof word);
  return by_lane([&](int) { return word; });
}
Ints load_words(const void* from) {
  Ints x;
  std::memcpy(x.data(), from, sizeof x);
  return x;
}
void store_levels(uint8_t* to, const Ints& x, int lanes) {
  for (int i = 0; i < lanes; ++i) {
    const auto level = static_cast<int32_t>(x[i]);
    to[i] = static_cast<uint8_t>(level < 0 ? 0 : level > 255 ? 255 : level);
  }
}

template <bool kVnni>
Ints add_products(Ints sums, const Ints& levels, const Ints& weights) {
  const auto a = bit_cast<std::array<uint8_t, sizeof levels>>(levels);
  const auto b = bit_cast<std::array<int8_t, sizeof weights>>(weights);
  for (int i = 0; i < kPanelColumns; ++i) {
    for (int k = i * kDepthRun; k < (i + 1) * kDepthRun; ++k) sums[i] += a[k] * b[k];
  }
  return sums;
}

}  // namespace
}  // namespace onnxdrop::cpu

#include "cpu/conv_loops.h"

namespace onnxdrop::cpu {

LayerLoops portable_layer_loops() { return {measure, compute<false>}; }

}  // namespace onnxdrop::cpu
