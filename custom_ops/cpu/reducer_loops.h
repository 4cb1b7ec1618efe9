// The tile kernels, for the vectors of any instruction set. Internal linkage lets each compile its own.
//
// Samples are first copied into working memory, widened and padded. So only that copy knows their type, and later
// loops meet neither partial vectors of them nor strides that thrash the cache.
#pragma once

#include "core/reducer_steps.h"
#include "cpu/reducer_tiles.h"
#include "cpu/vector_math.h"

#if defined(__GNUC__) && !defined(__SANITIZE_ADDRESS__)
// A function of its own, into which all that it calls is inlined.
#define ONNXDROP_LOOP __attribute__((flatten, noinline)) static
#else
#define ONNXDROP_LOOP static
#endif

namespace onnxdrop::cpu {
namespace {

template <class Doubles, class Floats>
class ReducerLoops {
 public:
  static constexpr TileKernels table() {
    return {add_separately, add_jointly, read_rows, add_rows, describe_places, describe_classes, describe_group};
  }

 private:
  template <class R>
  using Math = VectorMath<std::conditional_t<std::is_same_v<R, double>, Doubles, Floats>>;
  using D = Math<double>;
  using V = typename D::Vector;
  using Steps = ReducerSteps<D>;
  using Totals = typename Steps::Totals;
  static constexpr int kLanes = D::kLanes;

  static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
  static V load(const double* from, int64_t lanes) { return lanes >= kLanes ? D::load(from) : D::load(from, lanes); }
  static void store(double* to, V v, int64_t lanes) { lanes >= kLanes ? D::store(to, v) : D::store(to, v, lanes); }

  // Calls step(i, lanes) for each vector in `size` doubles. Inlined, the whole vectors have a loop without tests.
  template <class Step>
  static void sweep(int64_t size, Step step) {
    int64_t i = 0;
    for (; i + kLanes <= size; i += kLanes) step(i, kLanes);
    if (i < size) step(i, size - i);
  }

  // Calls body(reading), with a constant.
  template <class Body>
  static void with_joint_reading(Reading reading, Body body) {
    if (reading == Reading::kLogits) return body(std::integral_constant<Reading, Reading::kLogits>{});
    if (reading == Reading::kDirections) return body(std::integral_constant<Reading, Reading::kDirections>{});
    body(std::integral_constant<Reading, Reading::kProbabilities>{});
  }

  // Rows in working memory.
  template <class R>
  struct Block {
    R* data;
    int64_t rows, stride;

    R* operator[](int64_t row) const { return data + row * stride; }
  };

  template <class T, class R>
  ONNXDROP_LOOP void widen_rows(const T* from, int64_t stride, int64_t size, Block<R> to) {
    using M = Math<R>;
    for (int64_t row = 0; row < to.rows; ++row) {
      const T* source = from + row * stride;
      int64_t i = 0;
      for (; i + M::kLanes <= size; i += M::kLanes) M::store(to[row] + i, M::load(source + i));
      if (i < size) M::store(to[row] + i, M::load(source + i, size - i));
    }
  }

  // Copies rows of `size` elements, which begin at X[offset] and lie `stride` apart.
  template <class R>
  static void stage(const AccumulateCall& call, int64_t offset, int64_t stride, int64_t size, Block<R> to) {
    const auto copy = [&](auto type) {
      widen_rows(static_cast<const decltype(type)*>(call.x) + offset, stride, size, to);
    };
    if (call.dtype == DType::kFloat32) return copy(float{});
    if (call.dtype == DType::kFloat16) return copy(Float16{});
    if (call.dtype == DType::kBFloat16) return copy(BFloat16{});
    if constexpr (std::is_same_v<R, double>) copy(double{});
  }

  // Adjacent sums: the places of one class, or the classes of the only place.
  struct Strip {
    const double *old, *counts;  // null for zeros; counts also once the first sample is in
    double* sums;
    int64_t size, places;
    bool starts;

    // `done` samples of this call are in the new sums already.
    Strip(const AccumulateCall& call, int64_t group, int64_t index, int64_t place, int64_t length, int64_t done)
        : size(length), places(call.reduction.places), starts(done == 0) {
      const int64_t offset = call.reduction.in_sums(group, index, place);
      sums = call.new_sums + offset;
      old = !starts ? sums : call.sums ? call.sums + offset : nullptr;
      counts = starts && call.sums ? call.sums + call.reduction.in_sums(group, 0, place) : nullptr;
    }
    V read(int64_t plane, int64_t i, int64_t lanes) const { return old ? load(old + plane * places + i, lanes) : V{}; }
    void write(int64_t plane, int64_t i, V v, int64_t lanes) const { store(sums + plane * places + i, v, lanes); }
    V count(int64_t i, int64_t lanes) const {
      return !counts ? V{} : places == 1 ? D::splat(*counts) : load(counts + i, lanes);
    }
  };

