// The band kernels for AVX-512. With half as many instructions for each cache line, more lines are in flight.
#include "cpu/instruction_set.h"
#include "cpu/window_bands.h"

#ifdef ONNXDROP_X86
// GCC 12 warns of the values that its own intrinsics leave undefined.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

// Before the pragma, which must not reach the standard library.
#include <memory>

// ONNXDROP_AVX512 for every function from here to the matching pop.
#if defined(__clang__)
#pragma clang attribute push(ONNXDROP_AVX512, apply_to = function)
#elif defined(__GNUC__)
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
#endif

#include "cpu/window_loops.h"

namespace onnxdrop::cpu {
namespace {

struct WideFloats {
  using Vector = __m512;
  static constexpr int kLanes = 16;
  static constexpr bool kTransposes = false;

  ONNXDROP_INLINE static void prefetch(const void* address) {
    _mm_prefetch(static_cast<const char*>(address), _MM_HINT_T0);
  }
  static __mmask16 first_lanes(int64_t count) { return static_cast<__mmask16>((1u << count) - 1); }

  static float widen(float value) { return value; }
  static float widen(Float16 value) { return _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(value.bits))); }
  static Vector splat(float value) { return _mm512_set1_ps(value); }
  static Vector add(Vector a, Vector b) { return _mm512_add_ps(a, b); }
  static Vector multiply(Vector a, Vector b) { return _mm512_mul_ps(a, b); }
  static Vector multiply_add(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }

  static Vector load(const float* from) { return _mm512_loadu_ps(from); }
  static Vector load(const float* from, int64_t count) { return _mm512_maskz_loadu_ps(first_lanes(count), from); }
  static void store(float* to, Vector v) { _mm512_storeu_ps(to, v); }
  static void store(float* to, Vector v, int64_t count) { _mm512_mask_storeu_ps(to, first_lanes(count), v); }

  static Vector load(const Float16* from, int64_t count = kLanes) {
    return _mm512_cvtph_ps(_mm256_maskz_loadu_epi16(first_lanes(count), from));
  }
  static void store(Float16* to, Vector v, int64_t count = kLanes) {
    _mm256_mask_storeu_epi16(to, first_lanes(count), _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
  }

  static Vector pairs(Vector a, Vector b) { return add(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b)); }
  static Vector fours(Vector a, Vector b) { return add(_mm512_shuffle_ps(a, b, 0x44), _mm512_shuffle_ps(a, b, 0xEE)); }
  // Adds neighbouring quarters: those of `a`, then those of `b`.
  static Vector quarters(Vector a, Vector b) {
    return add(_mm512_shuffle_f32x4(a, b, 0x88), _mm512_shuffle_f32x4(a, b, 0xDD));
  }
  ONNXDROP_INLINE static Vector totals(const Vector* v) {
    const Vector low = fours(pairs(v[0], v[1]), pairs(v[2], v[3])), high = fours(pairs(v[4], v[5]), pairs(v[6], v[7]));
    const Vector halves = quarters(low, high);
    return quarters(halves, halves);
  }
};

}  // namespace
}  // namespace onnxdrop::cpu

#if defined(__clang__)
#pragma clang attribute pop
#elif defined(__GNUC__)
#pragma GCC pop_options
#endif

namespace onnxdrop::cpu {

template <class T>
BandKernels<T> avx512_band_kernels() {
  return WindowLoops<WideFloats, T>::table();
}

template BandKernels<float> avx512_band_kernels();
template BandKernels<Float16> avx512_band_kernels();

}  // namespace onnxdrop::cpu
#endif
