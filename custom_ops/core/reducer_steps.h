// The reducer's arithmetic, for one number on a device and for a vector of them on the host.
//
// M gives the type Vector, which has the operators of a number, and these functions of it: splat, select, multiply_add,
// abs, sqrt, acos, log, log1p, at_least and at_most, which pass on a NaN in their first argument, and exp, from
// kLowestExponent, where it is 0, up to 1.
// This file holds only templates of M, so it may be compiled for any instruction set.
#pragma once

#include "core/reducer.h"

namespace onnxdrop {

template <class M>
struct ReducerSteps {
  using V = typename M::Vector;
  static constexpr bool kWide = sizeof(typename M::Real) == sizeof(double);

  // An infinite logit counts as kHuge.
  static constexpr double kHuge = 1e300, kTiny = kWide ? 1e-300 : 1e-37;
  static constexpr double kSlack = 0.05, kLargestFloat = 0x1.fffffep127;
  static constexpr double kLowestGap = M::kLowestExponent;

  ONNXDROP_HD static V one() { return M::splat(1); }
  ONNXDROP_HD static V infinity() { return M::splat(bit_cast<float>(0x7F800000u)); }
  ONNXDROP_HD static V not_a_number() { return M::splat(bit_cast<float>(0x7FC00000u)); }
  ONNXDROP_HD static V clip(V x, double low, double high) {
    return M::at_most(M::at_least(x, M::splat(low)), M::splat(high));
  }
  // Equal infinities are 0 apart.
  ONNXDROP_HD static V difference(V a, V b) { return M::select(a == b, V{}, a - b); }
  ONNXDROP_HD static V surprise(V p) { return -p * M::log(M::at_least(p, M::splat(kTiny))); }
  ONNXDROP_HD static V binary_entropy(V p) { return M::abs(surprise(p) + surprise(one() - p)); }
  ONNXDROP_HD static V stray(V p) { return M::at_least(-p, p - one()); }

  // Sums around the first sample, which keep the variance exact beside a large mean.
  struct Moments {
    V shift, first, second;

    ONNXDROP_HD void add_moved(V moved) {
      first += moved;
      second = M::multiply_add(moved, moved, second);
    }
    ONNXDROP_HD void add(V x) { add_moved(difference(x, shift)); }
  };

  // What one sample adds: a probability and its entropy, or what a joint reading's terms are scaled by and its score.
  struct Scored {
    V value, score;
  };

  ONNXDROP_HD static Scored read_independent(Reading reading, bool checked, V x) {
    if (reading == Reading::kIndependentLogits) {
      const V size = M::at_most(M::abs(x), M::splat(-kLowestGap));
      const V odds = M::exp(-size), likelier = one() / (one() + odds), rarer = odds * likelier;
      return {M::select(x < V{}, rarer, likelier), M::multiply_add(size, rarer, M::log1p(odds))};
    }
    if (reading == Reading::kIndependentLogProbabilities) x = M::exp(clip(x, kLowestGap, 1));
    if (checked) x = M::select(stray(x) > M::splat(kSlack), not_a_number(), x);
    const V p = clip(x, 0, 1);
    return {p, binary_entropy(p)};
  }

  // Three sums over the classes. The functions that fill them say what they mean.
  struct Totals {
    V a, b, c;
  };

  // Whether the largest logit is so far out that gap() is not just a subtraction.
  ONNXDROP_HD static auto is_extreme(V top) { return M::abs(top) > M::splat(kWide ? kHuge / 2 : kLargestFloat); }
  ONNXDROP_HD static V gap(V x, V top) {
    if constexpr (kWide) x = clip(x, -kHuge, kHuge), top = clip(top, -kHuge, kHuge);
    return difference(x, top);
  }

