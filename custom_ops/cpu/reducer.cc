// Shares the reducer among threads. Each sum has one owner, which adds the samples in their order. So neither the
// tiles nor the threads change a bit of any result.
#include "cpu/reducer.h"

#include <memory>
#include <vector>

#include "cpu/instruction_set.h"
#include "cpu/reducer_tiles.h"
#include "cpu/tasks.h"

namespace onnxdrop::cpu {
namespace {

// Values that are worth handing to another thread: about 20 microseconds.
constexpr double kGrain = 1 << 13;
// What it costs to start on a row of values, as a number of them.
constexpr int64_t kRowCost = 8;
// The classes in a tile of one place. Statistics sums over each such tile first, so this fixes its rounding.
constexpr int64_t kLongestTile = 1024;
// Working memory in doubles: on the stack, for a tile that should stay in the cache, and for all threads together.
constexpr int64_t kSmallMemory = 1 << 12, kTileMemory = 1 << 16, kSharedMemory = 1 << 18;
// The samples that a tile of several places takes at a time, at most.
constexpr int64_t kLongestRound = 16;
// With fewer groups than this, threads share the samples and classes of each.
constexpr int64_t kManyGroups = 16;

const TileKernels& tile_kernels(const Reduction& r) {
  const InstructionSet set = instruction_set();
  if (set == InstructionSet::kPortable) return portable_tile_kernels();
  // Rows that short would leave most of a wider vector empty.
  const bool is_short = (r.places == 1 ? r.classes : r.places) < kPadding;
  return set == InstructionSet::kAvx2 || is_short ? avx2_tile_kernels() : avx512_tile_kernels();
}

// Doubles with no value yet, which start at a cache line.
class Memory {
 public:
  explicit Memory(int64_t size) : large_(size > kSmallMemory ? new Line[ceil_div(size, kPadding)] : nullptr) {}
  double* data() { return reinterpret_cast<double*>(large_ ? large_.get() : small_); }

 private:
  struct alignas(64) Line {
    double values[kPadding];
  };
  Line small_[kSmallMemory / kPadding];
  std::unique_ptr<Line[]> large_;
};

// Calls body(span) for parts of `count` things, which together cost as much as `values` values.
template <class Body>
void for_each_share(const Executor& executor, int64_t count, double values, Body body) {
  const int64_t tasks = std::min(count, task_count(values / kGrain, 8));
  run_tasks(executor, tasks, [&](int64_t task) { body(share(count, tasks, task)); });
}

// The cost of `rows` rows of a group, each with all its classes and places.
double cost(const Reduction& r, int64_t rows) { return static_cast<double>(rows) * (r.classes * r.places + kRowCost); }

// Some groups, cut into tiles. A group with no classes still has tiles.
class Tiling {
 public:
  Tiling(const Reduction& r, int64_t classes, int64_t places)
      : r_(r),
        classes_(std::max<int64_t>(classes, 1)),
        places_(places),
        down_(std::max<int64_t>(ceil_div(r.classes, classes_), 1)),
        across_(ceil_div(r.places, places)) {}

  // For work in which the classes need not meet.
  explicit Tiling(const Reduction& r) : Tiling(r, kLongestTile / std::min(r.places, kWidestTile), kWidestTile) {}

  int64_t in_group() const { return down_ * across_; }
  int64_t count() const { return r_.groups * in_group(); }
  Tile operator[](int64_t index) const {
    const int64_t first_class = index / across_ % down_ * classes_, first_place = index % across_ * places_;
    return {index / in_group(),
            {first_class, std::min(first_class + classes_, r_.classes)},
            {first_place, std::min(first_place + places_, r_.places)}};
  }

