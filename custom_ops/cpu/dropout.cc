// The operators of ai.onnxdrop on the CPU: tasks for the threads, and in each task tiles that are masked, then scaled.
#include "cpu/dropout.h"

#include <algorithm>
#include <utility>

#include "cpu/masks.h"

namespace onnxdrop::cpu {
namespace {

// Several times the work that it takes to wake a thread.
constexpr int64_t kTaskElements = 1 << 15;

const Primitives& primitives() {
#ifdef ONNXDROP_X86
  if (instruction_set() == InstructionSet::kAvx512) return avx512_primitives();
  if (instruction_set() == InstructionSet::kAvx2) return avx2_primitives();
#endif
  return portable_primitives();
}

// Calls `body(first, end)` for ranges of `size` that cover `count`. The last takes in a remainder of under half that.
template <class Body>
void for_ranges(const Executor& executor, int64_t count, int64_t size, Body body) {
  const int64_t tasks = std::max<int64_t>(1, (count + size / 2) / size);
  executor.parallel_for(tasks, [&](int64_t task) { body(task * size, task + 1 < tasks ? (task + 1) * size : count); });
}

// A task starts with nothing to scale and ends with nothing to draw, so a large tensor gets longer ones.
int64_t task_segments(const MaskPlan& plan, int64_t count) {
  const int64_t elements = std::clamp(count / 16, kTaskElements, 4 * kTaskElements);
  return ceil_div(elements, plan.tile_elements()) * plan.tile_segments();
}

// The tensors of one call, with their element type known.
template <class T>
struct Scaler {
  const T* x;
  T* y;
  Scaling<Real<T>> scaling;
  Scale<T> scale = std::get<Scale<T>>(primitives().scale);

  explicit Scaler(const DropoutCall& call)
      : x(static_cast<const T*>(call.x)),
        y(static_cast<T*>(call.y)),
        scaling(make_scaling<Real<T>>(call.variant, *call.ratio, *call.active, call.forward)) {}

  void operator()(int64_t first, int64_t end, const uint8_t* bits) const {
    scale(x + first, y + first, bits, static_cast<int>(end - first), scaling);
  }
};

// The elements from `first` to `end`, whose mask has been drawn.
template <class T>
struct Tile {
  const Scaler<T>& scaler;
  int64_t first, end;
  TileBits bits;

  Tile(const Scaler<T>& tensors, int64_t start) : scaler(tensors), first(start), end(start) {}

