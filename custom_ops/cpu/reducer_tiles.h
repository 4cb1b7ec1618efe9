// What each instruction set provides for the reducer: single-threaded work on one tile of one group.
// Vectors lie along the places, or along the classes where there is only one place.
#pragma once

#include "core/reducer.h"
#include "cpu/span.h"

namespace onnxdrop::cpu {

struct Tile {
  int64_t group;
  Span classes, places;
};

// Rows of working memory are padded to a multiple of this many elements, so that they hold whole vectors.
constexpr int64_t kPadding = 16;
inline int64_t padded(int64_t size) { return ceil_div(size, kPadding) * kPadding; }
// Rows of places may hold floats, of which a vector has twice as many.
inline int64_t padded_places(int64_t size) { return ceil_div(size, 2 * kPadding) * 2 * kPadding; }

// Some samples of a group that has one place, between reading them and adding them.
struct Rows {
  int64_t group;
  Span samples;
  double* terms;            // [samples, padded(classes)]
  double *scales, *scores;  // [samples]
};

// What Statistics sums over the classes of a group that has one place.
struct ClassTotals {
  double a, b;
};

// None of these changes the counts, which say whether a sample is the first.
struct TileKernels {
  // The moments, and the other sums of an independent reading.
  void (*add_separately)(const AccumulateCall& call, const Tile& tile);
  // Every sum of a joint reading with several places, for a tile of all classes. `memory` has tile_memory() doubles.
  void (*add_jointly)(const AccumulateCall& call, const Tile& tile, int64_t round, double* memory);
  // A joint reading with one place takes two steps besides add_separately.
  void (*read_rows)(const AccumulateCall& call, const Rows& rows);
  void (*add_rows)(const AccumulateCall& call, const Rows& rows, Span classes);

  // With several places. The tile of a joint reading has all classes.
  void (*describe_places)(const StatisticsCall& call, const Tile& tile);
  // With one place. A joint reading then needs describe_group, with the totals of all its tiles.
  ClassTotals (*describe_classes)(const StatisticsCall& call, const Tile& tile);
  void (*describe_group)(const StatisticsCall& call, int64_t group, ClassTotals totals);
};

// The most places in a tile.
constexpr int64_t kWidestTile = 512;

// For `round` samples at a time: each has a row for every class, and one of scales. A cache line between the samples
// keeps them from competing for one set of the cache.
inline int64_t tile_memory(int64_t round, int64_t classes, int64_t places) {
  return round * ((classes + 1) * padded_places(places) + 2 * kPadding);
}

const TileKernels& portable_tile_kernels();
const TileKernels& avx2_tile_kernels();
const TileKernels& avx512_tile_kernels();

}  // namespace onnxdrop::cpu
