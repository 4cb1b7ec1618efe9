#include "cpu/primitives.h"

#ifdef ONNXDROP_X86

#define ONNXDROP_TARGET ONNXDROP_AVX2
#include "core/philox.h"
#include "cpu/intrinsics.h"

namespace onnxdrop::cpu {
namespace {

using Vector = __m256i;
constexpr int kLanes = 8;

struct Blocks {
  Vector w0, w1, w2, w3;
};

struct Product {
  Vector high, low;
};

ONNXDROP_INLINE Vector splat(uint32_t word) { return _mm256_set1_epi32(static_cast<int>(word)); }
ONNXDROP_INLINE Vector load(const void* from) { return _mm256_loadu_si256(static_cast<const Vector*>(from)); }
ONNXDROP_INLINE void store(void* to, Vector words) { _mm256_storeu_si256(static_cast<Vector*>(to), words); }
ONNXDROP_INLINE Vector sum(Vector a, Vector b) { return _mm256_add_epi32(a, b); }
ONNXDROP_INLINE Vector xor_of(Vector a, Vector b) { return _mm256_xor_si256(a, b); }
ONNXDROP_INLINE Vector shifted_left(Vector words, int by) { return _mm256_sll_epi32(words, _mm_cvtsi32_si128(by)); }

// In each four lanes, exchanges the middle two: one shuffle gathers high halves so, where the right order takes two.
ONNXDROP_INLINE Vector swapped(Vector words) { return _mm256_shuffle_epi32(words, _MM_SHUFFLE(3, 1, 2, 0)); }

ONNXDROP_INLINE Product product(Vector words, uint32_t multiplier) {
  const __m256 even = _mm256_castsi256_ps(_mm256_mul_epu32(words, splat(multiplier)));
  const __m256 odd = _mm256_castsi256_ps(_mm256_mul_epu32(_mm256_srli_epi64(words, 32), splat(multiplier)));
  return {_mm256_castps_si256(_mm256_shuffle_ps(even, odd, _MM_SHUFFLE(3, 1, 3, 1))),
          _mm256_mullo_epi32(words, splat(multiplier))};
}

ONNXDROP_INLINE Vector mixed(Vector high, Vector word, Vector key) {
  // These two are ready long before the product is.
  Vector early = xor_of(word, key);
  ONNXDROP_PIN(early);
  return xor_of(high, early);
}

ONNXDROP_INLINE Blocks transposed(const int64_t* fields) {
  __m256i rows[4];
  for (int i = 0; i < 4; ++i) {
    rows[i] = _mm256_set_m128i(_mm_loadu_si128(reinterpret_cast<const __m128i*>(fields + 4 * (i + 4))),
                               _mm_loadu_si128(reinterpret_cast<const __m128i*>(fields + 4 * i)));
  }
  const __m256i a = _mm256_unpacklo_epi32(rows[0], rows[1]), b = _mm256_unpacklo_epi32(rows[2], rows[3]);
  const __m256i c = _mm256_unpackhi_epi32(rows[0], rows[1]), d = _mm256_unpackhi_epi32(rows[2], rows[3]);
  return {_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b), _mm256_unpacklo_epi64(c, d),
          _mm256_unpackhi_epi64(c, d)};
}

// Only signed 16-bit numbers can be compared, so both sides move down by half the range.
ONNXDROP_INLINE Vector splat_threshold(uint32_t threshold) { return splat(((threshold - 1) ^ 0x8000) * 0x10001); }

// Each of a word's two draws that is kept sets its bit, within its own half of the lane.
template <int kWord>
ONNXDROP_INLINE Vector kept_pair(Vector word, Vector most_dropped) {
  const Vector kept = _mm256_cmpgt_epi16(xor_of(word, splat(0x80008000)), most_dropped);
  return _mm256_and_si256(kept, splat(0x00020001u << 2 * kWord));
}

ONNXDROP_INLINE Vector kept_bits(const Blocks& b, Vector most_dropped) {
  const Vector halves = sum(sum(kept_pair<0>(b.w0, most_dropped), kept_pair<1>(b.w1, most_dropped)),
                            sum(kept_pair<2>(b.w2, most_dropped), kept_pair<3>(b.w3, most_dropped)));
  return _mm256_madd_epi16(halves, _mm256_set1_epi16(1));
}

#include "cpu/philox_loops.h"

ONNXDROP_INLINE __m256 load8(const float* x) { return _mm256_loadu_ps(x); }
ONNXDROP_INLINE __m256 load8(const Float16* x) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(x)));
}
ONNXDROP_INLINE __m256 load8(const BFloat16* x) {
  const __m256i wide = _mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(x)));
  return _mm256_castsi256_ps(_mm256_slli_epi32(wide, 16));
}

