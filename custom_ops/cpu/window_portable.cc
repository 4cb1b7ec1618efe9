// The band kernels in plain C++, with vectors of 16 bytes for the compiler to map to SSE or NEON.
#include "cpu/window_loops.h"

namespace onnxdrop::cpu {
namespace {

template <class R>
struct Portable {
  static constexpr int kLanes = 16 / sizeof(R);
  static constexpr bool kTransposes = false;
#ifdef __GNUC__
  typedef R Vector __attribute__((vector_size(16)));
#else
  struct Vector {
    R lanes[kLanes];
    R& operator[](int64_t i) { return lanes[i]; }
    R operator[](int64_t i) const { return lanes[i]; }
  };
#endif

  template <class Lane>
  ONNXDROP_INLINE static Vector each(Lane lane) {
    Vector result{};
    for (int i = 0; i < kLanes; ++i) result[i] = lane(i);
    return result;
  }

  template <class T>
  static R widen(T value) {
    return onnxdrop::widen(value);
  }
  static Vector splat(R value) {
    return each([&](int) { return value; });
  }
#ifdef __GNUC__
  static Vector add(Vector a, Vector b) { return a + b; }
  static Vector multiply(Vector a, Vector b) { return a * b; }
  ONNXDROP_INLINE static void prefetch(const void* address) { __builtin_prefetch(address); }
#else
  static Vector add(Vector a, Vector b) {
    return each([&](int i) { return a[i] + b[i]; });
  }
  static Vector multiply(Vector a, Vector b) {
    return each([&](int i) { return a[i] * b[i]; });
  }
  static void prefetch(const void*) {}
#endif
  static Vector multiply_add(Vector a, Vector b, Vector c) { return add(multiply(a, b), c); }

  static Vector load(const R* from) {
    Vector result;
    memcpy(&result, from, sizeof result);
    return result;
  }
  static void store(R* to, Vector v) { memcpy(to, &v, sizeof v); }

  // Out of line: copies of these in every unrolled loop would treble the time to compile.
  template <class T>
  [[gnu::noinline]] static Vector load(const T* from, int64_t count = kLanes) {
    return each([&](int i) { return i < count ? widen(from[i]) : 0; });
  }
  template <class T>
  [[gnu::noinline]] static void store(T* to, Vector v, int64_t count = kLanes) {
    for (int i = 0; i < kLanes && i < count; ++i) to[i] = narrow<T>(v[i]);
  }

  ONNXDROP_INLINE static Vector totals(const Vector* v) {
    Vector sum = each([&](int i) { return v[i][0]; });
    for (int lane = 1; lane < kLanes; ++lane) sum = add(sum, each([&](int i) { return v[i][lane]; }));
    return sum;
  }
};

}  // namespace

template <class T>
BandKernels<T> portable_band_kernels() {
  return WindowLoops<Portable<Real<T>>, T>::table();
}

template BandKernels<float> portable_band_kernels();
template BandKernels<double> portable_band_kernels();
template BandKernels<Float16> portable_band_kernels();

}  // namespace onnxdrop::cpu
