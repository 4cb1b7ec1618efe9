// The three loops that each instruction set writes for itself. Everything about shapes happens above them.
#pragma once

#include <tuple>

#include "core/scaling.h"
#include "cpu/instruction_set.h"

namespace onnxdrop::cpu {

// Lanes are drawn this many at a time, and arrays of lanes are padded to a multiple of it.
constexpr int kGroupLanes = 16;
// The blocks drawn before their elements are scaled: few enough for those to wait in the nearest caches.
constexpr int kTileBlocks = 512;

// Independent streams of blocks. Lane i draws the counters (w0[i] + step, w1[i], w2[i], w3[i]) under its own key.
struct Lanes {
  using Words = uint32_t[kTileBlocks + kGroupLanes];
  alignas(32) Words w0, w1, w2, w3, k0, k1;
};

// Memory that will be needed next. Fetching it while drawing hides the wait behind the arithmetic.
struct Upcoming {
  const char* x;
  const char* y;
  int64_t bytes;
};

// y[i] = scaled(x[i], bit i of `bits`) for i below `count`. `y` may be `x`.
template <class T>
using Scale = void (*)(const T* x, T* y, const uint8_t* bits, int count, const Scaling<Real<T>>& scaling);

struct Primitives {
  // The keys of `count` parts, from their [count, 4] fields.
  void (*part_keys)(const int64_t* fields, int64_t count, int64_t site, uint32_t* k0, uint32_t* k1);
  // Draws `steps` blocks in each of `count` lanes, a multiple of kGroupLanes. The keep bits of a lane's steps 4j to
  // 4j + 3 go to words[j * count + lane], lowest first. The threshold is above 0.
  void (*draw)(const Lanes& lanes, int count, int steps, uint32_t threshold, uint32_t* words, Upcoming upcoming);
  std::tuple<Scale<float>, Scale<double>, Scale<Float16>, Scale<BFloat16>> scale;
};

const Primitives& portable_primitives();
#ifdef ONNXDROP_X86
const Primitives& avx2_primitives();
#endif

}  // namespace onnxdrop::cpu
