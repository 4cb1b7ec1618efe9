// The reducer. Each operator first has a thread for each class of each place, and then a second launch for what
// belongs to a whole place. Every sum has one owner, so there are no atomics and no scratch memory.
#include "core/reducer_steps.h"
#include "cuda/device.cuh"
#include "cuda/divisor.cuh"
#include "cuda/launch.h"
#include "cuda/reducer.h"

namespace onnxdrop::cuda {
namespace {

// The samples that are read before their terms are added: in a thread's registers, and in a block's shared memory.
constexpr int kThreadRound = 4, kBlockRound = 32;

template <class R>
struct Numbers {
  using Real = R;
  using Vector = R;
  static constexpr double kLowestExponent = sizeof(R) == sizeof(double) ? -750 : -110;

  ONNXDROP_HD static R splat(double value) { return static_cast<R>(value); }
  ONNXDROP_HD static R select(bool choice, R yes, R no) { return choice ? yes : no; }
  ONNXDROP_HD static R at_least(R x, R low) { return low > x ? low : x; }
  ONNXDROP_HD static R at_most(R x, R high) { return high < x ? high : x; }
  ONNXDROP_HD static R multiply_add(R a, R b, R c) { return ::fma(a, b, c); }
  ONNXDROP_HD static R abs(R x) { return ::fabs(x); }
  ONNXDROP_HD static R sqrt(R x) { return ::sqrt(x); }
  ONNXDROP_HD static R acos(R x) { return ::acos(x); }
  ONNXDROP_HD static R exp(R x) { return ::exp(x); }
  ONNXDROP_HD static R log(R x) { return ::log(x); }
  ONNXDROP_HD static R log1p(R x) { return ::log1p(x); }
};

using Steps = ReducerSteps<Numbers<double>>;
using Index = Divisor<uint64_t>;

// The sums of one class at one place.
struct Sums {
  const double* old;  // null for zeros
  double* fresh;
  int64_t places;

  // `done` samples of this call are in the new sums already.
  __device__ Sums(const AccumulateCall& call, int64_t group, int64_t index, int64_t place, int64_t done)
      : places(call.reduction.places) {
    const int64_t offset = call.reduction.in_sums(group, index, place);
    fresh = call.new_sums + offset;
    old = done > 0 ? fresh : call.sums ? call.sums + offset : nullptr;
  }
  __device__ double read(int64_t plane) const { return old ? old[plane * places] : 0; }
  __device__ void write(int64_t plane, double value) const { fresh[plane * places] = value; }
};

// The sum of one class's terms, and of their squares.
struct TermSums {
  double sum, squares;

  __device__ TermSums(const Reduction& r, const Sums& sums)
      : sum(sums.read(r.terms())), squares(r.has_squares ? sums.read(r.squares()) : 0) {}
  __device__ void add(double term) {
    sum += term;
    squares = fma(term, term, squares);
  }
  __device__ void write(const Reduction& r, const Sums& sums) const {
    sums.write(r.terms(), sum);
    if (r.has_squares) sums.write(r.squares(), squares);
  }
};

// The moments, and the other sums of an independent reading. Neighbouring threads read neighbouring values.
template <class T>
__global__ void __launch_bounds__(kMaxThreads, 1) add_separately(AccumulateCall call, Index places, Index classes) {
  const Reduction& r = call.reduction;
  for (int64_t element = first_thread(); element < r.sample_size(); element += thread_count()) {
    uint64_t group = element;
    const int64_t place = places.peel(group), index = classes.peel(group);
    const T* x = static_cast<const T*>(call.x);
    const auto sample = [&](int64_t s) -> double { return widen(x[s * r.sample_size() + element]); };
    const Sums sums(call, group, index, place, 0);
    Steps::Moments moments{sums.read(r.shift()), sums.read(r.first()), sums.read(r.second())};
    if (call.samples > 0 && Sums(call, group, 0, place, 0).read(0) == 0) moments.shift = sample(0);

    if (r.is_independent()) {
      TermSums probs(r, sums);
      double entropy = sums.read(r.scores());
      ONNXDROP_ROLLED
      for (int64_t s = 0; s < call.samples; ++s) {
        const double value = sample(s);
        const Steps::Scored read = Steps::read_independent(r.reading, call.checked, value);
        moments.add(value);
        probs.add(read.value);
        entropy += read.score;
      }
      probs.write(r, sums);
      sums.write(r.scores(), entropy);
    } else {
      for (int64_t s = 0; s < call.samples; ++s) moments.add(sample(s));
    }
    sums.write(r.shift(), moments.shift);
    sums.write(r.first(), moments.first);
    sums.write(r.second(), moments.second);
  }
}

// Once add_separately no longer needs the old count.
__device__ void add_count(const AccumulateCall& call, int64_t group, int64_t place) {
  const Sums sums(call, group, 0, place, 0);
  sums.write(0, sums.read(0) + static_cast<double>(call.samples));
}

__global__ void __launch_bounds__(kMaxThreads) add_counts(AccumulateCall call, Index places) {
  for (int64_t at = first_thread(); at < call.reduction.groups * call.reduction.places; at += thread_count()) {
    uint64_t group = at;
    const int64_t place = places.peel(group);
    add_count(call, group, place);
  }
}

// The classes of one place, in every sample. Terms are computed in R.
template <class T, class R>
struct Column {
  using Narrow = ReducerSteps<Numbers<R>>;
  const AccumulateCall& call;
  int64_t group, place;

