// The two sources of keep bits: Philox, and a mask that the caller kept. Each is made on the host and passed by value.
//
// For each tile, every thread of a block calls `prepare`, and after a barrier `bits` for the segments it is given.
#pragma once

#include "core/dropout.h"
#include "core/philox.h"
#include "cuda/tile.cuh"

namespace onnxdrop::cuda {

template <class Index>
class DrawnMask {
 public:
  // Deriving a key costs two Philox blocks, so a tile derives each of its keys once.
  struct Cache {
    // Only parts of a few elements each are more numerous than this in one tile.
    static constexpr unsigned kKeys = 512;

    Key keys[kKeys];
    Index first_part;
  };

  explicit DrawnMask(const DropoutCall& call)
      : segments(call.layout.width),
        keys_(call.keys),
        site_(call.site),
        run_(call.layout.run),
        parts_(call.layout.parts),
        shared_width_(call.layout.shared_width),
        rank_(call.layout.rank) {
    for (int i = 0; i < rank_; ++i) {
      const Axis& axis = call.layout.axes[rank_ - 1 - i];
      axes_[i].size = Divisor<Index>(axis.size);
      advance(axes_[i].step, axis, 1);
    }
  }

  __device__ void prepare(Cache& cache, Index first, Index last) const {
    Index run = run_.divide(first);
    const Index count = smaller<Index>(smaller<Index>(run_.divide(last) - run + 1, parts_.value()), Cache::kKeys);
    const Index first_part = parts_.peel(run);
    if (threadIdx.x == 0) cache.first_part = first_part;
    ONNXDROP_ROLLED
    for (unsigned slot = threadIdx.x; slot < count; slot += blockDim.x) {
      const Index part = first_part + slot;
      cache.keys[slot] = key_of(part < parts_.value() ? part : part - parts_.value());
    }
  }

  __device__ uint32_t bits(const Cache& cache, const Segment<Index>& segment, uint32_t threshold) const {
    Block counter{shared_width_ ? 0 : static_cast<uint32_t>(segment.number) * (kWordBits / kBlockDraws), 0, 0, 0};
    Index part = 0, rest = segment.line;
    const auto take = [&](const Digit& axis) {
      const Index steps = axis.size.peel(rest);
      part += steps * static_cast<Index>(axis.step.part);
      counter.w1 += static_cast<uint32_t>(steps) * axis.step.w1;
      counter.w2 += static_cast<uint32_t>(steps) * axis.step.w2;
      counter.w3 += static_cast<uint32_t>(steps) * axis.step.w3;
    };
    // Most tensors have no more axes than these, and one that is absent has size 1.
    take(axes_[0]);
    take(axes_[1]);
    take(axes_[2]);
    ONNXDROP_ROLLED
    for (int i = 3; i < rank_; ++i) take(axes_[i]);

    const Index slot = part - cache.first_part + (part < cache.first_part ? parts_.value() : 0);
    const Key key = slot < Cache::kKeys ? cache.keys[slot] : key_of(part);
    const unsigned draws = shared_width_ ? 1 : segment.length;
    uint32_t kept = 0;
    ONNXDROP_UNROLLED
    for (unsigned drawn = 0; drawn < kWordBits; drawn += kBlockDraws, ++counter.w0) {
      kept |= keep_bits(philox(counter, key), threshold) << drawn;
      if (drawn + kBlockDraws >= draws) break;
    }
    return shared_width_ ? 0 - (kept & 1) : kept;
  }

  Segments<Index> segments;

 private:
  struct Digit {
    Divisor<Index> size;
    Line step{};
  };

  __device__ Key key_of(Index part) const { return part_key(keys_ + 4 * uint64_t{part}, site_); }

  const int64_t* keys_;
  int64_t site_;
  Divisor<Index> run_, parts_;
  bool shared_width_;
  int rank_;
  Digit axes_[Layout::kMaxAxes];  // innermost first
};

// Its lines are the runs of elements that belong to one part.
template <class Index>
class StoredMask {
 public:
  struct Cache {};

  explicit StoredMask(const DropoutCall& call)
      : segments(call.layout.run),
        mask_(call.mask),
        parts_(call.layout.parts),
        run_(static_cast<Index>(call.layout.run)),
        row_bytes_(static_cast<Index>(mask_row_bytes(call.layout))) {}

  __device__ void prepare(Cache&, Index, Index) const {}

  __device__ uint32_t bits(const Cache&, const Segment<Index>& segment, uint32_t) const {
    Index earlier_runs = segment.line;
    const Index part = parts_.peel(earlier_runs);
    const Index bit = earlier_runs * run_ + segment.number * kWordBits;
    const uint8_t* bytes = mask_ + (part * row_bytes_ + bit / 8);
    const auto skipped = static_cast<unsigned>(bit % 8);
    // By bytes, as a row has no alignment and nothing after it may be read.
    uint64_t window = 0;
    ONNXDROP_UNROLLED
    for (unsigned i = 0; i <= kWordBits / 8; ++i) {
      if (8 * i < skipped + segment.length) window |= uint64_t{bytes[i]} << 8 * i;
    }
    return static_cast<uint32_t>(window >> skipped);
  }

  Segments<Index> segments;

 private:
  const uint8_t* mask_;
  Divisor<Index> parts_;
  Index run_, row_bytes_;
};

}  // namespace onnxdrop::cuda
