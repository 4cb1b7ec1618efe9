#include "cpu/primitives.h"

#ifdef ONNXDROP_X86

// GCC 12 takes the "any value" that its own intrinsics start from for a mistake.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#define ONNXDROP_TARGET ONNXDROP_AVX512
#include "core/philox.h"
#include "cpu/intrinsics.h"

namespace onnxdrop::cpu {
namespace {

using Vector = __m512i;
constexpr int kLanes = 16;

struct Blocks {
  Vector w0, w1, w2, w3;
};

struct Product {
  Vector high, low;
};

ONNXDROP_INLINE Vector splat(uint32_t word) { return _mm512_set1_epi32(static_cast<int>(word)); }
ONNXDROP_INLINE Vector load(const void* from) { return _mm512_loadu_si512(from); }
ONNXDROP_INLINE void store(void* to, Vector words) { _mm512_storeu_si512(to, words); }
ONNXDROP_INLINE Vector sum(Vector a, Vector b) { return _mm512_add_epi32(a, b); }
ONNXDROP_INLINE Vector xor_of(Vector a, Vector b) { return _mm512_xor_si512(a, b); }
ONNXDROP_INLINE Vector shifted_left(Vector words, int by) { return _mm512_sll_epi32(words, _mm_cvtsi32_si128(by)); }
ONNXDROP_INLINE Vector swapped(Vector words) { return _mm512_shuffle_epi32(words, _MM_PERM_DBCA); }

ONNXDROP_INLINE Product product(Vector words, uint32_t multiplier) {
  const Vector even = _mm512_mul_epu32(words, splat(multiplier));
  const Vector odd = _mm512_mul_epu32(_mm512_srli_epi64(words, 32), splat(multiplier));
  const __m512 high = _mm512_shuffle_ps(_mm512_castsi512_ps(even), _mm512_castsi512_ps(odd), _MM_SHUFFLE(3, 1, 3, 1));
  return {_mm512_castps_si512(high), _mm512_mullo_epi32(words, splat(multiplier))};
}

ONNXDROP_INLINE Vector mixed(Vector high, Vector word, Vector key) {
  return _mm512_ternarylogic_epi32(high, word, key, 0x96);
}

ONNXDROP_INLINE Blocks transposed(const int64_t* fields) {
  Vector rows[4];
  for (int i = 0; i < 4; ++i) {
    const auto* row = reinterpret_cast<const __m128i*>(fields + 4 * i);
    rows[i] = _mm512_inserti32x4(_mm512_castsi128_si512(_mm_loadu_si128(row)), _mm_loadu_si128(row + 8), 1);
    rows[i] = _mm512_inserti32x4(rows[i], _mm_loadu_si128(row + 16), 2);
    rows[i] = _mm512_inserti32x4(rows[i], _mm_loadu_si128(row + 24), 3);
  }
  const Vector a = _mm512_unpacklo_epi32(rows[0], rows[1]), b = _mm512_unpacklo_epi32(rows[2], rows[3]);
  const Vector c = _mm512_unpackhi_epi32(rows[0], rows[1]), d = _mm512_unpackhi_epi32(rows[2], rows[3]);
  return {_mm512_unpacklo_epi64(a, b), _mm512_unpackhi_epi64(a, b), _mm512_unpacklo_epi64(c, d),
          _mm512_unpackhi_epi64(c, d)};
}

ONNXDROP_INLINE Vector splat_threshold(uint32_t threshold) { return splat(threshold * 0x10001); }

// Each of a word's two draws that is kept adds its bit, within its own half of the lane.
template <int kWord>
ONNXDROP_INLINE Vector with_pair(Vector halves, Vector word, Vector least) {
  return _mm512_mask_add_epi16(halves, _mm512_cmpge_epu16_mask(word, least), halves, splat(0x00020001u << 2 * kWord));
}

ONNXDROP_INLINE Vector kept_bits(const Blocks& b, Vector least) {
  const Vector early = with_pair<3>(with_pair<1>(splat(0), b.w1, least), b.w3, least);
  return _mm512_madd_epi16(with_pair<2>(with_pair<0>(early, b.w0, least), b.w2, least), _mm512_set1_epi16(1));
}

#include "cpu/philox_loops.h"

}  // namespace

const Primitives& avx512_primitives() {
  // Wider vectors were measured to scale no faster.
  static const Primitives table{part_keys, draw, avx2_primitives().scale};
  return table;
}

}  // namespace onnxdrop::cpu

#endif
