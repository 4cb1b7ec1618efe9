// The WindowSparse operators, one launch each. Kernels read the starts themselves: an example whose window does not fit
// gets a row of NaN, and an update skips it. Every result has one owner, so there are no atomics and no scratch memory.
#include "cuda/device.cuh"
#include "cuda/divisor.cuh"
#include "cuda/launch.h"
#include "cuda/window.h"

namespace onnxdrop::cuda {
namespace {

// The outputs that one warp of the forward pass computes.
constexpr int kDotRows = 8;
// An update's tile has this many rows, and a column for each lane.
constexpr int kTileRows = 16;

template <class T>
__device__ T not_a_number() {
  return narrow<T>(bit_cast<float>(0x7FC00000u));
}

__device__ float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
__device__ double multiply_add(double a, double b, double c) { return fma(a, b, c); }

// Sums each of the kDotRows values over the warp, and gives lane i the total of row i / (kWarp / kDotRows).
// Each exchange halves the rows that a lane holds: 9 shuffles, where one sum at a time takes 40.
template <class R>
__device__ R warp_totals(R (&sums)[kDotRows], int lane) {
  ONNXDROP_UNROLLED
  for (int step = 1; step <= 5; ++step) {
    const int distance = kWarp >> step, kept = kDotRows >> step;
    if (kept == 0) sums[0] += __shfl_xor_sync(kAllLanes, sums[0], distance);
    const bool upper = lane & distance;
    ONNXDROP_UNROLLED
    for (int r = 0; r < kDotRows / 2; ++r) {
      if (r >= kept) continue;
      const R mine = upper ? sums[kept + r] : sums[r], given = upper ? sums[r] : sums[kept + r];
      sums[r] = mine + __shfl_xor_sync(kAllLanes, given, distance);
    }
  }
  return sums[0];
}

// A warp for each kDotRows outputs of each example. Its lanes lie along a row of the weights.
template <class T>
__global__ void __launch_bounds__(kMaxThreads) window_forward(WindowCall call, Divisor<uint64_t> strips) {
  const Windows& windows = call.windows;
  const int lane = threadIdx.x % kWarp;
  const int64_t warps = windows.batch * strips.value();
  for (int64_t warp = first_thread() / kWarp; warp < warps; warp += thread_count() / kWarp) {
    uint64_t n = warp;
    const int64_t first = strips.peel(n) * kDotRows, top = windows.top[n], left = windows.left[n];
    const int count = static_cast<int>(smaller<int64_t>(kDotRows, windows.height - first));
    T* y = static_cast<T*>(call.result) + n * windows.height + first;
    if (!windows.fits(top, left)) {
      if (lane < count) y[lane] = not_a_number<T>();
      continue;
    }
    const T* x = static_cast<const T*>(call.x) + n * windows.width;
    const T* w = static_cast<const T*>(call.w) + (top + first) * windows.columns + left;
    Real<T> sums[kDotRows] = {};
    ONNXDROP_ROLLED
    for (int64_t i = lane; i < windows.width; i += kWarp) {
      const Real<T> input = widen(x[i]);
      ONNXDROP_UNROLLED
      for (int r = 0; r < kDotRows; ++r) {
        // Rows past `count` repeat the last one, so that no branch stands between the loads.
        sums[r] = multiply_add(widen(w[smaller(r, count - 1) * windows.columns + i]), input, sums[r]);
      }
    }
    const Real<T> total = warp_totals(sums, lane);
    constexpr int kCopies = kWarp / kDotRows;
    if (const int r = lane / kCopies; lane % kCopies == 0 && r < count) {
      y[r] = narrow<T>(total + widen(static_cast<const T*>(call.b)[top + first + r]));
    }
  }
}

// A thread for each element of dX. Neighbours read neighbouring weights.
template <class T>
__global__ void __launch_bounds__(kMaxThreads) window_grad(WindowCall call, Divisor<uint64_t> width) {
  const Windows& windows = call.windows;
  T* dx = static_cast<T*>(call.result);
  for (int64_t element = first_thread(); element < windows.batch * windows.width; element += thread_count()) {
    uint64_t n = element;
    const int64_t i = width.peel(n), top = windows.top[n], left = windows.left[n];
    if (!windows.fits(top, left)) {
      dx[element] = not_a_number<T>();
      continue;
    }
    const T* dy = static_cast<const T*>(call.dy) + n * windows.height;
    const T* w = static_cast<const T*>(call.w);
    Real<T> sum = 0;
    for (int64_t j = 0, at = top * windows.columns + left + i; j < windows.height; ++j, at += windows.columns) {
      sum = multiply_add(widen(dy[j]), widen(w[at]), sum);
    }
    dx[element] = narrow<T>(sum);
  }
}

// A warp for each tile of the weights. It looks through the starts 32 at a time, sums the examples that reach its tile
// in the batch's order, and then adds to the elements that they touched. The last tile of each row of tiles is the
// bias: one column, whose input is 1 for every example.
// Unless told that one block is enough for a multiprocessor, ptxas spills the sums on sm_120.
template <class T>
__global__ void __launch_bounds__(kMaxThreads, 1) window_accumulate(WindowCall call, Divisor<uint64_t> tiles_across) {
  const Windows& windows = call.windows;
  const int lane = threadIdx.x % kWarp;
  const Real<T> scale = read_scale<T>(call);
  const int64_t tiles = ceil_div(windows.rows, kTileRows) * tiles_across.value();
  for (int64_t tile = first_thread() / kWarp; tile < tiles; tile += thread_count() / kWarp) {
    uint64_t tile_row = tile;
    const int64_t first_column = tiles_across.peel(tile_row) * kWarp, first_row = tile_row * kTileRows;
    const bool is_bias = first_column >= windows.columns;
    Real<T> sums[kTileRows] = {};
    unsigned touched = 0;

    ONNXDROP_ROLLED
    for (int64_t first = 0; first < windows.batch; first += kWarp) {
      // The tile's corner, as seen from the corner of this lane's example.
      int64_t down = 0, across = 0;
      bool reaches = false;
      if (first + lane < windows.batch) {
        const int64_t top = windows.top[first + lane], left = windows.left[first + lane];
        if (windows.fits(top, left)) {
          down = first_row - top;
          across = first_column - left;
          reaches =
              down > -kTileRows && down < windows.height && (is_bias || (across > -kWarp && across < windows.width));
        }
      }
      for (unsigned found = __ballot_sync(kAllLanes, reaches); found; found &= found - 1) {
        const int source = __ffs(found) - 1;
        const int64_t n = first + source, j = __shfl_sync(kAllLanes, down, source);
        const int64_t i = __shfl_sync(kAllLanes, across, source) + lane;
        if (is_bias ? lane != 0 : i < 0 || i >= windows.width) continue;
        const Real<T> input = is_bias ? 1 : widen(static_cast<const T*>(call.x)[n * windows.width + i]);
        const int begin = static_cast<int>(j < 0 ? -j : 0),
                  end = static_cast<int>(smaller<int64_t>(kTileRows, windows.height - j));
        const unsigned rows = (1u << end) - (1u << begin);
        touched |= rows;
        ONNXDROP_UNROLLED
        for (int r = 0; r < kTileRows; ++r) {
          if (!(rows >> r & 1)) continue;
          const Real<T> step = scale * widen(static_cast<const T*>(call.dy)[n * windows.height + j + r]);
          sums[r] = multiply_add(step, input, sums[r]);
        }
      }
    }

    T* target = static_cast<T*>(is_bias ? call.new_b : call.result);
    const int64_t stride = is_bias ? 1 : windows.columns,
                  corner = first_row * stride + (is_bias ? 0 : first_column + lane);
    ONNXDROP_UNROLLED
    for (int r = 0; r < kTileRows; ++r) {
      if (touched >> r & 1) target[corner + r * stride] = narrow<T>(widen(target[corner + r * stride]) + sums[r]);
    }
  }
}

void forward(const WindowCall& call, const Executor& executor) {
  const int64_t strips = ceil_div(call.windows.height, kDotRows);
  with_window_type(call.dtype, [&](auto type) {
    launch(window_forward<decltype(type)>, blocks_for(call.windows.batch * strips * kWarp), executor.stream, call,
           Divisor<uint64_t>(strips));
  });
}

void grad(const WindowCall& call, const Executor& executor) {
  with_window_type(call.dtype, [&](auto type) {
    launch(window_grad<decltype(type)>, blocks_for(call.windows.batch * call.windows.width), executor.stream, call,
           Divisor<uint64_t>(call.windows.width));
  });
}

void copy_unless_same(const void* from, void* to, size_t bytes, void* stream) {
  if (from == to || bytes == 0) return;
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, static_cast<cudaStream_t>(stream)),
        "copy the weights");
}

void accumulate(const WindowCall& call, const Executor& executor) {
  const Windows& windows = call.windows;
  with_window_type(call.dtype, [&](auto type) {
    copy_unless_same(call.w, call.result, windows.rows * windows.columns * sizeof type, executor.stream);
    copy_unless_same(call.b, call.new_b, windows.rows * sizeof type, executor.stream);
    if (windows.batch == 0 || windows.height == 0) return;
    const int64_t across = ceil_div(windows.columns, kWarp) + 1, tiles = ceil_div(windows.rows, kTileRows) * across;
    launch(window_accumulate<decltype(type)>, blocks_for(tiles * kWarp), executor.stream, call,
           Divisor<uint64_t>(across));
  });
}

}  // namespace

const WindowKernels& window_kernels() {
  static constexpr WindowKernels kKernels{forward, grad, accumulate};
  return kKernels;
}

}  // namespace onnxdrop::cuda
