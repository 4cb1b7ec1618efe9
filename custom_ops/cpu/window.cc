// Shares the WindowSparse operators among threads. Each element of a result has one owner, so nothing is locked.
#include "cpu/window.h"

#include <algorithm>
#include <memory>

#include "cpu/instruction_set.h"
#include "cpu/tasks.h"
#include "cpu/window_plan.h"

namespace onnxdrop::cpu {
namespace {

// Multiply-adds that are worth handing to another thread: about 10 microseconds.
constexpr int64_t kGrain = 1 << 16;
// The examples of one band that make a part of the forward pass. A larger part shares more weights.
constexpr int64_t kLeastInPart = 128, kMostInPart = 1024;
// Splitting a window's columns any finer gives rows too short to stream.
constexpr int64_t kLeastColumns = 128;
// A narrower window spends its time on sums across lanes, which the transposed forward pass of AVX2 avoids.
[[maybe_unused]] constexpr int64_t kLeastForWideDots = 96;
constexpr int64_t kLargestSmall = 48;
constexpr int64_t kCopyBytes = 1 << 20;

// The choice depends on no other size than the width, so that no example's result depends on the rest of its batch.
template <class T>
BandKernels<T> band_kernels([[maybe_unused]] int64_t width) {
#ifdef ONNXDROP_X86
  if constexpr (!std::is_same_v<T, double>) {
    if (instruction_set() == InstructionSet::kAvx512) {
      BandKernels<T> kernels = avx512_band_kernels<T>();
      if (width < kLeastForWideDots) kernels.forward = avx2_band_kernels<T>().forward;
      return kernels;
    }
  }
  if (instruction_set() != InstructionSet::kPortable) return avx2_band_kernels<T>();
#endif
  return portable_band_kernels<T>();
}

double grains(const Windows& windows) {
  return static_cast<double>(windows.batch) * windows.height * windows.width / kGrain;
}

template <class Body>
void for_each_band(const Executor& executor, const Windows& windows, const std::vector<Band>& bands, Body body) {
  const auto size = static_cast<int64_t>(bands.size());
  const int64_t tasks = std::min(size, task_count(grains(windows), 16));
  run_tasks(executor, tasks, [&](int64_t task) {
    const Span mine = share(size, tasks, task);
    for (int64_t i = mine.begin; i < mine.end; ++i) body(bands[i]);
  });
}

template <class T>
void forward(const WindowCall& call, const Executor& executor) {
  const Windows& windows = call.windows;
  const Runs runs(windows);
  const Bands bands(windows, runs.data(), runs.size());
  // A dense output layer has few bands and many examples, so bands are split by example too.
  const int64_t in_part = std::clamp(windows.batch / task_count(grains(windows), 2), kLeastInPart, kMostInPart);
  std::vector<Band> parts;
  parts.reserve(bands.all().size());
  for (const Band& band : bands.all()) {
    for (int64_t first = 0, last = 0; first < band.count; first = last) {
      for (int64_t examples = 0; last < band.count && examples < in_part;) examples += band.runs[last++]->count;
      parts.push_back({band.rows, band.runs + first, last - first});
    }
  }
  const ForwardArgs<T> args{{windows.height, windows.width, windows.columns},
                            static_cast<const T*>(call.x),
                            static_cast<const T*>(call.w),
                            static_cast<const T*>(call.b),
                            static_cast<T*>(call.result)};
  const BandKernels<T> kernels = band_kernels<T>(windows.width);
  for_each_band(executor, windows, parts, [&](const Band& part) { kernels.forward(args, part); });
}

// Small windows that seldom overlap have no reads to share, so sorting them into bands would only cost time.
bool are_small_and_apart(const Windows& windows) {
  const double covered = static_cast<double>(windows.batch) * windows.height * windows.width;
  return windows.width <= kLargestSmall && windows.height <= kLargestSmall &&
         4 * covered <= static_cast<double>(windows.rows) * windows.columns;
}

template <class T>
void grad_in_turn(const WindowCall& call, const Executor& executor) {
  const int64_t batch = call.windows.batch, tasks = std::min(batch, task_count(grains(call.windows), 2));
  const BandKernels<T> kernels = band_kernels<T>(call.windows.width);
  executor.parallel_for(tasks, [&](int64_t task) { kernels.grad_in_turn(call, share(batch, tasks, task)); });
}

// An example's dX sums over every band that it reaches. So a task takes examples that lie side by side, and goes down
// the matrix with them. With too few examples, it takes only some of their columns.
template <class T>
void grad(const WindowCall& call, const Executor& executor) {
  const Windows& windows = call.windows;
  if (are_small_and_apart(windows)) return grad_in_turn<T>(call, executor);
  const Runs runs(windows);
  const int64_t tasks = task_count(grains(windows), 2), groups = std::min(tasks, runs.size());
  const int64_t slices = std::clamp<int64_t>(windows.width / kLeastColumns, 1, tasks / groups);

  constexpr bool kWidened = !std::is_same_v<T, Real<T>>;
  const std::unique_ptr<Real<T>[]> widened(kWidened ? new Real<T>[windows.batch * windows.width] : nullptr);
  Real<T>* sums = kWidened ? widened.get() : static_cast<Real<T>*>(call.result);
  const BandKernels<T> kernels = band_kernels<T>(windows.width);
  run_tasks(executor, groups * slices, [&](int64_t task) {
    const Span group = share(runs.size(), groups, task / slices), columns = share(windows.width, slices, task % slices);
    const int64_t size = columns.end - columns.begin;
    const auto for_each_row = [&](auto visit) {
      for (const Run* run = runs.data() + group.begin; run < runs.data() + group.end; ++run) {
        for (int64_t e = 0; e < run->count; ++e) visit(run->examples[e] * windows.width + columns.begin);
      }
    };
    for_each_row([&](int64_t offset) { std::fill_n(sums + offset, size, Real<T>{0}); });
    const GradArgs<T> args{{windows.height, windows.width, windows.columns},
                           columns,
                           static_cast<const T*>(call.dy),
                           static_cast<const T*>(call.w),
                           sums};
    const Bands bands(windows, runs.data() + group.begin, group.end - group.begin);
    for (const Band& band : bands.all()) kernels.grad(args, band);
    if (kWidened)
      for_each_row([&](int64_t offset) { kernels.narrow(sums + offset, static_cast<T*>(call.result) + offset, size); });
  });
}

// Calls visit(row, columns) so that each weight in the band's windows, and no other, comes up once.
template <class Visit>
void for_each_covered(const Windows& windows, const Band& band, Visit visit) {
  int64_t done[kTallestBand] = {};
  for (int64_t i = 0; i < band.count; ++i) {
    const Run& run = *band.runs[i];
    const int64_t right = run.left + windows.width, bottom = std::min(run.top + windows.height, band.rows.end);
    for (int64_t row = std::max(run.top, band.rows.begin) - band.rows.begin; row < bottom - band.rows.begin; ++row) {
      if (done[row] < right) visit(row, Span{std::max(done[row], run.left), right});
      done[row] = right;
    }
  }
}

// Updates float16 weights through a float32 copy, so that each is rounded once however many windows hold it.
// `w` and `b` begin at the band's first row.
void accumulate_widened(const BandKernels<Float16>& kernels, AccumulateArgs<Float16> args, const Windows& windows,
                        const Band& band, Float16* w, Float16* b) {
  const int64_t height = band.rows.end - band.rows.begin;
  float biases[kTallestBand];
  kernels.widen(b, args.b = biases, height);
  std::vector<float> copy;
  for (int64_t first = 0, last; first < band.count; first = last) {
    // One copy holds a chain of windows whose columns overlap.
    for (last = first + 1; last < band.count && band.runs[last]->left < band.runs[last - 1]->left + windows.width;)
      ++last;
    const Band chain{band.rows, band.runs + first, last - first};
    args.first_column = band.runs[first]->left;
    args.shape.stride = band.runs[last - 1]->left + windows.width - args.first_column;
    copy.resize(std::max<size_t>(copy.size(), height * args.shape.stride));
    args.w = copy.data();
    const auto copied = [&](int64_t row, Span columns) {
      return args.w + row * args.shape.stride + (columns.begin - args.first_column);
    };
    for_each_covered(windows, chain, [&](int64_t row, Span columns) {
      kernels.widen(w + row * windows.columns + columns.begin, copied(row, columns), columns.end - columns.begin);
    });
    kernels.accumulate(args, chain);
    for_each_covered(windows, chain, [&](int64_t row, Span columns) {
      kernels.narrow(copied(row, columns), w + row * windows.columns + columns.begin, columns.end - columns.begin);
    });
  }
  for (int64_t i = 0; i < band.count; ++i) {
    const int64_t top = band.runs[i]->top - band.rows.begin, begin = std::max<int64_t>(top, 0);
    kernels.narrow(biases + begin, b + begin, std::min(top + windows.height, height) - begin);
  }
}

void copy_unless_same(const void* from, void* to, int64_t bytes, const Executor& executor) {
  if (from == to) return;
  executor.parallel_for(ceil_div(bytes, kCopyBytes), [=](int64_t index) {
    const int64_t offset = index * kCopyBytes;
    memcpy(static_cast<char*>(to) + offset, static_cast<const char*>(from) + offset,
           std::min(kCopyBytes, bytes - offset));
  });
}

// One thread updates a whole band, in an order that the starts fix, so overlapping windows give one result.
template <class T>
void accumulate(const WindowCall& call, const Executor& executor) {
  const Windows& windows = call.windows;
  const Runs runs(windows);
  const Bands bands(windows, runs.data(), runs.size());
  const AccumulateArgs<T> common{{windows.height, windows.width, windows.columns},
                                 static_cast<const T*>(call.x),
                                 static_cast<const T*>(call.dy),
                                 read_scale<T>(call),
                                 nullptr,
                                 nullptr,
                                 0};
  copy_unless_same(call.w, call.result, windows.rows * windows.columns * sizeof(T), executor);
  copy_unless_same(call.b, call.new_b, windows.rows * sizeof(T), executor);
  const BandKernels<T> kernels = band_kernels<T>(windows.width);
  for_each_band(executor, windows, bands.all(), [&](const Band& band) {
    T *w = static_cast<T*>(call.result) + band.rows.begin * windows.columns,
      *b = static_cast<T*>(call.new_b) + band.rows.begin;
    if constexpr (std::is_same_v<T, Float16>) {
      accumulate_widened(kernels, common, windows, band, w, b);
    } else {
      AccumulateArgs<T> args = common;
      args.w = w;
      args.b = b;
      kernels.accumulate(args, band);
    }
  });
}

}  // namespace

const WindowKernels& window_kernels() {
  static constexpr WindowKernels kKernels{
      [](const WindowCall& call, const Executor& executor) {
        with_window_type(call.dtype, [&](auto type) { forward<decltype(type)>(call, executor); });
      },
      [](const WindowCall& call, const Executor& executor) {
        with_window_type(call.dtype, [&](auto type) { grad<decltype(type)>(call, executor); });
      },
      [](const WindowCall& call, const Executor& executor) {
        with_window_type(call.dtype, [&](auto type) { accumulate<decltype(type)>(call, executor); });
      },
  };
  return kKernels;
}

}  // namespace onnxdrop::cpu
