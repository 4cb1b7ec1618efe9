// The forward pass for a band that is crowded with narrow windows.
//
// The band is transposed once, so that a vector holds one column of several rows. Loads are then aligned wherever a
// window starts, and no sum goes across lanes. The terms are added in the order of WindowLoops, and give the same bits.
#pragma once

#include <memory>

#include "cpu/window_steps.h"

namespace onnxdrop::cpu {
namespace {

// S also provides transpose, of kLanes vectors in place, and fold, which adds kLanes vectors as totals adds lanes.
template <class S, class T>
class TransposedForward {
 public:
  static bool pays(const WindowShape& shape, const Band& band) {
    if (shape.width < kLanes || shape.width > kWidest) return false;
    int64_t lone_rows = 0;
    for (int64_t i = 0; i < band.count; ++i) {
      const Span rows = overlap(*band.runs[i], shape.height, band.rows);
      if (band.runs[i]->count == 1) lone_rows += rows.end - rows.begin;
    }
    const Span columns = reach(shape, band);
    return lone_rows * shape.width >= kLeastUses * (band.rows.end - band.rows.begin) * (columns.end - columns.begin);
  }

  // For the band's lone examples.
  static void forward(const ForwardArgs<T>& shared, const Band& band) {
    // A copy, which no store can alias.
    const ForwardArgs<T> args = shared;
    const Span columns = reach(args.shape, band);
    const int64_t stride = columns.end - columns.begin, width = args.shape.width;
    const std::unique_ptr<Column[]> weights(new Column[stride * (kTallestBand / kLanes)]);
    transpose_band(args, band.rows, columns, weights.get());
    for (int64_t i = 0; i < band.count; ++i) {
      const Run& run = *band.runs[i];
      if (run.count > 1) continue;
      prefetch(args, *band.runs[min(i + 2, band.count - 1)], band.rows);
      R widened[kWidest], sums[kTallestBand];
      const R* x = widened;
      if constexpr (std::is_same_v<T, R>) {
        x = args.x + *run.examples * width;
      } else {
        convert<S>(args.x + *run.examples * width, widened, width);
      }
      const Span rows = overlap(run, args.shape.height, band.rows);
      const int64_t skipped = (rows.begin - band.rows.begin) % kLanes, count = rows.end - rows.begin;
      const Column* w = weights.get() + (rows.begin - band.rows.begin) / kLanes * stride + (run.left - columns.begin);
      in_powers_of_two<2>((skipped + count + kLanes - 1) / kLanes, [&](int64_t v, auto size) ONNXDROP_INLINE {
        dots<decltype(size)::value>(w + v * stride, stride, x, width, sums + v * kLanes);
      });
      T* y = args.y + *run.examples * args.shape.height + (rows.begin - run.top);
      const T* b = args.b + rows.begin;
      sweep<S>(count, [&](int64_t r, auto... lanes) ONNXDROP_INLINE {
        S::store(y + r, S::add(S::load(sums + skipped + r, lanes...), S::load(b + r, lanes...)), lanes...);
      });
    }
  }

 private:
  using R = Real<T>;
  using Vector = typename S::Vector;
  static constexpr int kLanes = S::kLanes;
  // A band's share of a wider window does not stay in the first-level cache.
  static constexpr int kWidest = 128;
  // How often a copied weight must be used, on average.
  static constexpr int kLeastUses = 6;

  struct alignas(sizeof(R) * kLanes) Column {
    R rows[kLanes];
  };

  static Span reach(const WindowShape& shape, const Band& band) {
    return {band.runs[0]->left, band.runs[band.count - 1]->left + shape.width};
  }

  ONNXDROP_INLINE static void prefetch(const ForwardArgs<T>& args, const Run& run, Span band) {
    const Span rows = overlap(run, args.shape.height, band);
    const T *x = args.x + *run.examples * args.shape.width, *y = args.y + *run.examples * args.shape.height;
    for (int64_t i = 0; i < args.shape.width; i += kInLine<T>) S::prefetch(x + i);
    for (int64_t row = rows.begin; row < rows.end; row += kInLine<T>) S::prefetch(y + (row - run.top));
  }

  // Copies `columns` of the band so that to[v * width + i] holds kLanes rows of column i, from row v * kLanes on.
  static void transpose_band(const ForwardArgs<T>& args, Span rows, Span columns, Column* to) {
    const int64_t width = columns.end - columns.begin;
    for (int64_t row = rows.begin; row < rows.end; row += kLanes, to += width) {
      const T* w[kLanes];
      for (int r = 0; r < kLanes; ++r) w[r] = args.w + min(row + r, rows.end - 1) * args.shape.stride + columns.begin;
      // The last block may overlap the one before it.
      for (int64_t next = 0; next < width; next += kLanes) {
        const int64_t i = min(next, width - kLanes);
        Vector block[kLanes];
        ONNXDROP_UNROLL
        for (int r = 0; r < kLanes; ++r) block[r] = S::load(w[r] + i);
        S::transpose(block);
        ONNXDROP_UNROLL
        for (int c = 0; c < kLanes; ++c) S::store(to[i + c].rows, block[c]);
      }
    }
  }

  // kVectors * kLanes outputs from transposed weights. Sum k takes every kLanes-th column, from k on.
  template <int kVectors>
  ONNXDROP_INLINE static void dots(const Column* w, int64_t stride, const R* x, int64_t width, R* y) {
    constexpr int kTogether = 4;
    Vector sums[kVectors][kLanes];
    ONNXDROP_UNROLL
    for (int first = 0; first < kLanes; first += kTogether) {
      const auto step = [&](int64_t i, int64_t count) ONNXDROP_INLINE {
        ONNXDROP_UNROLL
        for (int k = 0; k < kTogether; ++k) {
          if (k >= count) break;
          const Vector input = S::splat(x[i + k]);
          ONNXDROP_UNROLL
          for (int v = 0; v < kVectors; ++v)
            sums[v][first + k] = S::multiply_add(S::load(w[v * stride + i + k].rows), input, sums[v][first + k]);
        }
      };
      ONNXDROP_UNROLL
      for (int k = 0; k < kTogether * kVectors; ++k) sums[k / kTogether][first + k % kTogether] = S::splat(0);
      int64_t i = first;
      for (; i + kTogether <= width; i += kLanes) step(i, kTogether);
      step(i, width - i);
    }
    ONNXDROP_UNROLL
    for (int v = 0; v < kVectors; ++v) S::store(y + v * kLanes, S::fold(sums[v]));
  }
};

}  // namespace
}  // namespace onnxdrop::cpu
