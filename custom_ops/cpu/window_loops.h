// The band kernels, written once over a vector type. Each instruction set's source file includes this.
//
// Lone examples take a band in strips of eight rows, each from left to right, so that overlapping windows find the
// strip in the first-level cache. Eight rows stay there at any stride; whole windows of a matrix whose side is a power
// of two evict themselves. The rows of a window are too short for the hardware to learn to fetch them ahead, so each
// piece fetches a later one as it goes. Examples that have the same window take the band as a matrix product.
//
// Everything here has internal linkage, so the linker cannot give one instruction set another's copy.
#pragma once

#include "cpu/window_steps.h"
#include "cpu/window_transposed.h"

namespace onnxdrop::cpu {
namespace {

// S provides Vector, kLanes, splat, load, store, add, multiply, multiply_add, totals, widen and prefetch. load and
// store take a count when only the first lanes exist, and load then gives zeros in the others. Lane i of totals(v), for
// i below kStrip, is the sum of the lanes of v[i], added in the same order for each i. kTransposes says whether S also
// has what TransposedForward needs.
template <class S, class T>
class WindowLoops {
 public:
  static BandKernels<T> table() {
    return {forward, grad, grad_in_turn, accumulate, convert<S, T, R>, convert<S, R, T>};
  }

 private:
  using R = Real<T>;
  using Vector = typename S::Vector;
  static constexpr int kLanes = S::kLanes;
  static constexpr int kStrip = 8;
  // Runs that go down a band together. Their inputs stay in the second-level cache from one strip to the next.
  static constexpr int kGroup = 128;
  static constexpr int kLead = 2;
  // How many windows hold each weight of a crowded band, on average.
  static constexpr int kCrowd = 4;
  // The columns that a matrix product takes at a time.
  static constexpr int kPanel = 2 * kLanes;
  using Factors = R[kTallestBand];
  static_assert(kLongestRun <= kTallestBand);

  // Up to kPanel elements.
  template <class E>
  ONNXDROP_INLINE static void load_pair(const E* from, int64_t count, Vector* pair) {
    pair[0] = load_some(from, count);
    pair[1] = count > kLanes ? load_some(from + kLanes, count - kLanes) : S::splat(0);
  }

  template <class E>
  ONNXDROP_INLINE static Vector load_some(const E* from, int64_t count) {
    return count >= kLanes ? S::load(from) : S::load(from, count);
  }

  template <class E>
  ONNXDROP_INLINE static void store_some(E* to, Vector values, int64_t count) {
    count >= kLanes ? S::store(to, values) : S::store(to, values, count);
  }

  // The rows of the piece whose turn is kLead pieces from now. With a stride of 0, only the first.
  template <class E>
  struct Ahead {
    const E* corner;
    int64_t stride;
    bool is_wanted;

    ONNXDROP_INLINE void fetch(int64_t column) const {
      ONNXDROP_UNROLL
      for (int r = 0; r < kStrip; ++r) S::prefetch(corner + r * stride + column);
    }

    // To be called for each vector of a sweep. Spread out like this, the fetches overlap with the arithmetic.
    ONNXDROP_INLINE void keep_pace(int64_t column) const {
      if (is_wanted && (kLanes >= kInLine<E> || column % kInLine<E> == 0)) fetch(column);
    }
  };

  // Calls visit(run, row, count, ahead) for the `count` rows that each lone example has in each strip of the band.
  // `weights` is the band's first row from `first_column` on, and serves only to fetch ahead.
  template <class E, class Visit>
  ONNXDROP_INLINE static void for_each_piece(const Band& band, const WindowShape& shape, const E* weights,
                                             int64_t first_column, Visit visit) {
    // Rows count from the band's first.
    struct Piece {
      uint8_t run, begin, end, unused;
    };
    Piece reaches[kGroup], pieces[kGroup * kTallestBand / kStrip + 1];
    const int height = static_cast<int>(band.rows.end - band.rows.begin);
    for (int64_t first = 0; first < band.count; first += kGroup) {
      const Run* const* runs = band.runs + first;
      int lone = 0, total = 0;
      for (int i = 0, size = static_cast<int>(min(kGroup, band.count - first)); i < size; ++i) {
        const Span rows = overlap(*runs[i], shape.height, band.rows);
        reaches[lone] = {static_cast<uint8_t>(i), static_cast<uint8_t>(rows.begin - band.rows.begin),
                         static_cast<uint8_t>(rows.end - band.rows.begin), 0};
        lone += runs[i]->count == 1;
      }
      for (int strip = 0; strip < height; strip += kStrip) {
        for (int i = 0; i < lone; ++i) {
          const int64_t begin = max(reaches[i].begin, strip), end = min(reaches[i].end, strip + kStrip);
          pieces[total] = {reaches[i].run, static_cast<uint8_t>(begin), static_cast<uint8_t>(end), 0};
          total += begin < end;
        }
      }
      // In a crowd, most of a piece has just been read for its neighbours.
      const int64_t reach = runs[min(kGroup, band.count - first) - 1]->left + shape.width - runs[0]->left;
      const bool is_crowded = total * kStrip * shape.width >= kCrowd * height * reach;
      for (int i = 0; i < total; ++i) {
        const Piece later = pieces[min(i + kLead, total - 1)], piece = pieces[i];
        const int strip = later.begin / kStrip * kStrip;
        const bool fills_strip = 2 * (later.end - later.begin) >= kStrip && strip + kStrip <= height;
        const E* row = weights + (fills_strip ? strip : later.begin) * shape.stride;
        const Ahead<E> ahead{row + (runs[later.run]->left - first_column), fills_strip ? shape.stride : 0, !is_crowded};
        visit(*runs[piece.run], band.rows.begin + piece.begin, piece.end - piece.begin, ahead);
        // A row that starts within a line reaches into one more.
        if (shape.width > 0) ahead.fetch(shape.width - 1);
      }
    }
  }

