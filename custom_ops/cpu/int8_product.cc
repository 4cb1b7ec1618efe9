// The product itself, for AVX2 without VNNI. There the runtime widens every sum of two products with a second
// multiplication. The weights here are bounded so that eight products fit 16 bits, which saves three of those in four.
#include "cpu/int8_product.h"

#include <cstring>

#include "cpu/instruction_set.h"
#include "cpu/tasks.h"

#ifdef ONNXDROP_X86
#define ONNXDROP_TARGET ONNXDROP_AVX2
#include "cpu/intrinsics.h"
#endif

namespace onnxdrop::cpu {
namespace {

// Products that are worth handing to another thread: about 20 microseconds.
constexpr double kGrain = 1 << 19;
constexpr int64_t kTasksPerThread = 8;
// The levels that meet each panel in turn, and so should stay in the second cache.
constexpr int64_t kBlockBytes = 1 << 17;
constexpr int kTileRows = 4;
// The bytes of a panel that one run of kDepthRun levels meets.
constexpr int64_t kRunBytes = kPanelColumns * kDepthRun;

// Unsigned, so that weights which break the bound give wrong numbers and nothing worse.
struct alignas(32) Tile {
  uint32_t sums[kTileRows][kPanelColumns];
};

void sum_portable(const uint8_t* levels, int64_t rows, int64_t depth, const int8_t* panel, Tile& tile) {
  for (int64_t row = 0; row < rows; ++row, levels += depth) {
    uint32_t sums[kPanelColumns] = {};
    for (int64_t k = 0; k < depth; k += kDepthRun) {
      const int8_t* weights = panel + k * kPanelColumns;
      for (int column = 0; column < kPanelColumns; ++column) {
        for (int i = 0; i < kDepthRun; ++i) sums[column] += levels[k + i] * weights[column * kDepthRun + i];
      }
    }
    std::memcpy(tile.sums[row], sums, sizeof sums);
  }
}

// The part of the result that one panel gives for some rows. `sum` fills a tile.
template <class Sum>
ONNXDROP_IN_CALLER void multiply_panel(const MultiplyCall& call, Span rows, int64_t panel, Sum sum) {
  const int64_t first = panel * kPanelColumns, width = std::min(kPanelColumns, call.columns - first);
  uint32_t offsets[kPanelColumns] = {};
  float steps[kPanelColumns] = {}, bias[kPanelColumns] = {};
  for (int64_t i = 0; i < width; ++i) {
    offsets[i] = static_cast<uint32_t>(call.column_sums[first + i]) * kZeroLevel;
    steps[i] = call.column_steps[first + i];
    bias[i] = call.bias[first + i];
  }
  for (int64_t top = rows.begin; top < rows.end; top += kTileRows) {
    const int64_t height = std::min<int64_t>(kTileRows, rows.end - top);
    Tile tile;
    sum(call.levels + top * call.depth, height, call.depth, call.panels + first * call.depth, tile);
    for (int64_t row = 0; row < height; ++row) {
      const float step = call.row_steps[top + row];
      float values[kPanelColumns], *y = call.y + (top + row) * call.columns + first;
      for (int i = 0; i < kPanelColumns; ++i) {
        values[i] = rescaled(static_cast<int32_t>(tile.sums[row][i] - offsets[i]), steps[i], step, bias[i]);
      }
      // The first copy has a fixed length, and so needs no call.
      if (width == kPanelColumns) {
        std::memcpy(y, values, sizeof values);
      } else {
        std::copy_n(values, width, y);
      }
    }
  }
}

void panel_portable(const MultiplyCall& call, Span rows, int64_t panel) {
  multiply_panel(call, rows, panel, sum_portable);
}

#ifdef ONNXDROP_X86
template <int kRows>
ONNXDROP_INLINE void sum_rows(const uint8_t* levels, int64_t depth, const int8_t* panel, Tile& tile) {
  constexpr int kVectors = kRunBytes / sizeof(__m256i);
  const __m256i ones = _mm256_set1_epi16(1);
  __m256i wide[kRows * kVectors] = {};
  for (const uint8_t* end = levels + depth; levels < end; levels += kBoundedDepth) {
    __m256i narrow[kRows][kVectors] = {};
    ONNXDROP_UNROLL
    for (int run = 0; run < kBoundedDepth / kDepthRun; ++run, panel += kRunBytes) {
      const auto* from = reinterpret_cast<const __m256i*>(panel);
      const __m256i weights[kVectors] = {_mm256_loadu_si256(from), _mm256_loadu_si256(from + 1)};
      ONNXDROP_UNROLL
      for (int row = 0; row < kRows; ++row) {
        int32_t four;
        std::memcpy(&four, levels + row * depth + run * kDepthRun, sizeof four);
        const __m256i spread = _mm256_set1_epi32(four);
        ONNXDROP_UNROLL
        for (int i = 0; i < kVectors; ++i) {
          narrow[row][i] = _mm256_add_epi16(narrow[row][i], _mm256_maddubs_epi16(spread, weights[i]));
          ONNXDROP_PIN(narrow[row][i]);
        }
      }
    }
    ONNXDROP_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      wide[i] = _mm256_add_epi32(wide[i], _mm256_madd_epi16(narrow[i / kVectors][i % kVectors], ones));
    }
  }
  std::memcpy(tile.sums, wide, sizeof wide);
}

ONNXDROP_AVX2 void sum_avx2(const uint8_t* levels, int64_t rows, int64_t depth, const int8_t* panel, Tile& tile) {
  switch (rows) {
    case 1:
      return sum_rows<1>(levels, depth, panel, tile);
    case 2:
      return sum_rows<2>(levels, depth, panel, tile);
    case 3:
      return sum_rows<3>(levels, depth, panel, tile);
    default:
      return sum_rows<kTileRows>(levels, depth, panel, tile);
  }
}

ONNXDROP_AVX2 void panel_avx2(const MultiplyCall& call, Span rows, int64_t panel) {
  multiply_panel(call, rows, panel, sum_avx2);
}
#endif

}  // namespace

void multiply_levels(const MultiplyCall& call, const Executor& executor) {
  auto multiply = panel_portable;
#ifdef ONNXDROP_X86
  if (instruction_set() != InstructionSet::kPortable) multiply = panel_avx2;
#endif
  const int64_t panels = panel_count(call.columns);
  const int64_t height = std::max<int64_t>(1, kBlockBytes / call.depth / kTileRows) * kTileRows;
  // A piece is one block of rows with one panel.
  const int64_t pieces = (call.rows + height - 1) / height * panels;
  const double work = static_cast<double>(call.rows * call.depth) * static_cast<double>(call.columns);
  const int64_t tasks = std::min(pieces, task_count(work / kGrain, kTasksPerThread));
  executor.parallel_for(tasks, [&](int64_t task) {
    const Span own = share(pieces, tasks, task);
    for (int64_t piece = own.begin; piece < own.end; ++piece) {
      const int64_t top = piece / panels * height;
      multiply(call, {top, std::min(call.rows, top + height)}, piece % panels);
    }
  });
}

}  // namespace onnxdrop::cpu
