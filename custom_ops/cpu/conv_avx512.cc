#include "cpu/conv_piece.h"

#ifdef ONNXDROP_X86

// GCC 12 takes the "any value" that its own intrinsics start from for a mistake.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#include <cstring>

#define ONNXDROP_TARGET ONNXDROP_AVX512_VNNI
#include "cpu/intrinsics.h"

namespace onnxdrop::cpu {
namespace {

constexpr int kTilePanels = 4, kTilePixels = 6, kNarrowTilePixels = 8;

struct Floats {
  __m512 v;
};
struct Ints {
  __m512i v;
};

inline __mmask16 first_lanes(int count) { return static_cast<__mmask16>((1u << count) - 1); }

ONNXDROP_INLINE Floats splat(float value) { return {_mm512_set1_ps(value)}; }
ONNXDROP_INLINE Floats load(const float* from, int lanes) { return {_mm512_maskz_loadu_ps(first_lanes(lanes), from)}; }
ONNXDROP_INLINE void store(float* to, Floats x, int lanes) { _mm512_mask_storeu_ps(to, first_lanes(lanes), x.v); }
ONNXDROP_INLINE Floats plus(Floats a, Floats b) { return {_mm512_add_ps(a.v, b.v)}; }
ONNXDROP_INLINE Floats times(Floats a, Floats b) { return {_mm512_mul_ps(a.v, b.v)}; }
ONNXDROP_INLINE Floats over(Floats a, Floats b) { return {_mm512_div_ps(a.v, b.v)}; }
ONNXDROP_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return {_mm512_fmadd_ps(a.v, b.v, c.v)}; }
ONNXDROP_INLINE Floats least(Floats a, Floats b) { return {_mm512_min_ps(a.v, b.v)}; }
ONNXDROP_INLINE Floats greatest(Floats a, Floats b) { return {_mm512_max_ps(a.v, b.v)}; }
ONNXDROP_INLINE Floats either(Floats a, Floats b) { return {_mm512_or_ps(a.v, b.v)}; }

ONNXDROP_INLINE Floats as_floats(Floats x) { return x; }
ONNXDROP_INLINE Floats as_floats(Ints x) { return {_mm512_castsi512_ps(x.v)}; }
ONNXDROP_INLINE Ints as_ints(Floats x) { return {_mm512_castps_si512(x.v)}; }
ONNXDROP_INLINE Floats as_exponent(Floats x) { return as_floats(Ints{_mm512_slli_epi32(as_ints(x).v, 23)}); }
ONNXDROP_INLINE Floats converted(Ints x) { return {_mm512_cvtepi32_ps(x.v)}; }
ONNXDROP_INLINE Ints rounded(Floats x) { return {_mm512_cvtps_epi32(x.v)}; }

ONNXDROP_INLINE Ints splat_word(const void* from) {
  int32_t word;
  std::memcpy(&word, from, sizeof word);
  return {_mm512_set1_epi32(word)};
}
ONNXDROP_INLINE Ints load_words(const void* from) { return {_mm512_loadu_si512(from)}; }
ONNXDROP_INLINE Ints plus(Ints a, Ints b) { return {_mm512_add_epi32(a.v, b.v)}; }
ONNXDROP_INLINE Ints times(Ints a, Ints b) { return {_mm512_mullo_epi32(a.v, b.v)}; }
ONNXDROP_INLINE void store_levels(uint8_t* to, Ints x, int lanes) {
  const __m512i positive = _mm512_max_epi32(x.v, _mm512_setzero_si512());
  _mm_mask_storeu_epi8(to, first_lanes(lanes), _mm512_cvtusepi32_epi8(positive));
}

template <bool kVnni>
ONNXDROP_INLINE Ints add_products(Ints sums, Ints levels, Ints weights) {
  if constexpr (kVnni) {
    sums.v = _mm512_dpbusd_epi32(sums.v, levels.v, weights.v);
  } else {
    const __m512i pairs = _mm512_maddubs_epi16(levels.v, weights.v);
    sums.v = _mm512_add_epi32(sums.v, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
  }
  ONNXDROP_PIN(sums.v);
  return sums;
}

}  // namespace
}  // namespace onnxdrop::cpu

#include "cpu/conv_loops.h"

namespace onnxdrop::cpu {

LayerLoops avx512_layer_loops(bool vnni) { return {measure, vnni ? compute<true> : compute<false>}; }

}  // namespace onnxdrop::cpu

#endif