ONNXDROP_INLINE void store8(float* y, __m256 values) { _mm256_storeu_ps(y, values); }
ONNXDROP_INLINE void store8(Float16* y, __m256 values) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(y), _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
ONNXDROP_INLINE void store8(BFloat16* y, __m256 values) {
  // A NaN needs no care here: one made from bfloat16 inputs has zeros in its low half, so rounding cannot carry.
  const __m256i bits = _mm256_castps_si256(values);
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), splat(1));
  const __m256i rounded = _mm256_srli_epi32(_mm256_add_epi32(_mm256_add_epi32(bits, splat(0x7FFF)), odd), 16);
  _mm_storeu_si128(reinterpret_cast<__m128i*>(y),
                   _mm_packus_epi32(_mm256_castsi256_si128(rounded), _mm256_extracti128_si256(rounded, 1)));
}

// In each lane, `kept` where the lowest bit of `bits` is set and `dropped` elsewhere: a permutation is one instruction.
ONNXDROP_INLINE __m256 chosen(Vector bits, float dropped, float kept) {
  return _mm256_permutevar_ps(_mm256_setr_ps(dropped, kept, dropped, kept, dropped, kept, dropped, kept), bits);
}

// For doubles, the permutation reads the second lowest bit.
ONNXDROP_INLINE __m256d chosen(Vector bits, double dropped, double kept) {
  return _mm256_permutevar_pd(_mm256_setr_pd(dropped, kept, dropped, kept), bits);
}

// Scales eight elements by the bits of `word` from `first` on.
template <bool kShifted, class T>
ONNXDROP_INLINE void scale8(const T* x, T* y, uint32_t word, int first, const Scaling<float>& scaling) {
  const Vector places =
      _mm256_setr_epi32(first, first + 1, first + 2, first + 3, first + 4, first + 5, first + 6, first + 7);
  const Vector bits = _mm256_srlv_epi32(splat(word), places);
  __m256 values = _mm256_mul_ps(load8(x), chosen(bits, 0.0f, scaling.scale));
  if constexpr (kShifted) values = _mm256_add_ps(values, chosen(bits, scaling.dropped_shift, scaling.kept_shift));
  store8(y, values);
}

template <bool kShifted>
ONNXDROP_INLINE void scale8(const double* x, double* y, uint32_t word, int first, const Scaling<double>& scaling) {
  ONNXDROP_UNROLL
  for (int i = 0; i < 8; i += 4) {
    const Vector places = _mm256_setr_epi64x(first + i, first + i + 1, first + i + 2, first + i + 3);
    const Vector bits = _mm256_srlv_epi64(_mm256_set1_epi64x(int64_t{word} << 1), places);
    __m256d values = _mm256_mul_pd(_mm256_loadu_pd(x + i), chosen(bits, 0.0, scaling.scale));
    if constexpr (kShifted) values = _mm256_add_pd(values, chosen(bits, scaling.dropped_shift, scaling.kept_shift));
    _mm256_storeu_pd(y + i, values);
  }
}

// Fetches the line that is a page further on: the processor's own prefetcher stops at the end of each page.
ONNXDROP_INLINE void fetch_ahead(const void* from) { prefetch(from, 4096); }

template <class T, bool kShifted>
ONNXDROP_INLINE void scale_as(const T* x, T* y, const uint8_t* bits, int count, const Scaling<Real<T>>& given) {
  // A copy, or every store might have changed it.
  const Scaling<Real<T>> scaling = given;
  for (; count >= 32; count -= 32, x += 32, y += 32, bits += 4) {
    for (size_t i = 0; i < 32; i += 64 / sizeof(T)) {
      fetch_ahead(x + i);
      fetch_ahead(y + i);
    }
    uint32_t word;
    std::memcpy(&word, bits, sizeof word);
    ONNXDROP_UNROLL
    for (int i = 0; i < 32; i += 8) scale8<kShifted>(x + i, y + i, word, i, scaling);
  }
  for (; count >= 8; count -= 8, x += 8, y += 8, ++bits) scale8<kShifted>(x, y, *bits, 0, scaling);
  for (int i = 0; i < count; ++i) y[i] = scaled(x[i], *bits >> i & 1, scaling);
}

template <class T>
ONNXDROP_TARGET void scale(const T* x, T* y, const uint8_t* bits, int count, const Scaling<Real<T>>& scaling) {
  if (scaling.shifted) return scale_as<T, true>(x, y, bits, count, scaling);
  scale_as<T, false>(x, y, bits, count, scaling);
}

}  // namespace

const Primitives& avx2_primitives() {
  static constexpr Primitives table{part_keys, draw, {scale<float>, scale<double>, scale<Float16>, scale<BFloat16>}};
  return table;
}

}  // namespace onnxdrop::cpu

#endif
