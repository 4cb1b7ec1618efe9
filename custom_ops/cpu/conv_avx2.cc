#include "cpu/conv_piece.h"

#ifdef ONNXDROP_X86

#include <cstring>

#define ONNXDROP_TARGET ONNXDROP_AVX2_VNNI
#include "cpu/intrinsics.h"

namespace onnxdrop::cpu {
namespace {

constexpr int kTilePanels = 1, kTilePixels = 6, kNarrowTilePixels = 6;

struct Floats {
  __m256 low, high;
};
struct Ints {
  __m256i low, high;
};

ONNXDROP_INLINE Ints load_words(const void* from) {
  const auto* halves = static_cast<const __m256i*>(from);
  return {_mm256_loadu_si256(halves), _mm256_loadu_si256(halves + 1)};
}

ONNXDROP_INLINE Ints first_lanes(int count) {
  static constexpr int32_t kMarks[2 * kPanelColumns] = {-1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1};
  return load_words(kMarks + kPanelColumns - count);
}

ONNXDROP_INLINE Floats splat(float value) { return {_mm256_set1_ps(value), _mm256_set1_ps(value)}; }
ONNXDROP_INLINE Floats load(const float* from, int lanes) {
  if (lanes == kPanelColumns) return {_mm256_loadu_ps(from), _mm256_loadu_ps(from + 8)};
  const Ints mask = first_lanes(lanes);
  return {_mm256_maskload_ps(from, mask.low), _mm256_maskload_ps(from + 8, mask.high)};
}
// A masked store is slow on AMD's processors.
ONNXDROP_INLINE void store(float* to, Floats x, int lanes) {
  if (lanes >= 8) {
    _mm256_storeu_ps(to, x.low);
    to += 8, lanes -= 8, x.low = x.high;
  }
  if (lanes == 8) return _mm256_storeu_ps(to, x.low);
  __m128 rest = _mm256_castps256_ps128(x.low);
  if (lanes >= 4) {
    _mm_storeu_ps(to, rest);
    to += 4, lanes -= 4, rest = _mm256_extractf128_ps(x.low, 1);
  }
  for (int i = 0; i < lanes; ++i, rest = _mm_permute_ps(rest, 0x39)) _mm_store_ss(to + i, rest);
}

#define ONNXDROP_BY_HALVES(Type, name, instruction) \
  ONNXDROP_INLINE Type name(Type a, Type b) { return {instruction(a.low, b.low), instruction(a.high, b.high)}; }
ONNXDROP_BY_HALVES(Floats, plus, _mm256_add_ps)
ONNXDROP_BY_HALVES(Floats, times, _mm256_mul_ps)
ONNXDROP_BY_HALVES(Floats, over, _mm256_div_ps)
ONNXDROP_BY_HALVES(Floats, least, _mm256_min_ps)
ONNXDROP_BY_HALVES(Floats, greatest, _mm256_max_ps)
ONNXDROP_BY_HALVES(Floats, either, _mm256_or_ps)
ONNXDROP_BY_HALVES(Ints, plus, _mm256_add_epi32)
ONNXDROP_BY_HALVES(Ints, times, _mm256_mullo_epi32)

ONNXDROP_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return {_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}

ONNXDROP_INLINE Floats as_floats(Floats x) { return x; }
ONNXDROP_INLINE Floats as_floats(Ints x) { return {_mm256_castsi256_ps(x.low), _mm256_castsi256_ps(x.high)}; }
ONNXDROP_INLINE Ints as_ints(Floats x) { return {_mm256_castps_si256(x.low), _mm256_castps_si256(x.high)}; }
ONNXDROP_INLINE Floats as_exponent(Floats x) {
  return as_floats(Ints{_mm256_slli_epi32(as_ints(x).low, 23), _mm256_slli_epi32(as_ints(x).high, 23)});
}
ONNXDROP_INLINE Floats converted(Ints x) { return {_mm256_cvtepi32_ps(x.low), _mm256_cvtepi32_ps(x.high)}; }
ONNXDROP_INLINE Ints rounded(Floats x) { return {_mm256_cvtps_epi32(x.low), _mm256_cvtps_epi32(x.high)}; }

ONNXDROP_INLINE Ints splat_word(const void* from) {
  int32_t word;
  std::memcpy(&word, from, sizeof word);
  return {_mm256_set1_epi32(word), _mm256_set1_epi32(word)};
}
ONNXDROP_INLINE void store_levels(uint8_t* to, Ints x, int lanes) {
  const __m256i shorts = _mm256_packs_epi32(x.low, x.high);
  const __m128i bytes = _mm_packus_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256(shorts, 1));
  // Packing works within each half of a vector, which swaps the middle quarters.
  const __m128i ordered = _mm_shuffle_epi32(bytes, 0xD8);
  std::memcpy(to, &ordered, lanes);
}

template <bool kVnni>
ONNXDROP_INLINE __m256i add_products(__m256i sums, __m256i levels, __m256i weights) {
#ifdef ONNXDROP_HAS_AVX_VNNI
  if constexpr (kVnni) return _mm256_dpbusd_avx_epi32(sums, levels, weights);
#endif
  return _mm256_add_epi32(sums, _mm256_madd_epi16(_mm256_maddubs_epi16(levels, weights), _mm256_set1_epi16(1)));
}

template <bool kVnni>
ONNXDROP_INLINE Ints add_products(Ints sums, Ints levels, Ints weights) {
  sums.low = add_products<kVnni>(sums.low, levels.low, weights.low);
  ONNXDROP_PIN(sums.low);
  sums.high = add_products<kVnni>(sums.high, levels.high, weights.high);
  ONNXDROP_PIN(sums.high);
  return sums;
}

}  // namespace
}  // namespace onnxdrop::cpu

#include "cpu/conv_loops.h"

namespace onnxdrop::cpu {

LayerLoops avx2_layer_loops(bool vnni) { return {measure, vnni ? compute<true> : compute<false>}; }

}  // namespace onnxdrop::cpu

#endif