  template <class R>
  ONNXDROP_LOOP void add_moments(const Reduction r, const Strip strip, const Block<R> x) {
    sweep(strip.size, [&](int64_t i, int64_t lanes) {
      typename Steps::Moments sums{strip.read(r.shift(), i, lanes), strip.read(r.first(), i, lanes),
                                   strip.read(r.second(), i, lanes)};
      if (strip.starts) sums.shift = D::select(strip.count(i, lanes) == V{}, D::load(x[0] + i), sums.shift);
      if (D::any(D::abs(sums.shift) == Steps::infinity())) {
        for (int64_t s = 0; s < x.rows; ++s) sums.add(D::load(x[s] + i));
      } else {
        for (int64_t s = 0; s < x.rows; ++s) sums.add_moved(D::load(x[s] + i) - sums.shift);
      }
      strip.write(r.shift(), i, sums.shift, lanes);
      strip.write(r.first(), i, sums.first, lanes);
      strip.write(r.second(), i, sums.second, lanes);
    });
  }

  ONNXDROP_LOOP void add_independent(const Reduction r, bool checked, const Strip strip, const Block<double> x) {
    for (int64_t i = 0; i < strip.size; i += kLanes) {
      const int64_t lanes = strip.size - i;
      V probs = strip.read(r.terms(), i, lanes), entropy = strip.read(r.scores(), i, lanes);
      V squares = r.has_squares ? strip.read(r.squares(), i, lanes) : V{};
      for (int64_t s = 0; s < x.rows; ++s) {
        const auto sample = Steps::read_independent(r.reading, checked, D::load(x[s] + i));
        probs += sample.value;
        entropy += sample.score;
        squares = D::multiply_add(sample.value, sample.value, squares);
      }
      strip.write(r.terms(), i, probs, lanes);
      strip.write(r.scores(), i, entropy, lanes);
      if (r.has_squares) strip.write(r.squares(), i, squares, lanes);
    }
  }

  // `scale(s, i)` is the factor of the terms at i in sample s.
  template <class R, class Scale>
  ONNXDROP_LOOP void add_terms(const Reduction r, const Strip strip, const Block<R> terms, const Scale scale) {
    sweep(strip.size, [&](int64_t i, int64_t lanes) {
      V sum = strip.read(r.terms(), i, lanes);
      if (r.has_squares) {
        V squares = strip.read(r.squares(), i, lanes);
        for (int64_t s = 0; s < terms.rows; ++s) {
          const V term = D::load(terms[s] + i), factor = scale(s, i), p = term * factor;
          sum = D::multiply_add(term, factor, sum);
          squares = D::multiply_add(p, p, squares);
        }
        strip.write(r.squares(), i, squares, lanes);
      } else {
        for (int64_t s = 0; s < terms.rows; ++s) sum = D::multiply_add(D::load(terms[s] + i), scale(s, i), sum);
      }
      strip.write(r.terms(), i, sum, lanes);
    });
  }

  static void add_strip(const AccumulateCall& call, int64_t group, int64_t index, int64_t place, int64_t size) {
    constexpr int64_t kMemory = 8 * (kWidestTile + kPadding);
    alignas(64) double memory[kMemory];
    const Reduction& r = call.reduction;
    const int64_t stride = padded(size) + kPadding, round = kMemory / stride;
    for (int64_t done = 0; done < call.samples; done += round) {
      const Block<double> x{memory, smaller(round, call.samples - done), stride};
      const Strip strip(call, group, index, place, size, done);
      stage(call, done * r.sample_size() + r.in_sample(group, index, place), r.sample_size(), size, x);
      add_moments(r, strip, x);
      if (r.is_independent()) add_independent(r, call.checked, strip, x);
    }
  }

  static void add_separately(const AccumulateCall& call, const Tile& tile) {
    const bool along_classes = call.reduction.places == 1;
    for (int64_t c = tile.classes.begin; c < tile.classes.end; c += along_classes ? kWidestTile : 1) {
      add_strip(call, tile.group, c, tile.places.begin,
                along_classes ? smaller(kWidestTile, tile.classes.end - c) : tile.places.size());
    }
  }

