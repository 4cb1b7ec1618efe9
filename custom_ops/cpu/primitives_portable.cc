// Plain loops, shaped so that a compiler can vectorise them for whatever the target always has.
#include <algorithm>

#include "core/philox.h"
#include "cpu/primitives.h"

namespace onnxdrop::cpu {
namespace {

void part_keys(const int64_t* fields, int64_t count, int64_t site, uint32_t* k0, uint32_t* k1) {
  for (int64_t i = 0; i < count; ++i) {
    const Key key = part_key(fields + 4 * i, site);
    k0[i] = key.k0;
    k1[i] = key.k1;
  }
}

void draw(const Lanes& lanes, int count, int steps, uint32_t threshold, uint32_t* __restrict words, Backlog backlog) {
  backlog.finish();
  std::fill_n(words, ceil_div(steps, 4) * count, 0u);
  for (int step = 0; step < steps; ++step) {
    uint32_t* __restrict row = words + step / 4 * count;
    for (int i = 0; i < count; ++i) {
      const Block counter{lanes.w[0][i] + static_cast<uint32_t>(step), lanes.w[1][i], lanes.w[2][i], lanes.w[3][i]};
      row[i] |= keep_bits(philox(counter, {lanes.k[0][i], lanes.k[1][i]}), threshold) << step % 4 * kBlockDraws;
    }
  }
}

template <class T, bool kShifted>
void scale_as(const T* x, T* y, const uint8_t* bits, int count, const Scaling<Real<T>>& scaling) {
  // Tables by nibble: a branch on a random bit would be mispredicted all the time.
  Real<T> factors[16][4], shifts[16][4];
  for (int nibble = 0; nibble < 16; ++nibble) {
    for (int i = 0; i < 4; ++i) {
      factors[nibble][i] = nibble >> i & 1 ? scaling.scale : 0;
      shifts[nibble][i] = nibble >> i & 1 ? scaling.kept_shift : scaling.dropped_shift;
    }
  }
  constexpr int kChunk = 256;
  Real<T> factor[kChunk], shift[kChunk];
  for (int first = 0; first < count; first += kChunk) {
    const int size = std::min(kChunk, count - first);
    for (int i = 0; i < size; i += 8) {
      const uint8_t byte = *bits++;
      std::memcpy(factor + i, factors[byte & 15], sizeof factors[0]);
      std::memcpy(factor + i + 4, factors[byte >> 4], sizeof factors[0]);
      if constexpr (kShifted) {
        std::memcpy(shift + i, shifts[byte & 15], sizeof shifts[0]);
        std::memcpy(shift + i + 4, shifts[byte >> 4], sizeof shifts[0]);
      }
    }
    for (int i = 0; i < size; ++i) {
      Real<T> value = multiply(widen(x[first + i]), factor[i]);
      if constexpr (kShifted) value = add(value, shift[i]);
      y[first + i] = narrow<T>(value);
    }
  }
}

template <class T>
void scale(const T* x, T* y, const uint8_t* bits, int count, const Scaling<Real<T>>& scaling) {
  (scaling.shifted ? scale_as<T, true> : scale_as<T, false>)(x, y, bits, count, scaling);
}

}  // namespace

const Primitives& portable_primitives() {
  static constexpr Primitives table{part_keys, draw, {scale<float>, scale<double>, scale<Float16>, scale<BFloat16>}};
  return table;
}

}  // namespace onnxdrop::cpu
