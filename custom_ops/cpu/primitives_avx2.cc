#include "cpu/primitives.h"

#ifdef ONNXDROP_X86

#include <immintrin.h>

#include <algorithm>

#include "core/philox.h"

#if defined(__GNUC__) || defined(__clang__)
#define ONNXDROP_INLINE ONNXDROP_AVX2 __attribute__((always_inline)) inline
#define ONNXDROP_UNROLL _Pragma("GCC unroll 10")
// Has a vector computed here and now. Left alone, compilers reorder the rounds into one long chain of dependencies.
#define ONNXDROP_PIN(vector) asm volatile("" : "+x"(vector))
#else
#define ONNXDROP_INLINE __forceinline
#define ONNXDROP_UNROLL
#define ONNXDROP_PIN(vector)
#endif

namespace onnxdrop::cpu {
namespace {

ONNXDROP_INLINE __m256i splat(uint32_t word) { return _mm256_set1_epi32(static_cast<int>(word)); }
ONNXDROP_INLINE __m256i load(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }
ONNXDROP_INLINE void store(void* to, __m256i words) { _mm256_storeu_si256(static_cast<__m256i*>(to), words); }

// In each four lanes, exchanges the middle two.
ONNXDROP_INLINE __m256i swapped(__m256i words) { return _mm256_shuffle_epi32(words, _MM_SHUFFLE(3, 1, 2, 0)); }

// The high halves of eight products, swapped: one shuffle gathers them in that order, where the right order takes two.
ONNXDROP_INLINE __m256i swapped_high(__m256i words, __m256i multiplier) {
  const __m256 even = _mm256_castsi256_ps(_mm256_mul_epu32(words, multiplier));
  const __m256 odd = _mm256_castsi256_ps(_mm256_mul_epu32(_mm256_srli_epi64(words, 32), multiplier));
  return _mm256_castps_si256(_mm256_shuffle_ps(even, odd, _MM_SHUFFLE(3, 1, 3, 1)));
}

struct Blocks {
  __m256i w0, w1, w2, w3;
};

// The keys of every round. Those of even rounds are swapped, as the words that they meet are.
struct Schedule {
  __m256i k0[kRounds], k1[kRounds];
};

ONNXDROP_INLINE void expand(Schedule& schedule, __m256i k0, __m256i k1) {
  ONNXDROP_UNROLL
  for (uint32_t round = 0; round < kRounds; ++round) {
    schedule.k0[round] = _mm256_add_epi32(round % 2 ? k0 : swapped(k0), splat(round * kKeyStep0));
    schedule.k1[round] = _mm256_add_epi32(round % 2 ? k1 : swapped(k1), splat(round * kKeyStep1));
  }
}

ONNXDROP_INLINE __m256i xor_of(__m256i a, __m256i b) { return _mm256_xor_si256(a, b); }

// Through the rounds, w1 and w3 are swapped relative to w0 and w2. An even number of rounds restores the order.
ONNXDROP_INLINE Blocks odd_words_swapped(const Blocks& c) { return {c.w0, swapped(c.w1), c.w2, swapped(c.w3)}; }

// The rounds from kFirst on, for two sets of eight lanes, so that one works while the other waits for its products.
template <int kFirst>
ONNXDROP_INLINE void finish_pair(Blocks (&blocks)[2], const Schedule (&keys)[2]) {
  const __m256i m0 = splat(kMultiplier0), m1 = splat(kMultiplier1);
  ONNXDROP_UNROLL
  for (int round = kFirst; round < kRounds; ++round) {
    ONNXDROP_UNROLL
    for (int half = 0; half < 2; ++half) {
      Blocks& c = blocks[half];
      __m256i a = xor_of(c.w1, keys[half].k0[round]), b = xor_of(c.w3, keys[half].k1[round]);
      ONNXDROP_PIN(a);
      ONNXDROP_PIN(b);
      c = {xor_of(swapped_high(c.w2, m1), a), _mm256_mullo_epi32(c.w2, m1), xor_of(swapped_high(c.w0, m0), b),
           _mm256_mullo_epi32(c.w0, m0)};
      ONNXDROP_PIN(c.w0);
      ONNXDROP_PIN(c.w2);
    }
  }
  for (Blocks& c : blocks) c = odd_words_swapped(c);
}

// Only w0 changes from step to step, so half of the first two rounds is done once for all steps.
struct Opening {
  __m256i w0;          // the counter's
  __m256i into_first;  // meets w0's high product in the first round
  Blocks second;       // what the second round's words get from the constant half; w1 gets nothing
};

ONNXDROP_INLINE Opening open(const Blocks& counter, const Schedule& keys) {
  const __m256i m0 = splat(kMultiplier0), m1 = splat(kMultiplier1);
  const Blocks c = odd_words_swapped(counter);
  const __m256i w0 = xor_of(swapped_high(c.w2, m1), xor_of(c.w1, keys.k0[0]));
  return {c.w0,
          xor_of(c.w3, keys.k1[0]),
          {xor_of(_mm256_mullo_epi32(c.w2, m1), keys.k0[1]), _mm256_setzero_si256(),
           xor_of(swapped_high(w0, m0), keys.k1[1]), _mm256_mullo_epi32(w0, m0)}};
}

ONNXDROP_INLINE Blocks first_two_rounds(const Opening& opening, __m256i step) {
  const __m256i m0 = splat(kMultiplier0), m1 = splat(kMultiplier1);
  const __m256i w0 = _mm256_add_epi32(opening.w0, step);
  const __m256i w2 = xor_of(swapped_high(w0, m0), opening.into_first);
  return {xor_of(swapped_high(w2, m1), opening.second.w0), _mm256_mullo_epi32(w2, m1),
          xor_of(_mm256_mullo_epi32(w0, m0), opening.second.w2), opening.second.w3};
}

ONNXDROP_INLINE void philox_pair(Blocks (&blocks)[2], const Schedule (&keys)[2]) {
  for (Blocks& c : blocks) c = odd_words_swapped(c);
  finish_pair<0>(blocks, keys);
}

// Four consecutive words from each of eight rows of `keys`, a lane for each row.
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

ONNXDROP_AVX2 void part_keys(const int64_t* fields, int64_t count, int64_t site, uint32_t* k0, uint32_t* k1) {
  int64_t first = 0;
  for (; first + kGroupLanes <= count; first += kGroupLanes) {
    Blocks blocks[2], sample_stream[2];
    Schedule keys[2];
    for (int half = 0; half < 2; ++half) {
      const int64_t* rows = fields + 4 * (first + 8 * half);
      const Blocks seed_row = transposed(rows);
      sample_stream[half] = transposed(rows + 2);
      blocks[half] = {seed_row.w2, seed_row.w3, sample_stream[half].w0, sample_stream[half].w1};
      expand(keys[half], seed_row.w0, seed_row.w1);
    }
    philox_pair(blocks, keys);
    for (int half = 0; half < 2; ++half) {
      const Blocks a = blocks[half];
      blocks[half] = {_mm256_xor_si256(sample_stream[half].w2, a.w2), _mm256_xor_si256(sample_stream[half].w3, a.w3),
                      splat(low_half(site)), splat(high_half(site))};
      expand(keys[half], a.w0, a.w1);
    }
    philox_pair(blocks, keys);
    for (int half = 0; half < 2; ++half) {
      store(k0 + first + 8 * half, blocks[half].w0);
      store(k1 + first + 8 * half, blocks[half].w1);
    }
  }
  portable_primitives().part_keys(fields + 4 * first, count - first, site, k0 + first, k1 + first);
}

// Each of a word's two draws that is kept sets its bit, within its own half of the lane.
template <int kWord>
ONNXDROP_INLINE __m256i kept_bits(__m256i word, __m256i most_dropped) {
  const __m256i kept = _mm256_cmpgt_epi16(xor_of(word, splat(0x80008000)), most_dropped);
  return _mm256_and_si256(kept, splat(0x00020001u << 2 * kWord));
}

ONNXDROP_AVX2 void draw(const Lanes& lanes, int count, int steps, uint32_t threshold, uint32_t* words,
                        Upcoming upcoming) {
  // Only signed 16-bit numbers can be compared, so both sides move down by half the range.
  const __m256i most_dropped = splat(((threshold - 1) ^ 0x8000) * 0x10001);
  const int64_t stride = ceil_div(upcoming.bytes, count / kGroupLanes * steps);
  int64_t fetched = 0, wanted = 0;
  for (int first = 0; first < count; first += kGroupLanes) {
    Schedule keys[2];
    Opening openings[2];
    for (int half = 0; half < 2; ++half) {
      const int i = first + 8 * half;
      expand(keys[half], load(lanes.k0 + i), load(lanes.k1 + i));
      openings[half] =
          open({load(lanes.w0 + i), load(lanes.w1 + i), load(lanes.w2 + i), load(lanes.w3 + i)}, keys[half]);
    }
    for (int step = 0; step < steps; ++step) {
      for (wanted = std::min(wanted + stride, upcoming.bytes); fetched < wanted; fetched += 64) {
        _mm_prefetch(upcoming.x + fetched, _MM_HINT_T0);
        _mm_prefetch(upcoming.y + fetched, _MM_HINT_T0);
      }
      const __m256i offset = splat(static_cast<uint32_t>(step));
      Blocks blocks[2] = {first_two_rounds(openings[0], offset), first_two_rounds(openings[1], offset)};
      finish_pair<2>(blocks, keys);
      ONNXDROP_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Blocks& b = blocks[half];
        const __m256i halves =
            _mm256_or_si256(_mm256_or_si256(kept_bits<0>(b.w0, most_dropped), kept_bits<1>(b.w1, most_dropped)),
                            _mm256_or_si256(kept_bits<2>(b.w2, most_dropped), kept_bits<3>(b.w3, most_dropped)));
        __m256i bits = _mm256_madd_epi16(halves, _mm256_set1_epi16(1));
        uint32_t* const word = words + (step >> 2) * count + first + 8 * half;
        if (step & 3)
          bits = _mm256_or_si256(load(word), _mm256_sll_epi32(bits, _mm_cvtsi32_si128((step & 3) * kBlockDraws)));
        store(word, bits);
      }
    }
  }
}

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

// Scales eight elements by byte `index` of `bits`. Blends read a lane's top bit, so each lane shifts its own up there.
template <bool kShifted, class T>
ONNXDROP_INLINE void scale8(const T* x, T* y, __m256i bits, int index, const Scaling<float>& scaling) {
  const int top = 31 - 8 * index;
  const __m256 kept = _mm256_castsi256_ps(
      _mm256_sllv_epi32(bits, _mm256_setr_epi32(top, top - 1, top - 2, top - 3, top - 4, top - 5, top - 6, top - 7)));
  __m256 values = _mm256_mul_ps(load8(x), _mm256_blendv_ps(_mm256_setzero_ps(), _mm256_set1_ps(scaling.scale), kept));
  if constexpr (kShifted) {
    values = _mm256_add_ps(
        values, _mm256_blendv_ps(_mm256_set1_ps(scaling.dropped_shift), _mm256_set1_ps(scaling.kept_shift), kept));
  }
  store8(y, values);
}

template <bool kShifted>
ONNXDROP_INLINE void scale8(const double* x, double* y, __m256i bits, int index, const Scaling<double>& scaling) {
  ONNXDROP_UNROLL
  for (int i = 0; i < 8; i += 4) {
    const int top = 63 - 8 * index - i;
    const __m256d kept =
        _mm256_castsi256_pd(_mm256_sllv_epi64(bits, _mm256_setr_epi64x(top, top - 1, top - 2, top - 3)));
    __m256d values = _mm256_mul_pd(_mm256_loadu_pd(x + i),
                                   _mm256_blendv_pd(_mm256_setzero_pd(), _mm256_set1_pd(scaling.scale), kept));
    if constexpr (kShifted) {
      values = _mm256_add_pd(
          values, _mm256_blendv_pd(_mm256_set1_pd(scaling.dropped_shift), _mm256_set1_pd(scaling.kept_shift), kept));
    }
    _mm256_storeu_pd(y + i, values);
  }
}

// Takes the scaling by value, or every store might have changed it.
template <class T, bool kShifted>
ONNXDROP_AVX2 void scale_as(const T* x, T* y, const uint8_t* bits, int count, const Scaling<Real<T>> scaling) {
  for (; count >= 32; count -= 32, x += 32, y += 32, bits += 4) {
    uint32_t word;
    std::memcpy(&word, bits, sizeof word);
    ONNXDROP_UNROLL
    for (int i = 0; i < 4; ++i) scale8<kShifted>(x + 8 * i, y + 8 * i, splat(word), i, scaling);
  }
  for (; count >= 8; count -= 8, x += 8, y += 8, ++bits) scale8<kShifted>(x, y, splat(*bits), 0, scaling);
  for (int i = 0; i < count; ++i) y[i] = scaled(x[i], *bits >> i & 1, scaling);
}

template <class T>
void scale(const T* x, T* y, const uint8_t* bits, int count, const Scaling<Real<T>>& scaling) {
  (scaling.shifted ? scale_as<T, true> : scale_as<T, false>)(x, y, bits, count, scaling);
}

}  // namespace

const Primitives& avx2_primitives() {
  static constexpr Primitives table{part_keys, draw, {scale<float>, scale<double>, scale<Float16>, scale<BFloat16>}};
  return table;
}

}  // namespace onnxdrop::cpu

#endif