  // Writes `count` outputs, at most kRows, for each of kExamples examples. `row` is a row of the weights.
  template <int kRows, int kExamples, class Fetch>
  ONNXDROP_INLINE static void dots(const ForwardArgs<T>& args, const Run& run, int64_t first, int64_t row,
                                   int64_t count, Fetch fetch) {
    const T *w[kRows], *x[kExamples];
    Vector sums[kExamples][kRows];
    ONNXDROP_UNROLL
    for (int r = 0; r < kRows; ++r) {
      // Rows past `count` repeat the last one, and their sums are dropped.
      w[r] = args.w + (row + min(r, count - 1)) * args.shape.stride + run.left;
      for (int e = 0; e < kExamples; ++e) sums[e][r] = S::splat(0);
    }
    for (int e = 0; e < kExamples; ++e) x[e] = args.x + run.examples[first + e] * args.shape.width;
    sweep<S>(args.shape.width, [&](int64_t i, auto... lanes) ONNXDROP_INLINE {
      fetch(i);
      Vector inputs[kExamples];
      for (int e = 0; e < kExamples; ++e) inputs[e] = S::load(x[e] + i, lanes...);
      ONNXDROP_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Vector weights = S::load(w[r] + i, lanes...);
        for (int e = 0; e < kExamples; ++e) sums[e][r] = S::multiply_add(weights, inputs[e], sums[e][r]);
      }
    });
    ONNXDROP_UNROLL
    for (int e = 0; e < kExamples; ++e) {
      T* y = args.y + run.examples[first + e] * args.shape.height + (row - run.top);
      ONNXDROP_UNROLL
      for (int r = 0; r < kRows; r += kLanes) {
        if (r >= count) break;
        constexpr int kTerms = kLanes < kStrip ? kLanes : kStrip;
        Vector terms[kTerms];
        ONNXDROP_UNROLL
        for (int lane = 0; lane < kTerms; ++lane) terms[lane] = sums[e][(r + lane) % kRows];
        store_some(y + r, S::add(S::totals(terms), load_some(args.b + row + r, count - r)), count - r);
      }
    }
  }

  static void forward_product(const ForwardArgs<T>& args, const Run& run, Span rows) {
    for (int64_t row = rows.begin; row < rows.end; row += 4) {
      const int64_t count = min(4, rows.end - row);
      // The last three examples may overlap the three before them.
      for (int64_t e = 0; e < run.count; e += 3)
        dots<4, 3>(args, run, min(e, run.count - 3), row, count, [](int64_t) {});
    }
  }

  static void forward(const ForwardArgs<T>& shared, const Band& band) {
    // A copy, which no store can alias.
    const ForwardArgs<T> args = shared;
    for (int64_t i = 0; i < band.count; ++i) {
      const Run& run = *band.runs[i];
      if (run.count > 1) forward_product(shared, run, overlap(run, args.shape.height, band.rows));
    }
    if constexpr (S::kTransposes) {
      if (TransposedForward<S, T>::pays(args.shape, band)) return TransposedForward<S, T>::forward(shared, band);
    }
    const T* weights = args.w + band.rows.begin * args.shape.stride;
    const auto multiply = [&](const Run& run, int64_t row, int64_t count, const Ahead<T>& ahead) ONNXDROP_INLINE {
      const auto fetch = [&](int64_t i) ONNXDROP_INLINE { ahead.keep_pace(i); };
      count == kStrip ? dots<kStrip, 1>(args, run, 0, row, kStrip, fetch)
                      : dots<kStrip, 1>(args, run, 0, row, count, fetch);
    };
    for_each_piece(band, args.shape, weights, 0, multiply);
  }

