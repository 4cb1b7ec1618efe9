// Exponentials and logarithms of vectors. Internal linkage lets each instruction set compile its own.
#pragma once

#include <cmath>

#include "core/dtype.h"

namespace onnxdrop::cpu {
namespace {

// S gives Real, its Vector, the Bits of that as unsigned lanes, and what differs between instruction sets.
template <class S>
struct VectorMath : S {
  using Real = typename S::Real;
  using Vector = typename S::Vector;
  using Bits = typename S::Bits;
  static constexpr int kLanes = sizeof(Vector) / sizeof(Real);
  static constexpr bool kWide = sizeof(Real) == sizeof(double);
  using Word = std::conditional_t<kWide, uint64_t, uint32_t>;
  static constexpr int kFractionBits = kWide ? 52 : 23, kBias = kWide ? 1023 : 127;
  // Numbers from here to twice this are 1 apart, so their lowest bits hold an integer.
  static constexpr double kWhole = Word{1} << kFractionBits;
  // Its power of two has the bits of 0.
  static constexpr double kLowestExponent = kWide ? -709 : -88;
  static constexpr double kLn2 = 0.6931471805599453;

  template <class To, class From>
  static To cast(const From& from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
  }
  static Vector splat(double value) { return static_cast<Real>(value) - Vector{}; }
  static Vector abs(Vector x) { return cast<Vector>(cast<Bits>(x) & (~Word{0} >> 1)); }

  struct Lanes {
    Real at[kLanes];
  };
  static Vector acos(Vector x) {
    Lanes lanes = cast<Lanes>(x);
    for (Real& lane : lanes.at) lane = std::acos(lane);
    return cast<Vector>(lanes);
  }
  static Real sum(Vector x) {
    const Lanes lanes = cast<Lanes>(x);
    Real total = lanes.at[0];
    for (int i = 1; i < kLanes; ++i) total += lanes.at[i];
    return total;
  }
  static Real largest(Vector x) {
    const Lanes lanes = cast<Lanes>(x);
    Real top = lanes.at[0];
    for (int i = 1; i < kLanes; ++i) top = top > lanes.at[i] ? top : lanes.at[i];
    return top;
  }
  // The first `count` lanes of `a`, and the rest of `b`.
  static Vector splice(int64_t count, Vector a, Vector b) {
    static constexpr Real kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7};
    return S::load(kIndices) < splat(static_cast<double>(count)) ? a : b;
  }

  // The constant term comes first.
  template <class... Higher>
  static Vector polynomial(Vector x, double lowest, Higher... higher) {
    if constexpr (sizeof...(Higher) == 0) {
      return splat(lowest);
    } else {
      return S::multiply_add(polynomial(x, higher...), x, splat(lowest));
    }
  }

  // 2^n e^r, with |r| at most ln(2) / 2. For x from kLowestExponent to 1, or NaN.
  static Vector exp(Vector x) {
    const Vector offset = splat(1.5 * kWhole + kBias), rounded = S::multiply_add(x, splat(1 / kLn2), offset);
    const Vector n = rounded - offset, scale = cast<Vector>(cast<Bits>(rounded) << kFractionBits);
    if constexpr (kWide) {
      // The first part of ln(2) is so short that its product with n is exact.
      const Vector r =
          S::multiply_add(n, splat(-1.9082149292705877e-10), S::multiply_add(n, splat(-0x1.62e42feep-1), x));
      // Taylor's series, in two halves that do not wait for each other.
      const Vector square = r * r;
      const Vector even = polynomial(square, 1, 1. / 2, 1. / 24, 1. / 720, 1. / 40320, 1. / 3628800, 1. / 479001600);
      const Vector odd = polynomial(square, 1, 1. / 6, 1. / 120, 1. / 5040, 1. / 362880, 1. / 39916800);
      return S::multiply_add(odd, r, even) * scale;
    } else {
      const Vector r =
          S::kFuses ? S::multiply_add(n, splat(-kLn2), x) : x - n * splat(0x1.62ep-1) - n * splat(kLn2 - 0x1.62ep-1);
      // Fitted for the least relative error, which is 9e-8.
      return polynomial(r, 1, 0.999999707, 0.499991483, 0.166676376, 0.0418980973, 0.00829028483) * scale;
    }
  }

  // For a normal, positive x. A NaN gives some number.
  static Vector log(Vector x) { return logarithm<false>(x, x); }
  static Vector log1p(Vector x) { return logarithm<true>(x + splat(1), x); }

 private:
  // x is 2^n (1 + f), with 1 + f from sqrt(1/2) to sqrt(2). And ln(1 + f) is 2 atanh(f / (2 + f)).
  template <bool kNearOne>
  static Vector logarithm(Vector x, [[maybe_unused]] Vector x_less_one) {
    const Bits root = cast<Bits>(splat(0.7071067811865476)), moved = cast<Bits>(x) + (cast<Bits>(splat(1)) - root);
    const Vector n = cast<Vector>(moved >> kFractionBits | cast<Bits>(splat(kWhole))) - splat(kWhole + kBias);
    Vector f = cast<Vector>((moved & ((Word{1} << kFractionBits) - 1)) + root) - splat(1);
    if constexpr (kNearOne) f = n == Vector{} ? x_less_one : f;
    const Vector s = f / (f + splat(2)), z = s * s;
    Vector series;
    if constexpr (kWide) {
      const Vector square = z * z;
      series = S::multiply_add(polynomial(square, 2. / 3, 2. / 7, 2. / 11, 2. / 15), z,
                               polynomial(square, 2, 2. / 5, 2. / 9, 2. / 13, 2. / 17));
    } else {
      series = polynomial(z, 2, 2. / 3, 2. / 5, 2. / 7);
    }
    return S::multiply_add(n, splat(kLn2), s * series);
  }
};

}  // namespace
}  // namespace onnxdrop::cpu
