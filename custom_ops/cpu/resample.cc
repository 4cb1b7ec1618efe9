// Linear interpolation along every axis, one line of the output at a time.
#include "cpu/resample.h"

#include <vector>

#include "cpu/tasks.h"

namespace onnxdrop::cpu {
namespace {

// Values that are worth handing to another thread.
constexpr double kGrain = 1 << 15;
constexpr int64_t kTasksPerThread = 4;
// A line holds the last two axes.
constexpr int kPixels = kResampledAxes - 2, kChannels = kResampledAxes - 1;

// The values at `coordinate` among blocks of `size` values. Between two blocks they are mixed in `mixed`.
const float* block_at(const float* blocks, int64_t size, float coordinate, float* mixed) {
  const auto first = static_cast<int64_t>(coordinate);
  const float share = coordinate - static_cast<float>(first), *low = blocks + first * size;
  if (share == 0) return low;
  for (int64_t i = 0; i < size; ++i) mixed[i] = low[i] * (1 - share) + low[size + i] * share;
  return mixed;
}

// Adds the lines of the input that lie around the output line at `index`, from `axis` on.
void add_lines(const ResampleCall& call, const int64_t* index, int axis, int64_t line, float weight, float* sum) {
  const int64_t size = call.input[kPixels] * call.input[kChannels];
  if (axis == kPixels) {
    for (int64_t i = 0; i < size; ++i) sum[i] += call.x[line * size + i] * weight;
    return;
  }
  const float coordinate = call.coordinates[axis][index[axis]];
  const auto first = static_cast<int64_t>(coordinate);
  const float share = coordinate - static_cast<float>(first);
  line = line * call.input[axis] + first;
  add_lines(call, index, axis + 1, line, weight * (1 - share), sum);
  if (share != 0) add_lines(call, index, axis + 1, line + 1, weight * share, sum);
}

bool keeps_channels(const ResampleCall& call) {
  for (int64_t i = 0; i < call.output[kChannels]; ++i) {
    if (call.coordinates[kChannels][i] != static_cast<float>(i)) return false;
  }
  return call.input[kChannels] == call.output[kChannels];
}

void resample_lines(const ResampleCall& call, Span lines) {
  const int64_t channels = call.input[kChannels], columns = call.output[kChannels];
  const bool is_kept = keeps_channels(call);
  std::vector<float> sum(call.input[kPixels] * channels), pixel(channels);
  float* y = call.y + lines.begin * call.output[kPixels] * columns;
  for (int64_t line = lines.begin; line < lines.end; ++line) {
    const int64_t index[] = {line / call.output[2] / call.output[1], line / call.output[2] % call.output[1],
                             line % call.output[2]};
    std::fill(sum.begin(), sum.end(), 0.0f);
    add_lines(call, index, 0, 0, 1, sum.data());
    for (int64_t at = 0; at < call.output[kPixels]; ++at, y += columns) {
      const float* found = block_at(sum.data(), channels, call.coordinates[kPixels][at], is_kept ? y : pixel.data());
      if (!is_kept) {
        for (int64_t i = 0; i < columns; ++i) y[i] = *block_at(found, 1, call.coordinates[kChannels][i], y + i);
      } else if (found != y) {
        std::copy_n(found, columns, y);
      }
    }
  }
}

}  // namespace

void resample(const ResampleCall& call, const Executor& executor) {
  const int64_t lines = call.output[0] * call.output[1] * call.output[2];
  const auto values = static_cast<double>(lines * call.output[kPixels] * call.output[kChannels]);
  const int64_t tasks = std::min(lines, task_count(values / kGrain, kTasksPerThread));
  run_tasks(executor, tasks, [&](int64_t task) { resample_lines(call, share(lines, tasks, task)); });
}

}  // namespace onnxdrop::cpu