  // C[count, width] += A[count, depth] * B[depth, width], where the rows of B and of C lie anywhere.
  static void product(R* const* c, const Factors* a, const T* const* b, int64_t count, int64_t depth, int64_t width) {
    Vector panel[kTallestBand][2];
    for (int64_t column = 0; column < width; column += kPanel) {
      const int64_t part = min(kPanel, width - column);
      for (int64_t k = 0; k < depth; ++k) load_pair(b[k] + column, part, panel[k]);
      in_powers_of_two<4>(count, [&](int64_t first, auto size) ONNXDROP_INLINE {
        constexpr int kRows = decltype(size)::value;
        Vector sums[kRows][2];
        ONNXDROP_UNROLL
        for (int m = 0; m < kRows; ++m) load_pair(c[first + m] + column, part, sums[m]);
        for (int64_t k = 0; k < depth; ++k) {
          ONNXDROP_UNROLL
          for (int m = 0; m < kRows; ++m) {
            const Vector factor = S::splat(a[first + m][k]);
            for (int v = 0; v < 2; ++v) sums[m][v] = S::multiply_add(factor, panel[k][v], sums[m][v]);
          }
        }
        ONNXDROP_UNROLL
        for (int m = 0; m < kRows; ++m) {
          store_some(c[first + m] + column, sums[m][0], part);
          if (part > kLanes) store_some(c[first + m] + column + kLanes, sums[m][1], part - kLanes);
        }
      });
    }
  }

  static void grad_product(const GradArgs<T>& args, const Run& run, Span rows) {
    Factors a[kLongestRun];
    R* c[kLongestRun];
    const T* b[kTallestBand];
    const int64_t depth = rows.end - rows.begin;
    for (int64_t e = 0; e < run.count; ++e) {
      convert<S>(args.dy + run.examples[e] * args.shape.height + (rows.begin - run.top), a[e], depth);
      c[e] = args.dx + run.examples[e] * args.shape.width + args.columns.begin;
    }
    const T* corner = args.w + rows.begin * args.shape.stride + run.left + args.columns.begin;
    for (int64_t k = 0; k < depth; ++k) b[k] = corner + k * args.shape.stride;
    product(c, a, b, run.count, depth, args.columns.end - args.columns.begin);
  }

  static void grad(const GradArgs<T>& shared, const Band& band) {
    const GradArgs<T> args = shared;
    for (int64_t i = 0; i < band.count; ++i) {
      const Run& run = *band.runs[i];
      if (run.count > 1) grad_product(shared, run, overlap(run, args.shape.height, band.rows));
    }
    const int64_t stride = args.shape.stride, width = args.columns.end - args.columns.begin;
    const T* weights = args.w + band.rows.begin * stride + args.columns.begin;
    const auto add_terms = [&](const Run& run, int64_t row, int64_t count, const Ahead<T>& ahead) ONNXDROP_INLINE {
      R* dx = args.dx + *run.examples * args.shape.width + args.columns.begin;
      const T* dy = args.dy + *run.examples * args.shape.height + (row - run.top);
      in_powers_of_two<kStrip>(count, [&](int64_t first, auto size) ONNXDROP_INLINE {
        constexpr int kRows = decltype(size)::value;
        const T* w = weights + (row + first - band.rows.begin) * stride + run.left;
        Vector factors[kRows];
        ONNXDROP_UNROLL
        for (int r = 0; r < kRows; ++r) factors[r] = S::splat(S::widen(dy[first + r]));
        sweep<S>(width, [&](int64_t i, auto... lanes) ONNXDROP_INLINE {
          if (first == 0) ahead.keep_pace(i);
          Vector sum = S::load(dx + i, lanes...);
          ONNXDROP_UNROLL
          for (int r = 0; r < kRows; ++r) sum = S::multiply_add(factors[r], S::load(w + r * stride + i, lanes...), sum);
          S::store(dx + i, sum, lanes...);
        });
      });
    };
    for_each_piece(band, {args.shape.height, width, stride}, weights, 0, add_terms);
  }

