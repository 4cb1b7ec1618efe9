// What each instruction set provides for WindowSparse: single-threaded work on one band of the weights' rows.
#pragma once

#include "core/window.h"
#include "cpu/span.h"

namespace onnxdrop::cpu {

// One example alone, or several that have the same window and are computed as a matrix product.
struct Run {
  int64_t top, left;
  const int64_t* examples;
  int64_t count;
};
constexpr int64_t kLongestRun = 48;
constexpr int64_t kTallestBand = 64;

// Consecutive rows of the weights, and runs whose windows reach them, from left to right.
struct Band {
  Span rows;
  const Run* const* runs;
  int64_t count;
};

struct WindowShape {
  int64_t height, width;
  // Elements from one row of the weights to the next.
  int64_t stride;
};

template <class T>
struct ForwardArgs {
  WindowShape shape;
  const T *x, *w, *b;
  T* y;
};

template <class T>
struct GradArgs {
  WindowShape shape;
  // The part of each window's width to work on.
  Span columns;
  const T *dy, *w;
  Real<T>* dx;
};

template <class T>
struct AccumulateArgs {
  WindowShape shape;
  const T *x, *dy;
  Real<T> scale;
  // Both begin at the band's first row, and w at this column.
  Real<T>*w, *b;
  int64_t first_column;
};

// The terms of Y and dX are added in one order, whatever the bands and runs. So neither depends on the rest of the
// batch.
template <class T>
struct BandKernels {
  // Writes the elements of Y that belong to the band's rows.
  void (*forward)(const ForwardArgs<T>& args, const Band& band);
  // Adds the terms of the band's rows to dX.
  void (*grad)(const GradArgs<T>& args, const Band& band);
  // Writes all of dX for some examples, one after another, with no bands.
  void (*grad_in_turn)(const WindowCall& call, Span examples);
  void (*accumulate)(const AccumulateArgs<T>& args, const Band& band);
  void (*widen)(const T* from, Real<T>* to, int64_t count);
  void (*narrow)(const Real<T>* from, T* to, int64_t count);
};

// Each exists for float, double and Float16.
template <class T>
BandKernels<T> portable_band_kernels();
template <class T>
BandKernels<T> avx2_band_kernels();
// Only for float and Float16.
template <class T>
BandKernels<T> avx512_band_kernels();

}  // namespace onnxdrop::cpu