  // The term of one class in a joint reading, not yet scaled. For logits, x is the gap to the largest.
  ONNXDROP_HD static V read_joint(Reading reading, V x, Totals& totals) {
    if (reading == Reading::kLogits) {
      // The largest power, which ends as 1, is kept apart. In one sum with it, a small entropy would be lost.
      x = M::at_least(x, M::splat(kLowestGap));
      const V power = M::exp(x);
      totals.b += M::at_most(power, totals.a);
      totals.a = M::at_least(totals.a, power);
      totals.c = M::multiply_add(x, power, totals.c);
      return power;
    }
    if (reading == Reading::kProbabilities) {
      const V p = clip(x, 0, 1);
      totals.a += clip(x, -1, 2);  // Any value beyond is a stray, and opposite infinities must not make a NaN.
      totals.b += M::select(stray(x) > M::splat(kSlack), one(), V{});
      totals.c += surprise(p);
      return p;
    }
    totals.a = M::multiply_add(x, x, totals.a);
    return x;
  }

  // Once read_joint has seen every class.
  ONNXDROP_HD static Scored finish_joint(Reading reading, bool checked, const Totals& totals) {
    if (reading == Reading::kLogits) {
      const V scale = one() / (totals.a + totals.b);
      return {scale, M::log1p(totals.a - one() + totals.b) - totals.c * scale};
    }
    if (reading == Reading::kProbabilities) {
      V scale = one();
      if (checked) scale = M::select(M::abs(totals.a - one()) + totals.b > M::splat(kSlack), not_a_number(), one());
      return {scale, M::abs(totals.c) * scale};
    }
    const V norm = M::sqrt(totals.a);
    return {one() / M::at_least(norm, M::splat(kTiny)), M::select(norm == V{}, V{}, one())};
  }

  // A number of samples, with the reciprocals that every class needs.
  struct Count {
    V samples, per_degree, per_root;

    ONNXDROP_HD V variance(V sum, V mean, V squares) const {
      return M::at_least(squares - sum * mean, V{}) * per_degree;
    }
  };
  ONNXDROP_HD static Count count(V samples) { return {samples, one() / (samples - one()), one() / M::sqrt(samples)}; }

  ONNXDROP_HD static V information(V entropy, V mean_entropy, V spread) {
    return M::at_most(M::at_least(entropy - mean_entropy, V{}), entropy) * M::select(spread == V{}, V{}, one());
  }

  // Writes the statistics of one class, and adds to the totals of a joint reading. `at.sum(plane)` reads this class's
  // sum from the planes that begin there, and `at.write(output, value)` stores its element.
  template <class At>
  ONNXDROP_HD static void describe_class(const StatisticsCall& call, const At& at, const Count& count, Totals& totals) {
    const Reduction& r = call.reduction;
    const V shift = at.sum(r.shift()), first = at.sum(r.first()), second = at.sum(r.second());
    const V moved = first / count.samples, variance = count.variance(first, moved, second);
    const V deviation = M::sqrt(variance);
    at.write(call.mean, M::select(M::abs(shift) == infinity(), shift, shift + moved));
    at.write(call.variance, variance);
    at.write(call.deviation, deviation);
    at.write(call.error, deviation * count.per_root);
    if (r.reading == Reading::kValues) return;

    const V terms = at.sum(r.terms());
    if (r.reading == Reading::kDirections) {
      totals.a = M::multiply_add(terms, terms, totals.a);
      return;
    }
    const V mean = terms / count.samples, p = M::at_most(mean, one());
    at.write(call.probs, p);
    if (r.has_squares) {
      at.write(call.probs_error, M::sqrt(count.variance(terms, mean, at.sum(r.squares()))) * count.per_root);
    }
    if (r.is_independent()) {
      const V entropy = binary_entropy(p);
      at.write(call.entropy, entropy);
      at.write(call.information, information(entropy, at.sum(r.scores()) / count.samples, second));
    } else {
      totals.a += surprise(p);
      totals.b += second;
    }
  }

  // For a joint reading, once describe_class has seen every class. Here `at` stands for a place.
  template <class At>
  ONNXDROP_HD static void describe_place(const StatisticsCall& call, const At& at, const Totals& totals) {
    const V scores = at.sum(call.reduction.scores());
    if (call.reduction.reading == Reading::kDirections) {
      at.write(call.angle, M::select(scores == V{}, V{}, M::acos(M::at_most(M::sqrt(totals.a) / scores, one()))));
      return;
    }
    const V entropy = M::abs(totals.a);
    at.write(call.entropy, entropy);
    at.write(call.information, information(entropy, scores / at.sum(0), totals.b));
  }
};

}  // namespace onnxdrop