 private:
  Reduction r_;
  int64_t classes_, places_, down_, across_;
};

void add_separately(const AccumulateCall& call, const Executor& executor) {
  const Reduction& r = call.reduction;
  const Tiling tiles(r);
  // Moments alone are much cheaper than logarithms.
  const double values = cost(r, call.samples * r.groups) / (r.is_independent() ? 1 : 4);
  for_each_share(executor, tiles.count(), values, [&](Span mine) {
    for (int64_t i = mine.begin; i < mine.end; ++i) tile_kernels(r).add_separately(call, tiles[i]);
  });
}

void add_places(const AccumulateCall& call, const Executor& executor) {
  const Reduction& r = call.reduction;
  const int64_t longest = std::clamp<int64_t>(kTileMemory / tile_memory(1, r.classes, 1), 1, kLongestRound);
  const int64_t round = ceil_div(call.samples, ceil_div(call.samples, longest));
  int64_t width = kWidestTile;
  while (width > 2 * kPadding && tile_memory(round, r.classes, width) > kTileMemory) width /= 2;
  // A small map with many samples must still give each thread a tile.
  const double values = cost(r, call.samples * r.groups);
  const int64_t wanted = task_count(values / kGrain, 2);
  while (width > 2 * kPadding && r.groups * ceil_div(r.places, width) < wanted) width /= 2;

  const Tiling tiles(r, r.classes, width);
  for_each_share(executor, tiles.count(), values, [&](Span mine) {
    Memory memory(tile_memory(round, r.classes, std::min(width, r.places)));
    for (int64_t i = mine.begin; i < mine.end; ++i) tile_kernels(r).add_jointly(call, tiles[i], round, memory.data());
  });
}

// Room for the Rows of several groups, each with up to `round` samples.
class RowMemory {
 public:
  static int64_t row_size(const Reduction& r) { return padded(r.classes) + 2; }

  RowMemory(const Reduction& r, int64_t groups, int64_t round)
      : width_(padded(r.classes)), rows_(groups * round), round_(round), memory_(rows_ * row_size(r)) {}

  // The group is held in `slot`, and `skipped` samples of this round come before these.
  Rows rows(int64_t slot, int64_t skipped, int64_t group, Span samples) {
    const int64_t row = slot * round_ + skipped;
    double* scales = memory_.data() + rows_ * width_ + row;
    return {group, samples, memory_.data() + row * width_, scales, scales + rows_};
  }