  Backlog backlog() const {
    const Backlog::Work work = [](const void* closure, int offset, int count) {
      const auto& tile = *static_cast<const Tile*>(closure);
      tile.scaler(tile.first + offset, tile.first + offset + count, tile.bits + offset / 8);
    };
    return {work, this, static_cast<int>(end - first)};
  }
};

template <class T>
void keep_all(const Scaler<T>& scaler, int64_t count, const Executor& executor) {
  const bool identity = scaler.scaling.scale == 1 && !scaler.scaling.shifted;
  if (identity && scaler.x == scaler.y) return;
  for_ranges(executor, count, 4 * kTaskElements, [&](int64_t first, int64_t end) {
    if (identity) {
      std::copy(scaler.x + first, scaler.x + end, scaler.y + first);
      return;
    }
    TileBits ones;
    std::memset(ones, 0xFF, sizeof ones);
    for (; first < end; first += kMaxTileElements) scaler(first, std::min(end, first + kMaxTileElements), ones);
  });
}

void dropout(const DropoutCall& call, const Executor& executor) {
  with_float_type(call.dtype, [&](auto type) {
    const Scaler<decltype(type)> scaler(call);
    if (keep_threshold(*call.ratio, *call.active) == 0) return keep_all(scaler, call.layout.count, executor);
    const MaskPlan plan(call, primitives(), executor);
    for_ranges(executor, plan.segments(), task_segments(plan, call.layout.count),
               [&](int64_t segment, int64_t end_segment) {
                 MaskStream stream(plan, segment);
                 Tile tile(scaler, plan.first_element(segment));
                 while (segment < end_segment) {
                   const auto count = static_cast<int>(std::min<int64_t>(plan.tile_segments(), end_segment - segment));
                   segment += count;
                   stream.draw(count, tile.backlog());
                   BitWriter writer(tile.bits);
                   stream.write(count, writer);
                   tile.first = std::exchange(tile.end, plan.first_element(segment));
                 }
                 tile.backlog().finish();
               });
  });
}

void mask_all_kept(const Layout& layout, uint8_t* out) {
  const int64_t bytes = mask_row_bytes(layout);
  const auto last = static_cast<uint8_t>(0xFF >> (8 * bytes - layout.part_size));
  std::fill_n(out, layout.parts * bytes, uint8_t{0xFF});
  for (int64_t part = 1; part <= layout.parts; ++part) out[part * bytes - 1] = last;
}

void mask(const DropoutCall& call, const Executor& executor) {
  if (keep_threshold(*call.ratio, *call.active) == 0) return mask_all_kept(call.layout, static_cast<uint8_t*>(call.y));
  const MaskPlan plan(call, primitives(), executor);
  const int64_t part_segments = plan.segments() / call.layout.parts;
  // The bits between two paddings.
  const int64_t stretch = call.layout.part_size % 8 ? part_segments : plan.segments();
  for_ranges(executor, plan.segments(), task_segments(plan, call.layout.count),
             [&](int64_t segment, int64_t end_segment) {
               // No two threads may write one byte.
               segment = plan.byte_aligned(segment);
               end_segment = plan.byte_aligned(end_segment);
               uint8_t* out = static_cast<uint8_t*>(call.y) + mask_bit(call.layout, plan.first_element(segment)) / 8;
               int64_t before_padding = stretch - segment % stretch;
               MaskStream stream(plan, segment);
               TileBits bits;
               BitWriter writer(bits);
               while (segment < end_segment) {
                 auto count = static_cast<int>(std::min<int64_t>(plan.tile_segments(), end_segment - segment));
                 segment += count;
                 stream.draw(count, {});
                 while (count >= before_padding) {
                   stream.write(static_cast<int>(before_padding), writer);
                   writer.pad();
                   count -= static_cast<int>(before_padding);
                   before_padding = stretch;
                 }
                 stream.write(count, writer);
                 before_padding -= count;
                 out = std::copy(bits, writer.end(), out);
                 writer.move_to(bits);
               }
             });
}

// Writes the stored bits of the elements from `first` to `end`, in the tensor's order.
void gather_bits(const DropoutCall& call, int64_t first, int64_t end, uint8_t* bits) {
  const Layout& layout = call.layout;
  const uint8_t* const stored = call.mask;
  const int64_t row_bits = 8 * mask_row_bytes(layout), size = layout.parts * mask_row_bytes(layout);
  if (layout.run == row_bits) {
    std::copy(stored + first / 8, stored + end / 8, bits);
    return;
  }
  BitWriter writer(bits);
  int64_t part = first / layout.run % layout.parts;
  int64_t run_start = first / layout.run / layout.parts * layout.run;
  for (int64_t in_run = first % layout.run; first < end; in_run = 0) {
    int64_t left = std::min(layout.run - in_run, end - first);
    first += left;
    for (int64_t bit = part * row_bits + run_start + in_run; left > 0; left -= kMaxBits, bit += kMaxBits) {
      const auto count = static_cast<int>(std::min<int64_t>(left, kMaxBits));
      writer.append(read_bits(stored, size, bit, count), count);
    }
    if (++part == layout.parts) {
      part = 0;
      run_start += layout.run;
    }
  }
}

void apply(const DropoutCall& call, const Executor& executor) {
  with_float_type(call.dtype, [&](auto type) {
    const Scaler<decltype(type)> scaler(call);
    if (!*call.active) return keep_all(scaler, call.layout.count, executor);
    for_ranges(executor, call.layout.count, 2 * kTaskElements, [&](int64_t first, int64_t task_end) {
      TileBits bits;
      for (; first < task_end; first += kMaxTileElements) {
        const int64_t end = std::min(task_end, first + kMaxTileElements);
        gather_bits(call, first, end, bits);
        scaler(first, end, bits);
      }
    });
  });
}

}  // namespace

const DropoutKernels& dropout_kernels() {
  static constexpr DropoutKernels kernels{dropout, mask, apply, nullptr};
  return kernels;
}

}  // namespace onnxdrop::cpu
