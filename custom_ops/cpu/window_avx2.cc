// The band kernels for AVX2 with FMA and F16C.
#include "cpu/instruction_set.h"
#include "cpu/window_bands.h"

#ifdef ONNXDROP_X86
#include <immintrin.h>

// Before the pragma, which must not reach the standard library.
#include <memory>

// ONNXDROP_AVX2 for every function from here to the matching pop, the shared loops and their lambdas included.
#if defined(__clang__)
#pragma clang attribute push(ONNXDROP_AVX2, apply_to = function)
#elif defined(__GNUC__)
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c")
#endif

#include "cpu/window_loops.h"

namespace onnxdrop::cpu {
namespace {

// All ones in the first `count` 32-bit lanes.
__m256i first_lanes(int64_t count) {
  alignas(64) static constexpr int32_t kEdge[16] = {-1, -1, -1, -1, -1, -1, -1, -1};
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(kEdge + 8 - count));
}

struct Common {
  static constexpr bool kTransposes = true;

  ONNXDROP_INLINE static void prefetch(const void* address) {
    _mm_prefetch(static_cast<const char*>(address), _MM_HINT_T0);
  }
};

struct Floats : Common {
  using Vector = __m256;
  static constexpr int kLanes = 8;

  static float widen(float value) { return value; }
  static float widen(Float16 value) { return _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(value.bits))); }
  static Vector splat(float value) { return _mm256_set1_ps(value); }
  static Vector add(Vector a, Vector b) { return _mm256_add_ps(a, b); }
  static Vector multiply(Vector a, Vector b) { return _mm256_mul_ps(a, b); }
  static Vector multiply_add(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }

  static Vector load(const float* from) { return _mm256_loadu_ps(from); }
  static Vector load(const float* from, int64_t count) { return _mm256_maskload_ps(from, first_lanes(count)); }
  static void store(float* to, Vector v) { _mm256_storeu_ps(to, v); }
  static void store(float* to, Vector v, int64_t count) {
    // Faster than a masked store, which is microcoded on AMD's processors.
    __m128 rest = _mm256_castps256_ps128(v);
    if (count & 4) _mm_storeu_ps(to, rest), rest = _mm256_extractf128_ps(v, 1), to += 4;
    if (count & 2) _mm_storeu_si64(to, _mm_castps_si128(rest)), rest = _mm_movehl_ps(rest, rest), to += 2;
    if (count & 1) _mm_store_ss(to, rest);
  }

  static Vector load(const Float16* from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  }
  static Vector load(const Float16* from, int64_t count) {
    // Masks have no 16-bit lanes: load the whole pairs, then put the last element in its place.
    const __m128i pairs =
        _mm_maskload_epi32(reinterpret_cast<const int*>(from), _mm256_castsi256_si128(first_lanes(count / 2)));
    const __m128i last =
        _mm_cmpeq_epi16(_mm_setr_epi16(1, 2, 3, 4, 5, 6, 7, 8), _mm_set1_epi16(static_cast<short>(count)));
    return _mm256_cvtph_ps(_mm_blendv_epi8(pairs, _mm_set1_epi16(static_cast<short>(from[count - 1].bits)), last));
  }
  static void store(Float16* to, Vector v, int64_t count = kLanes) {
    const __m128i halves = _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
    memcpy(to, &halves, count * sizeof(Float16));
  }

  static Vector pairs(Vector a, Vector b) { return add(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b)); }
  static Vector fours(Vector a, Vector b) { return add(_mm256_shuffle_ps(a, b, 0x44), _mm256_shuffle_ps(a, b, 0xEE)); }
  ONNXDROP_INLINE static Vector totals(const Vector* v) {
    const Vector low = fours(pairs(v[0], v[1]), pairs(v[2], v[3])), high = fours(pairs(v[4], v[5]), pairs(v[6], v[7]));
    return add(_mm256_blend_ps(low, high, 0xF0), _mm256_permute2f128_ps(low, high, 0x21));
  }
  ONNXDROP_INLINE static Vector fold(const Vector* v) {
    return add(add(add(v[0], v[2]), add(v[1], v[3])), add(add(v[4], v[6]), add(v[5], v[7])));
  }
  ONNXDROP_INLINE static void transpose(Vector* v) {
    Vector quads[kLanes];
    ONNXDROP_UNROLL
    for (int i = 0; i < kLanes; i += 4) {
      const Vector low01 = _mm256_unpacklo_ps(v[i], v[i + 1]), low23 = _mm256_unpacklo_ps(v[i + 2], v[i + 3]);
      const Vector high01 = _mm256_unpackhi_ps(v[i], v[i + 1]), high23 = _mm256_unpackhi_ps(v[i + 2], v[i + 3]);
      quads[i] = _mm256_shuffle_ps(low01, low23, 0x44), quads[i + 1] = _mm256_shuffle_ps(low01, low23, 0xEE);
      quads[i + 2] = _mm256_shuffle_ps(high01, high23, 0x44), quads[i + 3] = _mm256_shuffle_ps(high01, high23, 0xEE);
    }
    ONNXDROP_UNROLL
    for (int i = 0; i < 4; ++i) {
      v[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
      v[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
  }
};

struct Doubles : Common {
  using Vector = __m256d;
  static constexpr int kLanes = 4;

  static double widen(double value) { return value; }
  static Vector splat(double value) { return _mm256_set1_pd(value); }
  static Vector add(Vector a, Vector b) { return _mm256_add_pd(a, b); }
  static Vector multiply(Vector a, Vector b) { return _mm256_mul_pd(a, b); }
  static Vector multiply_add(Vector a, Vector b, Vector c) { return _mm256_fmadd_pd(a, b, c); }

  static Vector load(const double* from) { return _mm256_loadu_pd(from); }
  static Vector load(const double* from, int64_t count) { return _mm256_maskload_pd(from, first_lanes(2 * count)); }
  static void store(double* to, Vector v) { _mm256_storeu_pd(to, v); }
  static void store(double* to, Vector v, int64_t count) {
    __m128d rest = _mm256_castpd256_pd128(v);
    if (count & 2) _mm_storeu_pd(to, rest), rest = _mm256_extractf128_pd(v, 1), to += 2;
    if (count & 1) _mm_store_sd(to, rest);
  }

  static Vector pairs(Vector a, Vector b) { return add(_mm256_unpacklo_pd(a, b), _mm256_unpackhi_pd(a, b)); }
  ONNXDROP_INLINE static Vector totals(const Vector* v) {
    const Vector low = pairs(v[0], v[1]), high = pairs(v[2], v[3]);
    return add(_mm256_blend_pd(low, high, 0xC), _mm256_permute2f128_pd(low, high, 0x21));
  }
  ONNXDROP_INLINE static Vector fold(const Vector* v) { return add(add(v[0], v[1]), add(v[2], v[3])); }
  ONNXDROP_INLINE static void transpose(Vector* v) {
    const Vector even01 = _mm256_unpacklo_pd(v[0], v[1]), even23 = _mm256_unpacklo_pd(v[2], v[3]);
    const Vector odd01 = _mm256_unpackhi_pd(v[0], v[1]), odd23 = _mm256_unpackhi_pd(v[2], v[3]);
    v[0] = _mm256_permute2f128_pd(even01, even23, 0x20), v[1] = _mm256_permute2f128_pd(odd01, odd23, 0x20);
    v[2] = _mm256_permute2f128_pd(even01, even23, 0x31), v[3] = _mm256_permute2f128_pd(odd01, odd23, 0x31);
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
BandKernels<T> avx2_band_kernels() {
  return WindowLoops<std::conditional_t<std::is_same_v<T, double>, Doubles, Floats>, T>::table();
}

template BandKernels<float> avx2_band_kernels();
template BandKernels<double> avx2_band_kernels();
template BandKernels<Float16> avx2_band_kernels();

}  // namespace onnxdrop::cpu
#endif
