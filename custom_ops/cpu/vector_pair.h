// Two vectors that act as one. A step of a polynomial or a running sum waits several cycles for the step before it,
// and the other vector's step fills that time. Internal linkage lets each instruction set compile its own.
#pragma once

#include <cstdint>
#include <cstring>

namespace onnxdrop::cpu {
namespace {

template <class T>
struct Pair {
  T low, high;
};

#define ONNXDROP_OPERATOR(op)                                                \
  template <class T>                                                         \
  auto operator op(const Pair<T>& a, const Pair<T>& b) {                     \
    return Pair<decltype(a.low op b.low)>{a.low op b.low, a.high op b.high}; \
  }
ONNXDROP_OPERATOR(+)
ONNXDROP_OPERATOR(-)
ONNXDROP_OPERATOR(*)
ONNXDROP_OPERATOR(/)
ONNXDROP_OPERATOR(==)
ONNXDROP_OPERATOR(<)
ONNXDROP_OPERATOR(>)
#undef ONNXDROP_OPERATOR

template <class T>
Pair<T> operator-(const Pair<T>& a) {
  return {-a.low, -a.high};
}
template <class T>
void operator+=(Pair<T>& a, const Pair<T>& b) {
  a = a + b;
}

// The functions of an instruction set S, for pairs of its vectors.
template <class S>
struct Paired {
  using Real = typename S::Real;
  using Half = typename S::Vector;
  using Vector = Pair<Half>;
  static constexpr int kHalf = sizeof(Half) / sizeof(Real), kLanes = 2 * kHalf;

  static Vector splat(double value) {
    const Half half = static_cast<Real>(value) - Half{};
    return {half, half};
  }
  static Vector multiply_add(const Vector& a, const Vector& b, const Vector& c) {
    return {S::multiply_add(a.low, b.low, c.low), S::multiply_add(a.high, b.high, c.high)};
  }
  static Vector at_least(const Vector& x, const Vector& y) {
    return {S::at_least(x.low, y.low), S::at_least(x.high, y.high)};
  }
  static Vector at_most(const Vector& x, const Vector& y) {
    return {S::at_most(x.low, y.low), S::at_most(x.high, y.high)};
  }
  static Vector sqrt(const Vector& x) { return {S::sqrt(x.low), S::sqrt(x.high)}; }
  template <class Mask>
  static Vector select(const Mask& mask, const Vector& yes, const Vector& no) {
    return {mask.low ? yes.low : no.low, mask.high ? yes.high : no.high};
  }
  template <class Mask>
  static bool any(const Mask& mask) {
    return S::any(mask.low | mask.high);
  }
  // Applies `change` to the lanes as unsigned integers. Give a lambda that captures: GCC turns any other into a plain
  // function too, which it compiles without the instruction set.
  template <class Change>
  static Vector with_bits(const Vector& x, Change change) {
    return {cast<Half>(change(cast<typename S::Bits>(x.low))), cast<Half>(change(cast<typename S::Bits>(x.high)))};
  }

  template <class T>
  static Vector load(const T* from) {
    return {S::load(from), S::load(from + kHalf)};
  }
  static void store(Real* to, const Vector& v) { S::store(to, v.low), S::store(to + kHalf, v.high); }
  // Fewer than kLanes. The other lanes are loaded as 0.
  template <class T>
  static Vector load(const T* from, int64_t count) {
    if (count < kHalf) return {S::load(from, count), Half{}};
    return {S::load(from), count > kHalf ? S::load(from + kHalf, count - kHalf) : Half{}};
  }
  static void store(Real* to, const Vector& v, int64_t count) {
    if (count < kHalf) return S::store(to, v.low, count);
    S::store(to, v.low), S::store(to + kHalf, v.high, count - kHalf);
  }

  template <class To, class From>
  static To cast(const From& from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
  }
};

}  // namespace
}  // namespace onnxdrop::cpu