  // Turns one sample's values, a row for each class, into terms. Stores each place's scale, and adds to its score.
  template <Reading kReading, class R>
  ONNXDROP_LOOP void read_places(bool checked, const Block<R> x, int64_t size, double* scales, double* scores) {
    using M = Math<R>;
    using Narrow = ReducerSteps<M>;
    alignas(64) R a[kWidestTile], b[kWidestTile], c[kWidestTile];
    for (int64_t i = 0; i < size; i += M::kLanes) {
      auto top = M::splat(0);
      if constexpr (kReading == Reading::kLogits) {
        top = -Narrow::infinity();
        for (int64_t row = 0; row < x.rows; ++row) top = M::at_least(top, M::load(x[row] + i));
        if (M::any(Narrow::is_extreme(top))) {
          for (int64_t row = 0; row < x.rows; ++row) M::store(x[row] + i, Narrow::gap(M::load(x[row] + i), top));
          top = M::splat(0);
        }
      }
      typename Narrow::Totals totals{};
      for (int64_t row = 0; row < x.rows; ++row) {
        M::store(x[row] + i, Narrow::read_joint(kReading, M::load(x[row] + i) - top, totals));
      }
      M::store(a + i, totals.a), M::store(b + i, totals.b), M::store(c + i, totals.c);
    }
    for (int64_t i = 0; i < size; i += kLanes) {
      const auto place = Steps::finish_joint(kReading, checked, {D::load(a + i), D::load(b + i), D::load(c + i)});
      D::store(scales + i, place.value);
      D::store(scores + i, D::load(scores + i) + place.score);
    }
  }

  template <Reading kReading, class R>
  static void add_places(const AccumulateCall& call, const Tile& tile, int64_t round, double* memory) {
    const Reduction& r = call.reduction;
    const int64_t group = tile.group, place = tile.places.begin, size = tile.places.size(), width = padded_places(size);
    const Block<double> scales{memory, round, width};
    const Block<R> values{reinterpret_cast<R*>(scales[round]), round, r.classes * width + 2 * kPadding};
    alignas(64) double scores[kWidestTile];
    const Strip whole(call, group, 0, place, size, 0);
    for (int64_t i = 0; i < size; i += kLanes) D::store(scores + i, whole.read(r.scores(), i, size - i));

    for (int64_t done = 0; done < call.samples; done += round) {
      const int64_t samples = smaller(round, call.samples - done);
      const auto of_sample = [&](int64_t s) { return Block<R>{values[s], r.classes, width}; };
      const auto of_class = [&](int64_t c) { return Block<R>{values.data + c * width, samples, values.stride}; };
      for (int64_t c = 0; c < r.classes; ++c) {
        stage(call, done * r.sample_size() + r.in_sample(group, c, place), r.sample_size(), size, of_class(c));
        add_moments(r, Strip(call, group, c, place, size, done), of_class(c));
      }
      for (int64_t s = 0; s < samples; ++s) read_places<kReading>(call.checked, of_sample(s), size, scales[s], scores);
      for (int64_t c = 0; c < r.classes; ++c) {
        add_terms(r, Strip(call, group, c, place, size, done), of_class(c),
                  [scales](int64_t s, int64_t i) { return D::load(scales[s] + i); });
      }
    }
    for (int64_t i = 0; i < size; i += kLanes) whole.write(r.scores(), i, D::load(scores + i), size - i);
  }

  static void add_jointly(const AccumulateCall& call, const Tile& tile, int64_t round, double* memory) {
    with_joint_reading(call.reduction.reading, [&](auto reading) {
      constexpr Reading kReading = decltype(reading)::value;
      if constexpr (kReading != Reading::kDirections) {
        if (call.reduction.allows_float32(call.dtype)) return add_places<kReading, float>(call, tile, round, memory);
      }
      add_places<kReading, double>(call, tile, round, memory);
    });
  }

  // As read_places, for rows of classes. A vector of rows is finished at once.
  template <Reading kReading>
  ONNXDROP_LOOP void read_classes(bool checked, const Block<double> x, int64_t size, double* scales, double* scores) {
    for (int64_t first = 0; first < x.rows; first += kLanes) {
      const int64_t rows = smaller(kLanes, x.rows - first);
      double tops[kLanes] = {}, a[kLanes] = {}, b[kLanes] = {}, c[kLanes] = {};
      for (int64_t s = 0; s < rows && kReading == Reading::kLogits; ++s) {
        V top = -Steps::infinity();
        sweep(size, [&](int64_t i, int64_t lanes) {
          const V next = D::load(x[first + s] + i);
          top = D::at_least(top, lanes == kLanes ? next : D::splice(lanes, next, top));
        });
        tops[s] = D::largest(top);
        if (top = D::splat(tops[s]); D::any(Steps::is_extreme(top))) {
          double* row = x[first + s];
          for (int64_t i = 0; i < size; i += kLanes) D::store(row + i, Steps::gap(D::load(row + i), top));
          tops[s] = 0;
        }
      }
      for (int64_t s = 0; s < rows; ++s) {
        double* row = x[first + s];
        Totals totals{};
        sweep(size, [&](int64_t i, int64_t lanes) {
          const Totals old = totals;
          D::store(row + i, Steps::read_joint(kReading, D::load(row + i) - D::splat(tops[s]), totals));
          if (lanes == kLanes) return;
          totals = {D::splice(lanes, totals.a, old.a), D::splice(lanes, totals.b, old.b),
                    D::splice(lanes, totals.c, old.c)};
        });
        a[s] = D::sum(totals.a), b[s] = D::sum(totals.b), c[s] = D::sum(totals.c);
      }
      const auto finished = Steps::finish_joint(kReading, checked, {D::load(a), D::load(b), D::load(c)});
      store(scales + first, finished.value, rows);
      store(scores + first, finished.score, rows);
    }
  }

