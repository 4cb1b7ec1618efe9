// From a ratio to a threshold, and from a mask to values. The specification is onnxdrop/reference/dropout.py.
#pragma once

#include <cmath>

#include "core/dtype.h"

namespace onnxdrop {

enum class Variant : int { kInverted = 0, kClassic = 1, kAlpha = 2 };

// Minus the value at which SELU saturates.
constexpr double kSeluFloor = 1.7580993408473766;

ONNXDROP_HD bool is_valid_ratio(float ratio) { return ratio >= 0 && ratio < 1; }

// An element is kept when its draw is at least this, so 0 keeps everything. The ratio must be valid.
ONNXDROP_HD uint32_t keep_threshold(float ratio, bool active) {
  const auto nearest = static_cast<uint32_t>(rintf(multiply(ratio, 65536.0f)));
  return !active ? 0 : nearest < 65535 ? nearest : 65535;
}

// y = x * (kept ? scale : 0), plus a shift only when `shifted`: adding 0 would lose the sign of a zero.
template <class R>
struct Scaling {
  R scale;
  R kept_shift;
  R dropped_shift;
  bool shifted;
};

// `forward` is true for Dropout, and false for its linear part: DropoutGrad and DropoutApply.
template <class R>
ONNXDROP_HD Scaling<R> make_scaling(Variant variant, float ratio, bool active, bool forward) {
  const R p = ratio, one = 1, kept = add(one, -p);
  if (!active) return {variant == Variant::kClassic ? kept : one, 0, 0, false};
  if (variant != Variant::kAlpha) return {variant == Variant::kClassic ? one : one / kept, 0, 0, false};
  const R depth = static_cast<R>(kSeluFloor);
  const R scale = one / std::sqrt(multiply(add(multiply(multiply(depth, depth), p), one), kept));
  const R shift = multiply(depth, scale);
  return {scale, multiply(shift, p), multiply(shift, add(p, -one)), forward};
}

template <class T>
ONNXDROP_HD T scaled(T x, bool kept, const Scaling<Real<T>>& scaling) {
  const Real<T> y = multiply(widen(x), kept ? scaling.scale : Real<T>{0});
  return narrow<T>(scaling.shifted ? add(y, kept ? scaling.kept_shift : scaling.dropped_shift) : y);
}

}  // namespace onnxdrop
