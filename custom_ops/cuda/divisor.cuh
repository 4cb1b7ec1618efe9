// Division by a number known at launch, as a multiplication: a GPU has no instruction that divides integers.
// The method is Granlund and Montgomery's, "Division by invariant integers using multiplication" (1994).
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace onnxdrop::cuda {

// Index is uint32_t or uint64_t. The divisor and every dividend must leave its top bit clear.
template <class Index>
class Divisor {
 public:
  explicit Divisor(uint64_t value = 1) : value_(static_cast<Index>(value)) {
    while ((Index{1} << shift_) < value_) ++shift_;
    // 2^bits * (2^shift - value) / value + 1, by long division since the numerator does not fit.
    Index rest = (Index{1} << shift_) - value_;
    for (unsigned bit = 0; rest != 0 && bit < 8 * sizeof(Index); ++bit) {
      rest *= 2;
      const bool fits = rest >= value_;
      multiplier_ = multiplier_ * 2 + fits;
      rest -= fits ? value_ : 0;
    }
    ++multiplier_;
  }

  __host__ __device__ Index value() const { return value_; }

  __device__ Index divide(Index n) const {
    if constexpr (sizeof(Index) == 4) {
      return (__umulhi(n, multiplier_) + n) >> shift_;
    } else {
      return (__umul64hi(n, multiplier_) + n) >> shift_;
    }
  }

  // Returns the remainder, and leaves the quotient in `n`.
  __device__ Index peel(Index& n) const {
    const Index whole = n;
    n = divide(whole);
    return whole - n * value_;
  }

 private:
  Index value_;
  Index multiplier_ = 0;
  unsigned shift_ = 0;
};

}  // namespace onnxdrop::cuda
