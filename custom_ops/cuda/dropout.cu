// The kernels of ai.onnxdrop and their launchers. A block takes one tile of consecutive elements at a time.
#include "cuda/dropout.h"
#include "cuda/launch.h"
#include "cuda/masks.cuh"
#include "cuda/seed.h"
#include "cuda/vector.cuh"

namespace onnxdrop::cuda {
namespace {

// Each thread has this many loads in flight while the block draws the mask: 16 KB for a full block.
constexpr unsigned kVectorsPerThread = 4;
// Registers are rationed so that a multiprocessor holds this many blocks, some waiting for memory while others draw.
template <class Index>
constexpr unsigned kResidentBlocks = sizeof(Index) == 4 ? 4 : 3;
constexpr unsigned kMaskBytesPerThread = 16;

template <class T>
constexpr unsigned kElementsPerThread = kVectorsPerThread * Lanes<T>::kCount;

// A scalar input: in the device's memory, or else among the kernel's parameters.
template <class T>
struct Scalar {
  const T* address;
  T value;

  static Scalar from(const T* given, bool on_host) { return on_host ? Scalar{nullptr, *given} : Scalar{given, T{}}; }
  __device__ T read() const {
    if (address) return *address;
    return value;
  }
};

template <class T, class Index>
struct Operands {
  const T* x;
  T* y;  // may be x
  Scalar<float> ratio;
  Scalar<bool> active;
  Index count;
  Variant variant;
  bool forward;
  bool aligned;
};

// What `ratio` and `active` come to. It takes a division and a square root, so one thread works it out for its block.
template <class R>
struct Setting {
  Scaling<R> scaling;
  uint32_t threshold;
  bool keeps_all;
};

template <class T, class Index>
__device__ Setting<Real<T>> read_setting(const Operands<T, Index>& operands) {
  const float ratio = operands.ratio.read();
  const bool active = operands.active.read();
  if (!is_valid_ratio(ratio)) return {{bit_cast<float>(0x7FC00000u), 0, 0, false}, 0, true};
  return {make_scaling<Real<T>>(operands.variant, ratio, active, operands.forward), keep_threshold(ratio, active),
          !active};
}

template <class T, class Index, class Mask>
__global__ void __launch_bounds__(kMaxThreads, kResidentBlocks<Index>)
    scale_kernel(const Operands<T, Index> operands, const Mask mask) {
  constexpr unsigned kLanes = Lanes<T>::kCount;
  __shared__ TileBits<kMaxThreads * kElementsPerThread<T>> kept;
  __shared__ typename Mask::Cache cache;
  __shared__ Setting<Real<T>> setting;

  const unsigned tile = blockDim.x * kElementsPerThread<T>;
  for (Index first = Index{blockIdx.x} * tile;;) {
    const auto size = static_cast<unsigned>(smaller<Index>(operands.count - first, tile));
    const Index last = first + size - 1;
    const unsigned vectors = operands.aligned ? size / kLanes : 0;
    const T* x = operands.x + first;
    T* y = operands.y + first;

    uint4 loaded[kVectorsPerThread];
    ONNXDROP_UNROLLED
    for (unsigned i = 0; i < kVectorsPerThread; ++i) {
      const unsigned vector = threadIdx.x + i * blockDim.x;
      if (vector < vectors) loaded[i] = reinterpret_cast<const uint4*>(x)[vector];
    }

    // The first threads derive the keys, so this falls to the last.
    if (threadIdx.x == blockDim.x - 1) setting = read_setting(operands);
    mask.prepare(cache, first, last);
    kept.fill(0);
    __syncthreads();

    if (setting.keeps_all) {
      kept.fill(~0u);
    } else {
      const uint32_t threshold = setting.threshold;
      kept.gather(
          mask.segments, first, last,
          [&](const Segment<Index>& segment) { return mask.bits(cache, segment, threshold); },
          [&](Index element) { return element - first; });
    }
    __syncthreads();

    const Scaling<Real<T>> scaling = setting.scaling;
    const auto store_vectors = [&](bool shifted) {
      const Scaling<Real<T>> known{scaling.scale, scaling.kept_shift, scaling.dropped_shift, shifted};
      ONNXDROP_UNROLLED
      for (unsigned i = 0; i < kVectorsPerThread; ++i) {
        const unsigned vector = threadIdx.x + i * blockDim.x;
        if (vector >= vectors) break;
        reinterpret_cast<uint4*>(y)[vector] = scaled_vector<T>(loaded[i], kept.from(vector * kLanes), known);
      }
    };
    // Two copies, so that only alpha dropout pays for its shift.
    if (scaling.shifted) {
      store_vectors(true);
    } else {
      store_vectors(false);
    }
    ONNXDROP_ROLLED
    for (unsigned i = vectors * kLanes + threadIdx.x; i < size; i += blockDim.x) {
      y[i] = scaled(x[i], kept.from(i) & 1, scaling);
    }

    first += Index{gridDim.x} * tile;
    if (first >= operands.count) return;
    __syncthreads();
  }
}

template <class Index>
struct MaskOperands {
  uint8_t* bytes;
  const float* ratio;
  const bool* active;
  Index count;  // of bytes
  Divisor<Index> row_bytes, part_size;
  bool aligned;
};

// Here a tile is a stretch of the output, in which each part is padded to whole bytes.
template <class Index>
__global__ void __launch_bounds__(kMaxThreads)
    mask_kernel(const MaskOperands<Index> operands, const DrawnMask<Index> mask) {
  static_assert(kMaskBytesPerThread == sizeof(uint4));
  __shared__ TileBits<kMaxThreads * kMaskBytesPerThread * 8> kept;
  __shared__ typename DrawnMask<Index>::Cache cache;

  const float ratio = *operands.ratio;
  const Index part_size = operands.part_size.value();
  const Index padding = operands.row_bytes.value() * 8 - part_size;
  const auto element_at = [&](Index byte, unsigned bit) {
    const Index column = operands.row_bytes.peel(byte);
    return byte * part_size + smaller<Index>(column * 8 + bit, part_size - 1);
  };

  const unsigned tile = blockDim.x * kMaskBytesPerThread;
  for (Index start = Index{blockIdx.x} * tile; start < operands.count; start += Index{gridDim.x} * tile) {
    const auto size = static_cast<unsigned>(smaller<Index>(operands.count - start, tile));
    const Index first = element_at(start, 0), last = element_at(start + size - 1, 7);
    mask.prepare(cache, first, last);
    kept.fill(0);
    __syncthreads();

    if (is_valid_ratio(ratio)) {
      const uint32_t threshold = keep_threshold(ratio, *operands.active);
      kept.gather(
          mask.segments, first, last,
          [&](const Segment<Index>& segment) { return mask.bits(cache, segment, threshold); },
          [&](Index element) { return element + operands.part_size.divide(element) * padding - start * 8; });
    }
    __syncthreads();

    uint8_t* bytes = operands.bytes + start;
    const unsigned vectors = operands.aligned ? size / kMaskBytesPerThread : 0;
    if (threadIdx.x < vectors) {
      const auto word = [&](unsigned i) { return kept.from((threadIdx.x * 4 + i) * kWordBits); };
      reinterpret_cast<uint4*>(bytes)[threadIdx.x] = {word(0), word(1), word(2), word(3)};
    }
    ONNXDROP_ROLLED
    for (unsigned i = vectors * kMaskBytesPerThread + threadIdx.x; i < size; i += blockDim.x) {
      bytes[i] = static_cast<uint8_t>(kept.from(i * 8));
    }
    __syncthreads();
  }
}

bool is_aligned(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % sizeof(uint4) == 0; }

// Calls `body` with the narrowest index type that has a bit to spare after `count`, and after a tile more.
template <class Body>
void with_index_type(int64_t count, Body body) {
  constexpr int64_t kNarrowLimit = (int64_t{1} << 31) - (1 << 16);
  if (count > kNarrowLimit || launch_shape.wide_indices) {
    body(uint64_t{});
  } else {
    body(uint32_t{});
  }
}

template <template <class> class Mask>
void launch_scale(const DropoutCall& call, const Executor& executor) {
  with_float_type(call.dtype, [&](auto element) {
    with_index_type(call.layout.count, [&](auto index) {
      using T = decltype(element);
      using Index = decltype(index);
      const Operands<T, Index> operands{static_cast<const T*>(call.x),
                                        static_cast<T*>(call.y),
                                        Scalar<float>::from(call.ratio, call.scalars_on_host),
                                        Scalar<bool>::from(call.active, call.scalars_on_host),
                                        static_cast<Index>(call.layout.count),
                                        call.variant,
                                        call.forward,
                                        is_aligned(call.x) && is_aligned(call.y)};
      const int64_t tiles = ceil_div(call.layout.count, launch_shape.threads * kElementsPerThread<T>);
      launch(scale_kernel<T, Index, Mask<Index>>, tiles, executor.stream, operands, Mask<Index>(call));
    });
  });
}

void launch_mask(const DropoutCall& call, const Executor& executor) {
  const int64_t row_bytes = mask_row_bytes(call.layout), count = call.layout.parts * row_bytes;
  with_index_type(count * 8, [&](auto index) {
    using Index = decltype(index);
    const MaskOperands<Index> operands{static_cast<uint8_t*>(call.y),
                                       call.ratio,
                                       call.active,
                                       static_cast<Index>(count),
                                       Divisor<Index>(row_bytes),
                                       Divisor<Index>(call.layout.part_size),
                                       is_aligned(call.y)};
    const int64_t tiles = ceil_div(count, launch_shape.threads * kMaskBytesPerThread);
    launch(mask_kernel<Index>, tiles, executor.stream, operands, DrawnMask<Index>(call));
  });
}

}  // namespace

const DropoutKernels& dropout_kernels() {
  static constexpr DropoutKernels kernels{launch_scale<DrawnMask>, launch_mask, launch_scale<StoredMask>, make_seeder};
  return kernels;
}

}  // namespace onnxdrop::cuda