  __device__ R value(int64_t sample, int64_t index) const {
    const Reduction& r = call.reduction;
    return widen(static_cast<const T*>(call.x)[sample * r.sample_size() + r.in_sample(group, index, place)]);
  }
  __device__ R term(int64_t sample, int64_t index, R top, typename Narrow::Totals& totals) const {
    const R x = value(sample, index);
    const Reading reading = call.reduction.reading;
    return Narrow::read_joint(reading, reading == Reading::kLogits ? Narrow::gap(x, top) : x, totals);
  }
  // There is no room to keep the terms, so they are computed a second time.
  __device__ R term(int64_t sample, int64_t index, R top) const {
    typename Narrow::Totals unused{};
    return term(sample, index, top, unused);
  }

  // These two look at every `step`th class from `first`.
  __device__ R top(int64_t sample, int first, int step) const {
    R largest = -Narrow::infinity();
    if (call.reduction.reading != Reading::kLogits) return largest;
    for (int64_t c = first; c < call.reduction.classes; c += step)
      largest = Numbers<R>::at_least(largest, value(sample, c));
    return largest;
  }
  __device__ Steps::Totals totals(int64_t sample, int first, int step, R largest) const {
    typename Narrow::Totals sums{};
    ONNXDROP_ROLLED
    for (int64_t c = first; c < call.reduction.classes; c += step) term(sample, c, largest, sums);
    return {sums.a, sums.b, sums.c};
  }
};

// A joint reading with several places: a thread for each. The first round runs even with no samples, to copy the sums.
template <class T, class R>
__global__ void __launch_bounds__(kMaxThreads, 1) add_places(AccumulateCall call, Index places) {
  const Reduction& r = call.reduction;
  for (int64_t at = first_thread(); at < r.groups * r.places; at += thread_count()) {
    uint64_t group = at;
    const int64_t place = places.peel(group);
    const Column<T, R> column{call, static_cast<int64_t>(group), place};
    const Sums whole(call, group, 0, place, 0);
    double score = whole.read(r.scores());
    ONNXDROP_ROLLED
    for (int64_t done = 0; done == 0 || done < call.samples; done += kThreadRound) {
      R tops[kThreadRound] = {};
      double scales[kThreadRound] = {};
      ONNXDROP_UNROLLED
      for (int s = 0; s < kThreadRound; ++s) {
        if (done + s >= call.samples) continue;
        tops[s] = column.top(done + s, 0, 1);
        const Steps::Scored read = Steps::finish_joint(r.reading, call.checked, column.totals(done + s, 0, 1, tops[s]));
        scales[s] = read.value;
        score += read.score;
      }
      ONNXDROP_ROLLED
      for (int64_t c = 0; c < r.classes; ++c) {
        const Sums sums(call, group, c, place, done);
        TermSums terms(r, sums);
        ONNXDROP_UNROLLED
        for (int s = 0; s < kThreadRound; ++s) {
          if (done + s < call.samples) terms.add(column.term(done + s, c, tops[s]) * scales[s]);
        }
        terms.write(r, sums);
      }
    }
    whole.write(r.scores(), score);
    add_count(call, group, place);
  }
}

__device__ double warp_largest(double value) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = Numbers<double>::at_least(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

__device__ double warp_sum(double value) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// A joint reading with one place: a block for each group. Each warp reads a sample, with its lanes along the classes.
// Then the whole block lies along the classes, and adds the samples in their order.
template <class T>
__global__ void __launch_bounds__(kMaxThreads, 1) add_groups(AccumulateCall call) {
  __shared__ double tops[kBlockRound], scales[kBlockRound], scores[kBlockRound];
  const Reduction& r = call.reduction;
  const int lane = threadIdx.x % kWarp;
  for (int64_t group = blockIdx.x; group < r.groups; group += gridDim.x) {
    const Column<T, double> column{call, group, 0};
    for (int64_t done = 0; done == 0 || done < call.samples; done += kBlockRound) {
      const int samples = static_cast<int>(smaller<int64_t>(kBlockRound, call.samples - done));
      for (int s = threadIdx.x / kWarp; s < samples; s += blockDim.x / kWarp) {
        const double top = warp_largest(column.top(done + s, lane, kWarp));
        const Steps::Totals mine = column.totals(done + s, lane, kWarp, top);
        const Steps::Totals totals{warp_sum(mine.a), warp_sum(mine.b), warp_sum(mine.c)};
        if (lane > 0) continue;
        const Steps::Scored read = Steps::finish_joint(r.reading, call.checked, totals);
        tops[s] = top, scales[s] = read.value, scores[s] = read.score;
      }
      __syncthreads();
      for (int64_t c = threadIdx.x; c < r.classes; c += blockDim.x) {
        const Sums sums(call, group, c, 0, done);
        TermSums terms(r, sums);
        ONNXDROP_ROLLED
        for (int s = 0; s < samples; ++s) terms.add(column.term(done + s, c, tops[s]) * scales[s]);
        terms.write(r, sums);
      }
      if (threadIdx.x == 0) {
        const Sums whole(call, group, 0, 0, done);
        double score = whole.read(r.scores());
        for (int s = 0; s < samples; ++s) score += scores[s];
        whole.write(r.scores(), score);
      }
      __syncthreads();
    }
    if (threadIdx.x == 0) add_count(call, group, 0);
  }
}

// The sums of one class at one place, and where its statistics go.
template <bool kWrites>
struct At {
  const double* sums;
  int64_t places, offset;

  ONNXDROP_HD double sum(int64_t plane) const { return sums[plane * places]; }
  ONNXDROP_HD void write([[maybe_unused]] double* output, [[maybe_unused]] double value) const {
    if constexpr (kWrites) output[offset] = value;
  }
};

__global__ void __launch_bounds__(kMaxThreads, 1) describe_classes(StatisticsCall call, Index places, Index classes) {
  const Reduction& r = call.reduction;
  for (int64_t element = first_thread(); element < r.sample_size(); element += thread_count()) {
    uint64_t group = element;
    const int64_t place = places.peel(group), index = classes.peel(group);
    const At<true> at{call.sums + r.in_sums(group, index, place), r.places, element};
    Steps::Totals unused{};
    Steps::describe_class(call, at, Steps::count(call.sums[r.in_sums(group, 0, place)]), unused);
  }
}

// A joint reading: kLanes threads for each place, which is a warp where there is only one.
template <int kLanes>
__global__ void __launch_bounds__(kMaxThreads, 1) describe_places(StatisticsCall call, Index places) {
  const Reduction& r = call.reduction;
  const int lane = threadIdx.x % kLanes;
  for (int64_t at = first_thread() / kLanes; at < r.groups * r.places; at += thread_count() / kLanes) {
    uint64_t group = at;
    const int64_t place = places.peel(group);
    const double* sums = call.sums + r.in_sums(group, 0, place);
    const Steps::Count count = Steps::count(*sums);
    Steps::Totals totals{};
    ONNXDROP_ROLLED
    for (int64_t c = lane; c < r.classes; c += kLanes) {
      Steps::describe_class(call, At<false>{sums + c * r.places, r.places, 0}, count, totals);
    }
    if constexpr (kLanes > 1) totals = {warp_sum(totals.a), warp_sum(totals.b), 0};
    if (lane == 0) Steps::describe_place(call, At<true>{sums, r.places, at}, totals);
  }
}

void accumulate(const AccumulateCall& call, const Executor& executor) {
  const Reduction& r = call.reduction;
  const Index places(r.places);
  const uint64_t blocks = blocks_for(r.groups * r.places);
  with_float_type(call.dtype, [&](auto type) {
    using T = decltype(type);
    launch(add_separately<T>, blocks_for(r.sample_size()), executor.stream, call, places,
           Index(std::max<int64_t>(r.classes, 1)));
    if (!r.is_joint()) {
      launch(add_counts, blocks, executor.stream, call, places);
    } else if (r.places == 1) {
      launch(add_groups<T>, r.groups, executor.stream, call);
    } else {
      const auto kernel = r.allows_float32(call.dtype) ? add_places<T, Real<T>> : add_places<T, double>;
      launch(kernel, blocks, executor.stream, call, places);
    }
  });
}

void statistics(const StatisticsCall& call, const Executor& executor) {
  const Reduction& r = call.reduction;
  const Index places(r.places);
  launch(describe_classes, blocks_for(r.sample_size()), executor.stream, call, places,
         Index(std::max<int64_t>(r.classes, 1)));
  if (!r.is_joint()) return;
  if (r.places == 1) {
    launch(describe_places<kWarp>, blocks_for(r.groups * kWarp), executor.stream, call, places);
  } else {
    launch(describe_places<1>, blocks_for(r.groups * r.places), executor.stream, call, places);
  }
}

}  // namespace

const ReducerKernels& reducer_kernels() {
  static constexpr ReducerKernels kKernels{accumulate, statistics};
  return kKernels;
}

}  // namespace onnxdrop::cuda
