// Cuts a layer into pieces that fit the cache. A pixel's bits do not depend on the cuts, or on the instruction set.
#include "cpu/conv.h"

#include <cmath>
#include <limits>
#include <vector>

#include "core/host_device.h"
#include "cpu/conv_piece.h"
#include "cpu/resample.h"
#include "cpu/tasks.h"
#include "cpu/transpose.h"

namespace onnxdrop::cpu {
namespace {

// Vector operations that are worth handing to another thread: about 10 microseconds.
constexpr double kGrain = 1 << 16;
constexpr double kMeasuredGrain = 1 << 16;
constexpr int64_t kTasksPerThread = 4;
// A patch should stay in the second cache, beside some of the weights.
constexpr int64_t kPatchBytes = 1 << 18;
// With fewer pixels in a piece, reading the weights takes longer than using them.
constexpr int64_t kLeastPixels = 96;
// Pieces share out the panels in sets that fill the widest tile.
constexpr int64_t kPanelSet = 4;

constexpr float kTopLevel = 255;
// Keeps the inverse of a step finite.
constexpr float kLeastReach = 1e-30f;

LayerLoops layer_loops() {
#ifdef ONNXDROP_X86
  const ProductInstructions best = product_instructions();
  if (best.set == InstructionSet::kAvx512) return avx512_layer_loops(best.vnni);
  if (best.set == InstructionSet::kAvx2) return avx2_layer_loops(best.vnni);
#endif
  return portable_layer_loops();
}

Levels levels_of(const Range* parts, int64_t count) {
  Range all{0, 0};
  bool is_finite = true;
  for (const Range* part = parts; part < parts + count; ++part) {
    is_finite &= !std::isnan(part->low);
    all = {std::min(all.low, part->low), std::max(all.high, part->high)};
  }
  const float reach = std::max(all.high - all.low, kLeastReach), factor = kTopLevel / reach;
  if (!is_finite || std::isinf(reach)) return {0, std::numeric_limits<float>::quiet_NaN(), 0};
  return {factor, reach / kTopLevel, static_cast<int32_t>(std::nearbyint(-all.low * factor))};
}

std::vector<Levels> measure(const LayerCall& call, const LayerLoops& loops, const Executor& executor) {
  const int64_t pixels = call.input_pixels();
  const auto values = static_cast<double>(call.samples * pixels * call.channels);
  const int64_t tasks = task_count(values / kMeasuredGrain, kTasksPerThread);
  const int64_t parts = std::min(pixels, ceil_div(tasks, call.samples));
  std::vector<Range> ranges(call.samples * parts);
  executor.parallel_for(tasks, [&](int64_t task) {
    const Span own = share(call.samples * parts, tasks, task);
    for (int64_t i = own.begin; i < own.end; ++i) {
      ranges[i] = loops.measure(call, i / parts, share(pixels, parts, i % parts));
    }
  });
  std::vector<Levels> levels(call.samples);
  for (int64_t i = 0; i < call.samples; ++i) levels[i] = levels_of(&ranges[i * parts], parts);
  return levels;
}

// Into how many parts each axis of a sample's positions is cut, and its panels.
struct Cuts {
  int64_t parts[kMapAxes] = {1, 1, 1}, panel_parts = 1;

  int64_t count() const { return parts[0] * parts[1] * parts[2] * panel_parts; }
};

Cuts cuts_for(const LayerCall& call, int64_t panel_sets, int64_t tasks) {
  int64_t positions = 1, position_bytes = call.channels * (call.kind == LayerKind::kLevels ? 1 : sizeof(float));
  for (const MapAxis& axis : call.axes) {
    positions *= axis.positions;
    position_bytes *= std::max<int64_t>(axis.stride, 1);
  }
  const int64_t wanted = ceil_div(tasks, call.samples);
  const int64_t fitting = kPatchBytes / (position_bytes + int64_t{sizeof(Pixel)});
  const int64_t most = std::max(kLeastPixels, std::min(fitting, ceil_div(positions, wanted)));
  Cuts cuts;
  int64_t sizes[kMapAxes] = {call.axes[0].positions, call.axes[1].positions, call.axes[2].positions};
  while (sizes[0] * sizes[1] * sizes[2] > most + most / 4) {
    // Short sides add the most overlap to a patch, and the last axis gives the longest runs in memory.
    const int outer = sizes[0] >= sizes[1] ? 0 : 1, i = sizes[2] > 8 * sizes[outer] ? 2 : outer;
    cuts.parts[i] = ceil_div(call.axes[i].positions, sizes[i] - 1);
    sizes[i] = ceil_div(call.axes[i].positions, cuts.parts[i]);
  }
  if (mixes_channels(call.kind)) cuts.panel_parts = std::min(panel_sets, ceil_div(wanted, cuts.count()));
  return cuts;
}

void layer(const LayerCall& call, const Executor& executor) {
  const LayerLoops loops = layer_loops();
  const auto levels = call.kind == LayerKind::kLevels ? measure(call, loops, executor) : std::vector<Levels>();
  const int64_t panels = call.groups * panel_count(call.columns / call.groups), sets = ceil_div(panels, kPanelSet);
  // Each step of a window is one operation, and finishing a vector is about eight.
  double work = static_cast<double>(call.samples * panels * (call.taps() * call.group_words() + 8));
  for (const MapAxis& axis : call.axes) work *= static_cast<double>(axis.output);
  const int64_t wanted = task_count(work / kGrain, kTasksPerThread);
  const Cuts cuts = cuts_for(call, sets, wanted);
  const int64_t pieces = call.samples * cuts.count(), tasks = std::min(pieces, task_count(work / kGrain, 16));
  run_tasks(executor, tasks, [&](int64_t task) {
    static thread_local Patch patch;
    const Span own = share(pieces, tasks, task);
    for (int64_t index = own.begin; index < own.end; ++index) {
      Piece piece{};
      int64_t rest = index;
      for (int i = kMapAxes - 1; i >= 0; --i) {
        piece.positions[i] = share(call.axes[i].positions, cuts.parts[i], rest % cuts.parts[i]);
        rest /= cuts.parts[i];
      }
      // Pieces that follow each other read the same weights.
      piece.sample = rest % call.samples;
      const Span chosen = share(sets, cuts.panel_parts, rest / call.samples);
      piece.panels = {chosen.begin * kPanelSet, std::min(panels, chosen.end * kPanelSet)};
      if (!levels.empty()) piece.levels = levels[piece.sample];
      loops.compute(call, piece, patch);
    }
  });
}

}  // namespace

const ConvKernels& conv_kernels() {
  static constexpr ConvKernels kKernels{layer, resample, transpose};
  return kKernels;
}

}  // namespace onnxdrop::cpu
