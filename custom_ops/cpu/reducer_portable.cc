// The tile kernels in plain C++, with vectors of 16 bytes for the compiler to map to SSE or NEON.
#include "cpu/reducer_loops.h"

namespace onnxdrop::cpu {
namespace {

template <class R, class Word>
struct Portable {
  using Real = R;
#ifdef __GNUC__
  typedef R Vector __attribute__((vector_size(16)));
  typedef Word Bits __attribute__((vector_size(16)));
#else
  using Vector = R;
  using Bits = Word;
#endif
  static constexpr int kCount = sizeof(Vector) / sizeof(R);
  static constexpr bool kFuses = false;

  static Vector multiply_add(Vector a, Vector b, Vector c) { return a * b + c; }
  static Vector at_least(Vector x, Vector low) { return low > x ? low : x; }
  static Vector at_most(Vector x, Vector high) { return high < x ? high : x; }
  static Vector sqrt(Vector x) {
    R lanes[kCount];
    store(lanes, x);
    for (R& lane : lanes) lane = std::sqrt(lane);
    return load(lanes);
  }
  template <class Mask>
  static bool any(Mask mask) {
    const Mask none{};
    return memcmp(&mask, &none, sizeof mask) != 0;
  }

  template <class T>
  static Vector load(const T* from, int64_t count = kCount) {
    R lanes[kCount];
    for (int i = 0; i < kCount; ++i) lanes[i] = i < count ? widen(from[i]) : 0;
    Vector v;
    memcpy(&v, lanes, sizeof v);
    return v;
  }
  static void store(R* to, Vector v) { memcpy(to, &v, sizeof v); }
  static void store(R* to, Vector v, int64_t count) {
    R lanes[kCount];
    store(lanes, v);
    for (int i = 0; i < kCount - 1 && i < count; ++i) to[i] = lanes[i];
  }
};

}  // namespace

const TileKernels& portable_tile_kernels() {
  static constexpr TileKernels kKernels = ReducerLoops<Portable<double, uint64_t>, Portable<float, uint32_t>>::table();
  return kKernels;
}

}  // namespace onnxdrop::cpu
