// Exponentials and logarithms of vectors. Internal linkage lets each instruction set compile its own.
#pragma once

#include <cmath>

#include "core/dtype.h"
#include "cpu/vector_pair.h"

namespace onnxdrop::cpu {
namespace {

// S gives Real, its Vector, the Bits of that as unsigned lanes, and what differs between instruction sets.
template <class S>
struct VectorMath : Paired<S> {
  using P = Paired<S>;
  using P::kLanes, P::multiply_add, P::select, P::splat, P::with_bits;
  using typename P::Real, typename P::Vector;
  using Bits = typename S::Bits;
  static constexpr bool kWide = sizeof(Real) == sizeof(double);
  using Word = std::conditional_t<kWide, uint64_t, uint32_t>;
  static constexpr int kFractionBits = kWide ? 52 : 23, kBias = kWide ? 1023 : 127;
  // Numbers from here to twice this are 1 apart, so their lowest bits hold an integer.
  static constexpr double kWhole = Word{1} << kFractionBits;
  // Its power of two has the bits of 0.
  static constexpr double kLowestExponent = kWide ? -709 : -88;
  static constexpr double kLn2 = 0.6931471805599453;

  static Vector abs(const Vector& x) {
    return with_bits(x, [&](Bits bits) { return bits & (~Word{0} >> 1); });
  }

  struct Lanes {
    Real at[P::kHalf];
  };
  static Vector acos(const Vector& x) {
    Real lanes[kLanes];
    P::store(lanes, x);
    for (Real& lane : lanes) lane = std::acos(lane);
    return P::load(lanes);
  }
  static Real sum(const Vector& x) {
    const Lanes lanes = P::template cast<Lanes>(x.low + x.high);
    Real total = lanes.at[0];
    for (int i = 1; i < P::kHalf; ++i) total += lanes.at[i];
    return total;
  }
  static Real largest(const Vector& x) {
    const Lanes lanes = P::template cast<Lanes>(S::at_least(x.low, x.high));
    Real top = lanes.at[0];
    for (int i = 1; i < P::kHalf; ++i) top = top > lanes.at[i] ? top : lanes.at[i];
    return top;
  }
  // The first `count` lanes of `a`, and the rest of `b`.
  static Vector splice(int64_t count, const Vector& a, const Vector& b) {
    static constexpr Real kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return select(P::load(kIndices) < splat(static_cast<double>(count)), a, b);
  }

  // The constant term comes first.
  template <class... Higher>
  static Vector polynomial(const Vector& x, double lowest, Higher... higher) {
    if constexpr (sizeof...(Higher) == 0) {
      return splat(lowest);
    } else {
      return multiply_add(polynomial(x, higher...), x, splat(lowest));
    }
  }

  // 2^n e^r, with |r| at most ln(2) / 2. For x from kLowestExponent to 1, or NaN.
  static Vector exp(const Vector& x) {
    const Vector offset = splat(1.5 * kWhole + kBias), rounded = multiply_add(x, splat(1 / kLn2), offset);
    const Vector n = rounded - offset, scale = with_bits(rounded, [&](Bits bits) { return bits << kFractionBits; });
    if constexpr (kWide) {
      // The first part of ln(2) is so short that its product with n is exact.
      const Vector r = multiply_add(n, splat(-1.9082149292705877e-10), multiply_add(n, splat(-0x1.62e42feep-1), x));
      // Taylor's series, in two halves that do not wait for each other.
      const Vector square = r * r;
      const Vector even = polynomial(square, 1, 1. / 2, 1. / 24, 1. / 720, 1. / 40320, 1. / 3628800, 1. / 479001600);
      const Vector odd = polynomial(square, 1, 1. / 6, 1. / 120, 1. / 5040, 1. / 362880, 1. / 39916800);
      return multiply_add(odd, r, even) * scale;
    } else {
      const Vector r =
          S::kFuses ? multiply_add(n, splat(-kLn2), x) : x - n * splat(0x1.62ep-1) - n * splat(kLn2 - 0x1.62ep-1);
      // Fitted for the least relative error, which is 9e-8.
      return polynomial(r, 1, 0.999999707, 0.499991483, 0.166676376, 0.0418980973, 0.00829028483) * scale;
    }
  }

  // For a normal, positive x. A NaN gives some number.
  static Vector log(const Vector& x) { return logarithm<false>(x, x); }
  static Vector log1p(const Vector& x) { return logarithm<true>(x + splat(1), x); }

 private:
  static Word word(double value) { return bit_cast<Word>(static_cast<Real>(value)); }

  // x is 2^n (1 + f), with 1 + f from sqrt(1/2) to sqrt(2). And ln(1 + f) is 2 atanh(f / (2 + f)).
  template <bool kNearOne>
  static Vector logarithm(const Vector& x, [[maybe_unused]] const Vector& x_less_one) {
    static constexpr double kRoot = 0.7071067811865476;
    static constexpr Word kFraction = (Word{1} << kFractionBits) - 1;
    const Vector moved = with_bits(x, [&](Bits bits) { return bits + (word(1) - word(kRoot)); });
    const Vector n =
        with_bits(moved, [&](Bits bits) { return bits >> kFractionBits | word(kWhole); }) - splat(kWhole + kBias);
    Vector f = with_bits(moved, [&](Bits bits) { return (bits & kFraction) + word(kRoot); }) - splat(1);
    if constexpr (kNearOne) f = select(n == Vector{}, x_less_one, f);
    const Vector s = f / (f + splat(2)), z = s * s;
    Vector series;
    if constexpr (kWide) {
      const Vector square = z * z;
      series = multiply_add(polynomial(square, 2. / 3, 2. / 7, 2. / 11, 2. / 15), z,
                            polynomial(square, 2, 2. / 5, 2. / 9, 2. / 13, 2. / 17));
    } else {
      series = polynomial(z, 2, 2. / 3, 2. / 5, 2. / 7);
    }
    return multiply_add(n, splat(kLn2), s * series);
  }
};

}  // namespace
}  // namespace onnxdrop::cpu