  static void read_rows(const AccumulateCall& call, const Rows& rows) {
    const Reduction& r = call.reduction;
    const Block<double> x{rows.terms, rows.samples.size(), padded(r.classes)};
    stage(call, rows.samples.begin * r.sample_size() + r.in_sample(rows.group, 0, 0), r.sample_size(), r.classes, x);
    with_joint_reading(r.reading, [&](auto reading) {
      read_classes<decltype(reading)::value>(call.checked, x, r.classes, rows.scales, rows.scores);
    });
  }

  static void add_rows(const AccumulateCall& call, const Rows& rows, Span classes) {
    const Reduction& r = call.reduction;
    const Strip strip(call, rows.group, classes.begin, 0, classes.size(), rows.samples.begin);
    add_terms(r, strip, Block<double>{rows.terms + classes.begin, rows.samples.size(), padded(r.classes)},
              [scales = rows.scales](int64_t s, int64_t) { return D::splat(scales[s]); });
    if (classes.begin > 0) return;
    double score = strip.old ? strip.old[r.scores()] : 0;
    for (int64_t s = 0; s < rows.samples.size(); ++s) score += rows.scores[s];
    strip.sums[r.scores()] = score;
  }

  // One vector of sums, and where its statistics go.
  struct At {
    const double* sums;
    int64_t places, offset, lanes;

    V sum(int64_t plane) const { return load(sums + plane * places, lanes); }
    void write(double* output, V v) const { store(output + offset, v, lanes); }
  };

  ONNXDROP_LOOP void describe_places(const StatisticsCall& shared, const Tile& tile) {
    const StatisticsCall call = shared;
    const Reduction& r = call.reduction;
    const int64_t group = tile.group, place = tile.places.begin, size = tile.places.size();
    const double* sums = call.sums + r.in_sums(group, 0, place);
    typename Steps::Count counts[kWidestTile / kLanes];
    Totals totals[kWidestTile / kLanes];
    for (int64_t i = 0; i < size; i += kLanes) {
      counts[i / kLanes] = Steps::count(load(sums + i, size - i));
      totals[i / kLanes] = Totals{};
    }
    for (int64_t c = tile.classes.begin; c < tile.classes.end; ++c) {
      sweep(size, [&](int64_t i, int64_t lanes) {
        const At at{sums + c * r.places + i, r.places, r.in_sample(group, c, place + i), lanes};
        Steps::describe_class(call, at, counts[i / kLanes], totals[i / kLanes]);
      });
    }
    for (int64_t i = 0; i < size && r.is_joint(); i += kLanes) {
      Steps::describe_place(call, At{sums + i, r.places, group * r.places + place + i, size - i}, totals[i / kLanes]);
    }
  }

  ONNXDROP_LOOP ClassTotals describe_classes(const StatisticsCall& shared, const Tile& tile) {
    const StatisticsCall call = shared;
    const double* sums = call.sums + call.reduction.in_sums(tile.group, 0, 0);
    const typename Steps::Count count = Steps::count(D::splat(*sums));
    // Lanes past the end read zeros, and so add nothing, unless there are no samples and all are NaN.
    Totals totals{};
    sweep(tile.classes.size(), [&](int64_t i, int64_t lanes) {
      const int64_t c = tile.classes.begin + i;
      Steps::describe_class(call, At{sums + c, 1, call.reduction.in_sample(tile.group, c, 0), lanes}, count, totals);
    });
    return {D::sum(totals.a), D::sum(totals.b)};
  }

  ONNXDROP_LOOP void describe_group(const StatisticsCall& call, int64_t group, ClassTotals totals) {
    const At at{call.sums + call.reduction.in_sums(group, 0, 0), 1, group, 1};
    Steps::describe_place(call, at, {D::splat(totals.a), D::splat(totals.b), V{}});
  }
};

}  // namespace
}  // namespace onnxdrop::cpu
