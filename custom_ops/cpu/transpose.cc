// A map's sides are often powers of two, so its channels compete for the same places in the cache. Each block
// therefore reads whole lines of the cache, and then writes whole lines. The runtime's own is several times slower.
#include "cpu/transpose.h"

#include <cstring>

#include "core/host_device.h"
#include "cpu/instruction_set.h"
#include "cpu/tasks.h"

#ifdef ONNXDROP_X86
#include <xmmintrin.h>
#endif

namespace onnxdrop::cpu {
namespace {

// Values that are worth handing to another thread.
constexpr double kGrain = 1 << 15;
constexpr int64_t kTasksPerThread = 4;
constexpr int64_t kSide = 16;

void move_part(const float* x, int64_t x_stride, int64_t rows, int64_t columns, float* y, int64_t y_stride) {
  for (int64_t column = 0; column < columns; ++column) {
    for (int64_t row = 0; row < rows; ++row) y[column * y_stride + row] = x[row * x_stride + column];
  }
}

void move_block(const float* x, int64_t x_stride, float* y, int64_t y_stride) {
  alignas(64) float block[kSide][kSide];
  for (int64_t row = 0; row < kSide; row += 4, x += 4 * x_stride) {
#ifdef ONNXDROP_X86
    for (int64_t column = 0; column < kSide; column += 4) {
      __m128 a = _mm_loadu_ps(x + column), b = _mm_loadu_ps(x + x_stride + column);
      __m128 c = _mm_loadu_ps(x + 2 * x_stride + column), d = _mm_loadu_ps(x + 3 * x_stride + column);
      _MM_TRANSPOSE4_PS(a, b, c, d);
      _mm_store_ps(&block[column][row], a), _mm_store_ps(&block[column + 1][row], b);
      _mm_store_ps(&block[column + 2][row], c), _mm_store_ps(&block[column + 3][row], d);
    }
#else
    move_part(x, x_stride, 4, kSide, &block[0][0] + row, kSide);
#endif
  }
  for (int64_t column = 0; column < kSide; ++column) std::memcpy(y + column * y_stride, block[column], sizeof block[0]);
}

}  // namespace

void transpose(const TransposeCall& call, const Executor& executor) {
  const int64_t rows = call.rows, columns = call.columns;
  // A strip holds all of the shorter side.
  const bool is_tall = rows > columns;
  const int64_t per_sample = ceil_div(std::max(rows, columns), kSide), strips = call.samples * per_sample;
  const auto values = static_cast<double>(call.samples * rows * columns);
  const int64_t tasks = std::min(strips, task_count(values / kGrain, kTasksPerThread));
  executor.parallel_for(tasks, [&](int64_t task) {
    const Span own = share(strips, tasks, task);
    for (int64_t strip = own.begin; strip < own.end; ++strip) {
      const int64_t start = strip / per_sample * rows * columns, along = strip % per_sample * kSide;
      for (int64_t across = 0; across < std::min(rows, columns); across += kSide) {
        const int64_t row = is_tall ? along : across, column = is_tall ? across : along;
        const float* x = call.x + start + row * columns + column;
        float* y = call.y + start + column * rows + row;
        if (row + kSide <= rows && column + kSide <= columns) {
          move_block(x, columns, y, rows);
        } else {
          move_part(x, columns, std::min(kSide, rows - row), std::min(kSide, columns - column), y, rows);
        }
      }
    }
  });
}

}  // namespace onnxdrop::cpu
