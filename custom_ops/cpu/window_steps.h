// Small loops that the band kernels share. Like them, these have internal linkage.
#pragma once

#include "cpu/window_bands.h"

#if defined(__GNUC__) && !defined(__SANITIZE_ADDRESS__)
#define ONNXDROP_UNROLL _Pragma("GCC unroll 8")
#define ONNXDROP_INLINE __attribute__((always_inline))
#else
#define ONNXDROP_UNROLL
#define ONNXDROP_INLINE
#endif

namespace onnxdrop::cpu {
namespace {

// The elements in a cache line.
template <class E>
constexpr int kInLine = 64 / sizeof(E);

inline int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
inline int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }

inline Span overlap(const Run& run, int64_t height, Span rows) {
  return {max(run.top, rows.begin), min(run.top + height, rows.end)};
}

// Calls step(i) for each whole vector in `size` elements, and step(i, count) for the rest.
template <class S, class Step>
ONNXDROP_INLINE inline void sweep(int64_t size, Step step) {
  int64_t i = 0;
  for (; i + S::kLanes <= size; i += S::kLanes) step(i);
  if (i < size) step(i, size - i);
}

template <class S, class From, class To>
void convert(const From* from, To* to, int64_t size) {
  sweep<S>(size, [&](int64_t i, auto... count) { S::store(to + i, S::load(from + i, count...), count...); });
}

// Calls visit(first, size) for parts of `count` rows, where `size` is a constant: kMost or a lower power of two.
template <int kSize>
struct Rows {
  static constexpr int value = kSize;
};
template <int kMost, class Visit>
ONNXDROP_INLINE inline void in_powers_of_two(int64_t count, Visit visit, int64_t first = 0) {
  for (; first + kMost <= count; first += kMost) visit(first, Rows<kMost>{});
  if constexpr (kMost > 1) {
    if (first < count) in_powers_of_two<kMost / 2>(count, visit, first);
  }
}

}  // namespace
}  // namespace onnxdrop::cpu
