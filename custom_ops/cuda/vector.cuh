// Dropout's arithmetic on 128 bits of a tensor.
#pragma once

#include <cuda_runtime.h>

#include "core/scaling.h"
#include "cuda/device.cuh"

namespace onnxdrop::cuda {

template <class T>
struct Lanes {
  static constexpr unsigned kCount = sizeof(uint4) / sizeof(T);

  T at[kCount];
};

// Rounds two values as `narrow` does. Since sm_80 that is one instruction.
template <class T>
__device__ __forceinline__ uint32_t narrow_pair(float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  uint32_t pair;
  if constexpr (std::is_same_v<T, Float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  return narrow<T>(low).bits | uint32_t{narrow<T>(high).bits} << 16;
#endif
}

__device__ __forceinline__ bool has_bit(uint32_t bits, unsigned i) {
  bits &= 1u << i;
#ifdef __CUDA_ARCH__
  // Hides the mask from nvcc's front end, which would rewrite this one instruction as three.
  asm("" : "+r"(bits));
#endif
  return bits != 0;
}

// Bit i of `kept` belongs to element i.
template <class T>
__device__ __forceinline__ uint4 scaled_vector(uint4 vector, uint32_t kept, const Scaling<Real<T>>& scaling) {
  if constexpr (sizeof(T) == 2) {
    const auto pair = [&](uint32_t word, unsigned i) {
      const T low{static_cast<uint16_t>(word)}, high{static_cast<uint16_t>(word >> 16)};
      return narrow_pair<T>(scaled(widen(low), has_bit(kept, i), scaling),
                            scaled(widen(high), has_bit(kept, i + 1), scaling));
    };
    return {pair(vector.x, 0), pair(vector.y, 2), pair(vector.z, 4), pair(vector.w, 6)};
  } else {
    auto lanes = bit_cast<Lanes<T>>(vector);
    ONNXDROP_UNROLLED
    for (unsigned i = 0; i < Lanes<T>::kCount; ++i) lanes.at[i] = scaled(lanes.at[i], has_bit(kept, i), scaling);
    return bit_cast<uint4>(lanes);
  }
}

}  // namespace onnxdrop::cuda
