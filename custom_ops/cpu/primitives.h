// The three loops that each instruction set writes for itself. Everything about shapes happens above them.
#pragma once

#include <algorithm>
#include <tuple>

#include "core/scaling.h"
#include "cpu/instruction_set.h"

namespace onnxdrop::cpu {

// Arrays of lanes are padded to a multiple of this: two of the widest vectors.
constexpr int kGroupLanes = 32;
// The most blocks and lanes that are drawn at a time: few enough to stay in the nearest cache.
constexpr int kTileBlocks = 1024;
constexpr int kTileLanes = 256;

// Independent streams of blocks. Lane i draws the counters (w[0][i] + step, w[1][i], w[2][i], w[3][i]) under the key
// (k[0][i], k[1][i]).
struct Lanes {
  using Words = uint32_t[kTileLanes + kGroupLanes];
  alignas(64) Words w[4], k[2];
};

// Elements whose mask is known, and that are yet to be scaled. Drawing waits for the multipliers and scaling for
// memory, so the processor does both at once when they alternate in small pieces.
class Backlog {
 public:
  using Work = void (*)(const void* closure, int first, int count);

  Backlog() = default;
  Backlog(Work work, const void* closure, int count) : work_(work), closure_(closure), count_(count) {}

  // Has that many calls of `advance` cover it all.
  void spread(int calls) { piece_ = static_cast<int>(ceil_div(count_, 32 * calls)) * 32; }

  void advance() { take(std::min(piece_, count_ - done_)); }
  void finish() { take(count_ - done_); }

 private:
  void take(int count) {
    if (count > 0) work_(closure_, done_, count);
    done_ += count;
  }

  Work work_ = nullptr;
  const void* closure_ = nullptr;
  int count_ = 0, done_ = 0, piece_ = 0;
};

// y[i] = scaled(x[i], bit i of `bits`) for i below `count`. `y` may be `x`.
template <class T>
using Scale = void (*)(const T* x, T* y, const uint8_t* bits, int count, const Scaling<Real<T>>& scaling);

struct Primitives {
  // The keys of `count` parts, from their [count, 4] fields.
  void (*part_keys)(const int64_t* fields, int64_t count, int64_t site, uint32_t* k0, uint32_t* k1);
  // Draws `steps` blocks in each of `count` lanes, a multiple of kGroupLanes, and finishes the backlog. The keep bits
  // of a lane's steps 4j to 4j + 3 go to words[j * count + lane], lowest first. The threshold is above 0.
  void (*draw)(const Lanes& lanes, int count, int steps, uint32_t threshold, uint32_t* words, Backlog backlog);
  std::tuple<Scale<float>, Scale<double>, Scale<Float16>, Scale<BFloat16>> scale;
};

const Primitives& portable_primitives();
#ifdef ONNXDROP_X86
const Primitives& avx2_primitives();
const Primitives& avx512_primitives();
#endif

}  // namespace onnxdrop::cpu
