// The tile kernels for AVX-512.
#include "cpu/instruction_set.h"
#include "cpu/reducer_tiles.h"

// The arithmetic uses operators on vectors, which MSVC lacks.
#if defined(ONNXDROP_X86) && defined(__GNUC__)
#include <immintrin.h>

// Before the pragma, which must not reach the standard library.
#include <cmath>

// ONNXDROP_AVX512 for every function from here to the matching pop, the shared loops and their lambdas included.
#if defined(__clang__)
#pragma clang attribute push(ONNXDROP_AVX512, apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
#endif

#include "cpu/reducer_loops.h"

namespace onnxdrop::cpu {
namespace {

// The intrinsics here are those with a mask: GCC 12 warns of an uninitialised vector in the others.
constexpr __mmask16 kAll16 = 0xFFFF;
constexpr __mmask8 kAll8 = 0xFF;

__mmask16 first_lanes(int64_t count) { return static_cast<__mmask16>((1u << count) - 1); }

struct Floats {
  using Real = float;
  typedef float Vector __attribute__((vector_size(64)));
  typedef uint32_t Bits __attribute__((vector_size(64)));
  static constexpr bool kFuses = true;

  static Vector multiply_add(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }
  // Where either is NaN, these instructions give their second operand.
  static Vector at_least(Vector x, Vector low) { return _mm512_maskz_max_ps(kAll16, low, x); }
  static Vector at_most(Vector x, Vector high) { return _mm512_maskz_min_ps(kAll16, high, x); }
  template <class Mask>
  static bool any(Mask mask) {
    return _mm512_movepi32_mask(reinterpret_cast<__m512i>(mask)) != 0;
  }

  static Vector load(const float* from) { return _mm512_loadu_ps(from); }
  static Vector load(const float* from, int64_t count) { return _mm512_maskz_loadu_ps(first_lanes(count), from); }
  static Vector load(const Float16* from, int64_t count = 16) {
    return _mm512_maskz_cvtph_ps(kAll16, _mm256_maskz_loadu_epi16(first_lanes(count), from));
  }
  static Vector load(const BFloat16* from, int64_t count = 16) {
    const __m512i words = _mm512_maskz_cvtepu16_epi32(kAll16, _mm256_maskz_loadu_epi16(first_lanes(count), from));
    return _mm512_castsi512_ps(_mm512_maskz_slli_epi32(kAll16, words, 16));
  }
  static void store(float* to, Vector v) { _mm512_storeu_ps(to, v); }
};

struct Doubles {
  using Real = double;
  typedef double Vector __attribute__((vector_size(64)));
  typedef uint64_t Bits __attribute__((vector_size(64)));

  static Vector multiply_add(Vector a, Vector b, Vector c) { return _mm512_fmadd_pd(a, b, c); }
  static Vector at_least(Vector x, Vector low) { return _mm512_maskz_max_pd(kAll8, low, x); }
  static Vector at_most(Vector x, Vector high) { return _mm512_maskz_min_pd(kAll8, high, x); }
  static Vector sqrt(Vector x) { return _mm512_maskz_sqrt_pd(kAll8, x); }
  template <class Mask>
  static bool any(Mask mask) {
    return _mm512_movepi64_mask(reinterpret_cast<__m512i>(mask)) != 0;
  }

  static Vector load(const double* from) { return _mm512_loadu_pd(from); }
  static Vector load(const double* from, int64_t count) { return _mm512_maskz_loadu_pd(first_lanes(count), from); }
  static Vector load(const float* from) { return _mm512_maskz_cvtps_pd(kAll8, _mm256_loadu_ps(from)); }
  template <class T>
  static Vector load(const T* from, int64_t count = 8) {
    return _mm512_maskz_cvtps_pd(kAll8, _mm512_maskz_extractf32x8_ps(kAll8, Floats::load(from, count), 0));
  }
  static void store(double* to, Vector v) { _mm512_storeu_pd(to, v); }
  static void store(double* to, Vector v, int64_t count) { _mm512_mask_storeu_pd(to, first_lanes(count), v); }
};

constexpr TileKernels kKernels = ReducerLoops<Doubles, Floats>::table();

}  // namespace
}  // namespace onnxdrop::cpu

#if defined(__clang__)
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const onnxdrop::cpu::TileKernels& onnxdrop::cpu::avx512_tile_kernels() { return kKernels; }
#else
const onnxdrop::cpu::TileKernels& onnxdrop::cpu::avx512_tile_kernels() { return portable_tile_kernels(); }
#endif