 private:
  int64_t width_, rows_, round_;
  Memory memory_;
};

// One place, and a thread for each group.
void add_groups(const AccumulateCall& call, const Executor& executor) {
  const Reduction& r = call.reduction;
  const TileKernels& kernels = tile_kernels(r);
  const int64_t round = std::min(call.samples, std::max<int64_t>(kSmallMemory / RowMemory::row_size(r), 4));
  for_each_share(executor, r.groups, cost(r, call.samples * r.groups), [&](Span mine) {
    RowMemory memory(r, 1, round);
    for (int64_t group = mine.begin; group < mine.end; ++group) {
      kernels.add_separately(call, {group, {0, r.classes}, {0, 1}});
      for (int64_t done = 0; done < call.samples; done += round) {
        const Rows rows = memory.rows(0, 0, group, {done, std::min(done + round, call.samples)});
        kernels.read_rows(call, rows);
        kernels.add_rows(call, rows, {0, r.classes});
      }
    }
  });
}

// One place, and few groups. Threads share the rows to read them, and then the classes to add them.
void add_shared_groups(const AccumulateCall& call, const Executor& executor) {
  const Reduction& r = call.reduction;
  const TileKernels& kernels = tile_kernels(r);
  add_separately(call, executor);
  const int64_t rows_held = std::max<int64_t>(kSharedMemory / RowMemory::row_size(r), kManyGroups / 2);
  const int64_t round = std::clamp<int64_t>(rows_held / r.groups, 1, call.samples);
  RowMemory memory(r, r.groups, round);
  const Tiling tiles(r);
  for (int64_t done = 0; done < call.samples; done += round) {
    const int64_t samples = std::min(round, call.samples - done);
    const double values = cost(r, r.groups * samples);
    for_each_share(executor, r.groups * samples, values, [&](Span mine) {
      for (int64_t row = mine.begin, size; row < mine.end; row += size) {
        const int64_t group = row / samples, skipped = row % samples;
        size = std::min({samples - skipped, mine.end - row, ceil_div(kSmallMemory, RowMemory::row_size(r))});
        kernels.read_rows(call, memory.rows(group, skipped, group, {done + skipped, done + skipped + size}));
      }
    });
    for_each_share(executor, tiles.count(), values / 4, [&](Span mine) {
      for (int64_t i = mine.begin; i < mine.end; ++i) {
        const Tile tile = tiles[i];
        kernels.add_rows(call, memory.rows(tile.group, 0, tile.group, {done, done + samples}), tile.classes);
      }
    });
  }
}

// Last of all, since the other sums look at the old counts.
void add_counts(const AccumulateCall& call, const Executor& executor) {
  const Reduction& r = call.reduction;
  const Tiling tiles(r, r.classes, kSmallMemory);
  for_each_share(executor, tiles.count(), static_cast<double>(r.groups * r.places) / 8, [&](Span mine) {
    for (int64_t i = mine.begin; i < mine.end; ++i) {
      const Tile tile = tiles[i];
      const int64_t first = r.in_sums(tile.group, 0, tile.places.begin);
      for (int64_t at = first; at < first + tile.places.size(); ++at) {
        call.new_sums[at] = (call.sums ? call.sums[at] : 0) + static_cast<double>(call.samples);
      }
    }
  });
}

void accumulate(const AccumulateCall& call, const Executor& executor) {
  const Reduction& r = call.reduction;
  if (call.samples == 0) {
    if (!call.sums) std::fill_n(call.new_sums, r.sums_size(), 0.0);
    if (call.sums && call.sums != call.new_sums) std::copy_n(call.sums, r.sums_size(), call.new_sums);
    return;
  }
  if (!r.is_joint()) {
    add_separately(call, executor);
  } else if (r.places > 1) {
    add_places(call, executor);
  } else if (r.groups >= kManyGroups || cost(r, call.samples * r.groups) < 2 * kGrain) {
    add_groups(call, executor);
  } else {
    add_shared_groups(call, executor);
  }
  add_counts(call, executor);
}

void statistics(const StatisticsCall& call, const Executor& executor) {
  const Reduction& r = call.reduction;
  const TileKernels& kernels = tile_kernels(r);
  const Tiling tiles = r.is_joint() && r.places > 1 ? Tiling(r, r.classes, kWidestTile) : Tiling(r);
  const bool in_parts = r.is_joint() && r.places == 1 && tiles.in_group() > 1;
  std::vector<ClassTotals> parts(in_parts ? tiles.count() : 0);
  for_each_share(executor, tiles.count(), 2 * cost(r, r.groups), [&](Span mine) {
    for (int64_t i = mine.begin; i < mine.end; ++i) {
      const Tile tile = tiles[i];
      if (r.places > 1) {
        kernels.describe_places(call, tile);
      } else if (const ClassTotals totals = kernels.describe_classes(call, tile); in_parts) {
        parts[i] = totals;
      } else if (r.is_joint()) {
        kernels.describe_group(call, tile.group, totals);
      }
    }
  });
  for (int64_t group = 0; in_parts && group < r.groups; ++group) {
    ClassTotals totals{};
    for (int64_t i = group * tiles.in_group(); i < (group + 1) * tiles.in_group(); ++i) {
      totals = {totals.a + parts[i].a, totals.b + parts[i].b};
    }
    kernels.describe_group(call, group, totals);
  }
}

}  // namespace

const ReducerKernels& reducer_kernels() {
  static constexpr ReducerKernels kKernels{accumulate, statistics};
  return kKernels;
}

}  // namespace onnxdrop::cpu
