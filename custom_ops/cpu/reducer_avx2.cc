// The tile kernels for AVX2 with FMA and F16C.
#include "cpu/instruction_set.h"
#include "cpu/reducer_tiles.h"

// The arithmetic uses operators on vectors, which MSVC lacks.
#if defined(ONNXDROP_X86) && defined(__GNUC__)
#include <immintrin.h>

// Before the pragma, which must not reach the standard library.
#include <cmath>

// ONNXDROP_AVX2 for every function from here to the matching pop, the shared loops and their lambdas included.
#if defined(__clang__)
#pragma clang attribute push(ONNXDROP_AVX2, apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c")
#endif

#include "cpu/reducer_loops.h"

namespace onnxdrop::cpu {
namespace {

// All ones in the first `count` 32-bit lanes.
__m256i first_lanes(int64_t count) {
  alignas(64) static constexpr int32_t kEdge[16] = {-1, -1, -1, -1, -1, -1, -1, -1};
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(kEdge + 8 - count));
}

// The first `count` of eight 16-bit elements.
__m128i load_halves(const void* from, int64_t count) {
  if (count == 8) return _mm_loadu_si128(static_cast<const __m128i*>(from));
  if (count == 4) return _mm_loadl_epi64(static_cast<const __m128i*>(from));
  alignas(16) uint16_t halves[8] = {};
  for (int i = 0; i < 7 && i < count; ++i) memcpy(halves + i, static_cast<const char*>(from) + 2 * i, 2);
  return _mm_load_si128(reinterpret_cast<const __m128i*>(halves));
}

struct Floats {
  using Real = float;
  typedef float Vector __attribute__((vector_size(32)));
  typedef uint32_t Bits __attribute__((vector_size(32)));
  static constexpr bool kFuses = true;

  static Vector multiply_add(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }
  // Where either is NaN, these instructions give their second operand.
  static Vector at_least(Vector x, Vector low) { return _mm256_max_ps(low, x); }
  static Vector at_most(Vector x, Vector high) { return _mm256_min_ps(high, x); }
  template <class Mask>
  static bool any(Mask mask) {
    return _mm256_movemask_ps(reinterpret_cast<__m256>(mask)) != 0;
  }

  static Vector load(const float* from) { return _mm256_loadu_ps(from); }
  static Vector load(const float* from, int64_t count) { return _mm256_maskload_ps(from, first_lanes(count)); }
  static Vector load(const Float16* from, int64_t count = 8) { return _mm256_cvtph_ps(load_halves(from, count)); }
  static Vector load(const BFloat16* from, int64_t count = 8) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_halves(from, count)), 16));
  }
  static void store(float* to, Vector v) { _mm256_storeu_ps(to, v); }
};

struct Doubles {
  using Real = double;
  typedef double Vector __attribute__((vector_size(32)));
  typedef uint64_t Bits __attribute__((vector_size(32)));

  static Vector multiply_add(Vector a, Vector b, Vector c) { return _mm256_fmadd_pd(a, b, c); }
  static Vector at_least(Vector x, Vector low) { return _mm256_max_pd(low, x); }
  static Vector at_most(Vector x, Vector high) { return _mm256_min_pd(high, x); }
  static Vector sqrt(Vector x) { return _mm256_sqrt_pd(x); }
  template <class Mask>
  static bool any(Mask mask) {
    return _mm256_movemask_pd(reinterpret_cast<__m256d>(mask)) != 0;
  }

  static Vector load(const double* from) { return _mm256_loadu_pd(from); }
  static Vector load(const double* from, int64_t count) { return _mm256_maskload_pd(from, first_lanes(2 * count)); }
  static Vector load(const float* from) { return _mm256_cvtps_pd(_mm_loadu_ps(from)); }
  template <class T>
  static Vector load(const T* from, int64_t count = 4) {
    return _mm256_cvtps_pd(_mm256_castps256_ps128(Floats::load(from, count)));
  }
  static void store(double* to, Vector v) { _mm256_storeu_pd(to, v); }
  static void store(double* to, Vector v, int64_t count) {
    // Faster than a masked store, which is microcoded on AMD's processors.
    __m128d rest = _mm256_castpd256_pd128(v);
    if (count & 2) _mm_storeu_pd(to, rest), rest = _mm256_extractf128_pd(v, 1), to += 2;
    if (count & 1) _mm_store_sd(to, rest);
  }
};

constexpr TileKernels kKernels = ReducerLoops<Doubles, Floats>::table();

}  // namespace
}  // namespace onnxdrop::cpu

#if defined(__clang__)
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const onnxdrop::cpu::TileKernels& onnxdrop::cpu::avx2_tile_kernels() { return kKernels; }
#else
const onnxdrop::cpu::TileKernels& onnxdrop::cpu::avx2_tile_kernels() { return portable_tile_kernels(); }
#endif
