// Plain loops, which the compiler vectorises once for each instruction set. Every one gives the same bits.
#include "cpu/int8.h"

#include <cstring>
#include <limits>
#include <memory>

#include "core/host_device.h"
#include "cpu/instruction_set.h"
#include "cpu/int8_product.h"
#include "cpu/tasks.h"

namespace onnxdrop::cpu {
namespace {

// Values that are worth handing to another thread: about 10 microseconds.
constexpr double kGrain = 1 << 15;
constexpr int64_t kTasksPerThread = 4;

constexpr float kTopLevel = 63;
// Keeps the inverse of a row's step finite.
constexpr float kLeastReach = 1e-30f;
// Adding this rounds to a whole number, to even, and leaves that number plus kZeroLevel in the lowest byte.
constexpr float kRounder = (3 << 22) + kZeroLevel;
// Magnitudes are compared by their bits, where NaN comes after infinity and so cannot get lost.
constexpr int32_t kMagnitudeBits = 0x7FFFFFFF, kInfinityBits = 0x7F800000;

ONNXDROP_IN_CALLER int32_t larger(int32_t bits, float value) {
  const int32_t magnitude = bit_cast<int32_t>(value) & kMagnitudeBits;
  return bits > magnitude ? bits : magnitude;
}

// Two rounds of sums and differences among the quarters of `from`. Returns the bits of the largest result.
ONNXDROP_IN_CALLER int32_t mix_quarters(const float* __restrict from, int64_t width, float* __restrict first,
                                        float* __restrict second, float* __restrict third, float* __restrict fourth) {
  int32_t reach = 0;
  for (int64_t i = 0; i < width; ++i) {
    const float a = from[i], b = from[width + i], c = from[2 * width + i], d = from[3 * width + i];
    const float w = (a + c) + (b + d), x = (a + c) - (b + d), y = (a - c) + (b - d), z = (a - c) - (b - d);
    first[i] = w, second[i] = x, third[i] = y, fourth[i] = z;
    reach = std::max(reach, larger(larger(larger(larger(0, w), x), y), z));
  }
  return reach;
}

ONNXDROP_IN_CALLER int32_t mix(const float* from, int64_t size, float* to) {
  const int64_t width = size / 4;
  return mix_quarters(from, width, to, to + width, to + 2 * width, to + 3 * width);
}

ONNXDROP_IN_CALLER void round_row(const float* __restrict row, int64_t size, float factor, uint8_t* __restrict levels) {
  for (int64_t i = 0; i < size; ++i) levels[i] = static_cast<uint8_t>(bit_cast<uint32_t>(row[i] * factor + kRounder));
}

// `scratch` holds two padded rows.
ONNXDROP_IN_CALLER void quantize_rows(const QuantizeCall& call, Span rows, float* scratch) {
  const int64_t depth = call.depth, size = padded_depth(depth), quarter = size / 4, sixteenth = size / 16;
  float *halfway = scratch, *mixed = scratch + size;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const float* x = call.x + row * depth;
    if (depth < size) {
      std::fill(std::copy(x, x + depth, halfway), halfway + size, 0.0f);
      x = halfway;
    }
    mix(x, size, mixed);
    for (int64_t at = 0; at < size; at += quarter) mix(mixed + at, quarter, halfway + at);
    int32_t bits = bit_cast<int32_t>(kLeastReach);
    for (int64_t at = 0; at < size; at += sixteenth) bits = std::max(bits, mix(halfway + at, sixteenth, mixed + at));

    uint8_t* levels = call.levels + row * size;
    if (bits < kInfinityBits) {
      const float reach = bit_cast<float>(bits);
      call.steps[row] = reach / kTopLevel;
      round_row(mixed, size, kTopLevel / reach, levels);
    } else {
      call.steps[row] = std::numeric_limits<float>::quiet_NaN();
      std::memset(levels, kZeroLevel, size);
    }
  }
}

ONNXDROP_IN_CALLER void rescale_rows(const RescaleCall& call, Span rows) {
  const int64_t columns = call.columns;
  const float *column_steps = call.column_steps, *bias = call.bias;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int32_t* sums = call.sums + row * columns;
    float* y = call.y + row * columns;
    const float step = call.row_steps[row];
    for (int64_t i = 0; i < columns; ++i) y[i] = rescaled(sums[i], column_steps[i], step, bias[i]);
  }
}

struct RowLoops {
  void (*quantize)(const QuantizeCall&, Span, float*);
  void (*rescale)(const RescaleCall&, Span);
};

void quantize_portable(const QuantizeCall& call, Span rows, float* scratch) { quantize_rows(call, rows, scratch); }
void rescale_portable(const RescaleCall& call, Span rows) { rescale_rows(call, rows); }

#ifdef ONNXDROP_X86
ONNXDROP_AVX2 void quantize_avx2(const QuantizeCall& call, Span rows, float* scratch) {
  quantize_rows(call, rows, scratch);
}
ONNXDROP_AVX2 void rescale_avx2(const RescaleCall& call, Span rows) { rescale_rows(call, rows); }
#endif

RowLoops row_loops() {
#ifdef ONNXDROP_X86
  if (instruction_set() != InstructionSet::kPortable) return {quantize_avx2, rescale_avx2};
#endif
  return {quantize_portable, rescale_portable};
}

template <class Body>
void share_rows(const Executor& executor, int64_t rows, int64_t width, Body body) {
  const int64_t tasks = std::min(rows, task_count(static_cast<double>(rows * width) / kGrain, kTasksPerThread));
  run_tasks(executor, tasks, [&](int64_t index) { body(share(rows, tasks, index)); });
}

void quantize(const QuantizeCall& call, const Executor& executor) {
  struct alignas(kRowParts * sizeof(float)) Line {
    float values[kRowParts];
  };
  const RowLoops loops = row_loops();
  share_rows(executor, call.rows, call.depth, [&](Span rows) {
    const std::unique_ptr<Line[]> scratch(new Line[2 * padded_depth(call.depth) / kRowParts]);
    loops.quantize(call, rows, reinterpret_cast<float*>(scratch.get()));
  });
}

void rescale(const RescaleCall& call, const Executor& executor) {
  const RowLoops loops = row_loops();
  share_rows(executor, call.rows, call.columns, [&](Span rows) { loops.rescale(call, rows); });
}

}  // namespace

const Int8Kernels& int8_kernels() {
  static constexpr Int8Kernels kKernels{quantize, rescale, multiply_levels};
  return kKernels;
}

}  // namespace onnxdrop::cpu
