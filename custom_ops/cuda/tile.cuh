// The keep bits of one tile of a tensor, gathered in shared memory.
//
// A line of the tensor rarely starts on a 16-byte boundary, but the fast loads must. So threads first share out the
// tile by segments, stretches of a line whose bits fill a word, and then by aligned vectors. A segment spreads
// the cost of finding its key and counter over four Philox blocks.
#pragma once

#include "core/layout.h"
#include "cuda/device.cuh"
#include "cuda/divisor.cuh"

namespace onnxdrop::cuda {

constexpr unsigned kWordBits = 32;

template <class Index>
struct Segment {
  Index line;
  Index number;     // within the line
  Index start;      // its first element, within the tensor
  unsigned length;  // from 1 to kWordBits
};

// Cuts lines of `width` elements into segments, of which the last may be shorter.
template <class Index>
class Segments {
 public:
  explicit Segments(int64_t width) : width_(width), per_line_(ceil_div(width, kWordBits)) {}

  // The index of the segment that holds an element.
  __device__ Index holding(Index element) const {
    const Index column = width_.peel(element);
    return element * per_line_.value() + column / kWordBits;
  }

  __device__ Segment<Index> operator[](Index index) const {
    const Index number = per_line_.peel(index);
    const Index column = number * kWordBits;
    const auto length = static_cast<unsigned>(smaller<Index>(width_.value() - column, kWordBits));
    return {index, number, index * width_.value() + column, length};
  }

 private:
  Divisor<Index> width_, per_line_;
};

// Lives in shared memory. Every thread of the block calls `fill` and `gather`, and a barrier must follow each.
template <unsigned kBits>
class TileBits {
 public:
  __device__ void fill(uint32_t word) {
    ONNXDROP_ROLLED
    for (unsigned i = threadIdx.x; i < kWords; i += blockDim.x) words_[i] = word;
  }

  // Sets the bits of the elements from `first` to `last`. `place(element)` is an element's position in the tile.
  template <class Index, class Bits, class Place>
  __device__ void gather(const Segments<Index>& segments, Index first, Index last, Bits bits_of, Place place) {
    const Index end = segments.holding(last) + 1;
    ONNXDROP_ROLLED
    for (Index index = segments.holding(first) + threadIdx.x; index < end; index += blockDim.x) {
      const Segment<Index> segment = segments[index];
      const uint32_t bits = bits_of(segment) & ~0u >> (kWordBits - segment.length);
      // A segment that starts before the tile has a position just below 0, which wraps into the margin.
      const unsigned at = static_cast<unsigned>(place(segment.start)) + kWordBits;
      const uint64_t shifted = uint64_t{bits} << at % kWordBits;
      atomicOr(&words_[at / kWordBits], static_cast<uint32_t>(shifted));
      if (shifted >> kWordBits) atomicOr(&words_[at / kWordBits + 1], static_cast<uint32_t>(shifted >> kWordBits));
    }
  }

  // The bits from a position to the end of its word, lowest first.
  __device__ uint32_t from(unsigned position) const { return words_[position / kWordBits + 1] >> position % kWordBits; }

 private:
  // A word of margin on either side takes the segments that cross the tile's edges.
  static constexpr unsigned kWords = kBits / kWordBits + 2;

  uint32_t words_[kWords];
};

}  // namespace onnxdrop::cuda