  static void grad_in_turn(const WindowCall& call, Span examples) {
    const Windows windows = call.windows;
    const auto corner = [&](int64_t n) {
      return static_cast<const T*>(call.w) + windows.top[n] * windows.columns + windows.left[n];
    };
    for (int64_t n = examples.begin; n < examples.end; ++n) {
      const T *w = corner(n), *next = corner(min(n + 1, examples.end - 1));
      const T* dy = static_cast<const T*>(call.dy) + n * windows.height;
      T* dx = static_cast<T*>(call.result) + n * windows.width;
      for (int64_t column = 0; column < windows.width; column += kPanel) {
        const int64_t part = min(kPanel, windows.width - column);
        Vector sums[2] = {S::splat(0), S::splat(0)};
        for (int64_t row = 0; row < windows.height; ++row) {
          const int64_t offset = row * windows.columns + column;
          S::prefetch(next + offset);
          if (kPanel > kInLine<T>) S::prefetch(next + offset + part / 2);
          S::prefetch(next + offset + part - 1);
          Vector weights[2];
          load_pair(w + offset, part, weights);
          const Vector factor = S::splat(S::widen(dy[row]));
          for (int v = 0; v < 2; ++v) sums[v] = S::multiply_add(factor, weights[v], sums[v]);
        }
        store_some(dx + column, sums[0], part);
        if (part > kLanes) store_some(dx + column + kLanes, sums[1], part - kLanes);
      }
    }
  }

  // `w` is the first of the run's weights in `rows`.
  static void accumulate_product(const AccumulateArgs<T>& args, const Run& run, Span rows, R* w) {
    Factors a[kTallestBand];
    R* c[kTallestBand];
    const T* b[kLongestRun];
    const int64_t count = rows.end - rows.begin;
    for (int64_t e = 0; e < run.count; ++e) {
      const T* dy = args.dy + run.examples[e] * args.shape.height + (rows.begin - run.top);
      for (int64_t r = 0; r < count; ++r) a[r][e] = args.scale * S::widen(dy[r]);
      b[e] = args.x + run.examples[e] * args.shape.width;
    }
    for (int64_t r = 0; r < count; ++r) c[r] = w + r * args.shape.stride;
    product(c, a, b, count, run.count, args.shape.width);
  }

  static void accumulate(const AccumulateArgs<T>& shared, const Band& band) {
    const AccumulateArgs<T> args = shared;
    const int64_t stride = args.shape.stride, width = args.shape.width, height = args.shape.height;
    const auto weights_at = [&](const Run& run, int64_t row) {
      return args.w + (row - band.rows.begin) * stride + (run.left - args.first_column);
    };
    for (int64_t i = 0; i < band.count; ++i) {
      const Run& run = *band.runs[i];
      const Span rows = overlap(run, height, band.rows);
      R* b = args.b + (rows.begin - band.rows.begin);
      for (int64_t e = 0; e < run.count; ++e) {
        const T* dy = args.dy + run.examples[e] * height + (rows.begin - run.top);
        sweep<S>(rows.end - rows.begin, [&](int64_t r, auto... lanes) {
          const Vector steps = S::multiply(S::splat(args.scale), S::load(dy + r, lanes...));
          S::store(b + r, S::add(S::load(b + r, lanes...), steps), lanes...);
        });
      }
      if (run.count > 1) accumulate_product(shared, run, rows, weights_at(run, rows.begin));
    }
    const auto update = [&](const Run& run, int64_t row, int64_t count, const Ahead<R>& ahead) ONNXDROP_INLINE {
      const T *x = args.x + *run.examples * width, *dy = args.dy + *run.examples * height + (row - run.top);
      in_powers_of_two<4>(count, [&](int64_t first, auto size) ONNXDROP_INLINE {
        constexpr int kRows = decltype(size)::value;
        R* w = weights_at(run, row + first);
        Vector steps[kRows];
        ONNXDROP_UNROLL
        for (int r = 0; r < kRows; ++r) steps[r] = S::splat(args.scale * S::widen(dy[first + r]));
        sweep<S>(width, [&](int64_t i, auto... lanes) ONNXDROP_INLINE {
          if (first == 0) ahead.keep_pace(i);
          // Loads first: where rows are a multiple of 4096 bytes apart, a load waits for the store to the row above.
          const Vector inputs = S::load(x + i, lanes...);
          Vector sums[kRows];
          ONNXDROP_UNROLL
          for (int r = 0; r < kRows; ++r)
            sums[r] = S::multiply_add(steps[r], inputs, S::load(w + r * stride + i, lanes...));
          ONNXDROP_UNROLL
          for (int r = 0; r < kRows; ++r) S::store(w + r * stride + i, sums[r], lanes...);
        });
      });
    };
    for_each_piece(band, args.shape, args.w, args.first_column, update);
  }
};

}  // namespace
}  // namespace onnxdrop::cpu
