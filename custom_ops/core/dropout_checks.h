// What every caller of the dropout kernels must check first. Each throws InvalidArgument.
#pragma once

#include "core/error.h"
#include "core/scaling.h"

namespace onnxdrop {

inline Variant checked_variant(int64_t variant) {
  if (variant < 0 || variant > 2) {
    reject("variant must be 0 (inverted), 1 (classic) or 2 (alpha), but is ", variant, ".");
  }
  return static_cast<Variant>(variant);
}

inline void check_ratio(float ratio) {
  if (!is_valid_ratio(ratio)) reject("ratio must be at least 0 and below 1, but is ", ratio, ".");
}

}  // namespace onnxdrop
