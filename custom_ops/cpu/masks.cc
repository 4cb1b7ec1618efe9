#include "cpu/masks.h"

#include <algorithm>

#include "core/philox.h"

namespace onnxdrop::cpu {
namespace {

constexpr int kMaxSteps = kTileBlocks / kGroupLanes;
constexpr int kWordBits = 32;
constexpr int kWordSteps = kWordBits / kBlockDraws;
constexpr int64_t kKeysInTask = 4096;

// How many blocks a segment gets. Long segments spread the cost of setting up a lane, but may overhang the line.
int choose_steps(int64_t line_blocks, int64_t lines) {
  // A small tensor still has to fill a group of lanes.
  const int64_t filling = ceil_div(line_blocks * lines, kGroupLanes * kWordSteps) * kWordSteps;
  const auto most = static_cast<int>(std::min<int64_t>(filling, kMaxSteps));
  if (line_blocks <= most) return static_cast<int>(line_blocks);
  const auto cost = [&](int steps) { return ceil_div(line_blocks, steps) * (steps + 2); };
  int best = most;
  for (int steps = most - kWordSteps; steps > 0; steps -= kWordSteps) {
    if (cost(steps) < cost(best)) best = steps;
  }
  return best;
}

// Lines that fit a word, kJoined of them to an append.
template <int kJoined>
void write_short_lines(const uint32_t* words, int count, int width, BitWriter& writer) {
  const uint64_t used = low_bits(width);
  int lane = 0;
  for (; lane + kJoined <= count; lane += kJoined) {
    uint64_t bits = 0;
    for (int i = kJoined - 1; i >= 0; --i) bits = bits << width | (words[lane + i] & used);
    writer.append(bits, kJoined * width);
  }
  for (; lane < count; ++lane) writer.append(words[lane] & used, width);
}

// Segments that fill kUnits of a Unit each. With both known, the compiler makes a vector transposition of this.
template <class Unit, int kUnits = 1>
void write_whole_units(const uint32_t* __restrict words, int count, int stride, BitWriter& writer) {
  uint8_t* __restrict out = writer.end();
  for (ptrdiff_t lane = 0; lane < count; ++lane) {
    for (ptrdiff_t i = 0; i < kUnits; ++i) {
      const auto unit = static_cast<Unit>(words[i * stride + lane]);
      std::memcpy(out + (lane * kUnits + i) * sizeof unit, &unit, sizeof unit);
    }
  }
  writer.move_to(out + count * kUnits * sizeof(Unit));
}

}  // namespace

MaskPlan::MaskPlan(const DropoutCall& call, const Primitives& primitives, const Executor& executor)
    : layout_(call.layout), primitives_(primitives), threshold_(keep_threshold(*call.ratio, *call.active)) {
  const int64_t lines = layout_.count / layout_.width;
  steps_ = layout_.shared_width ? 1 : choose_steps(ceil_div(layout_.width, kBlockDraws), lines);
  span_ = static_cast<int>(
      std::min<int64_t>(layout_.width, layout_.shared_width ? kMaxTileElements / kGroupLanes : steps_ * kBlockDraws));
  per_line_ = ceil_div(layout_.width, span_);
  segments_ = lines * per_line_;
  tile_segments_ = std::min({kTileLanes, kTileBlocks / steps_, kMaxTileElements / span_}) / kGroupLanes * kGroupLanes;
  make_wheels();
  make_keys(call, executor);
}

void MaskPlan::make_wheels() {
  if (per_line_ > 1 || layout_.rank == 0) {
    wheels_[wheel_count_++] = {per_line_, 0, layout_.shared_width ? 0u : static_cast<uint32_t>(steps_)};
  }
  for (int i = layout_.rank - 1; i >= 0; --i) {
    const Axis& axis = layout_.axes[i];
    wheels_[wheel_count_++] = {axis.size, axis.role == Role::kPart ? kPart : static_cast<int>(axis.role), axis.step};
  }

  for (auto& ramp : ramps_) ramp[0] = 0;
  for (;; ++rolling_) {
    const Wheel& wheel = wheels_[rolling_];
    const bool rolls = rolling_ + 1 == wheel_count_ || wheel.size > kMaxPeriod / period_;
    const int longest = period_ + std::min(kRun, tile_segments_);
    const auto end = static_cast<int>(std::min<int64_t>(period_ * wheel.size, longest));
    for (int field = 0; field < kFields; ++field) {
      uint32_t* const ramp = ramps_[field];
      const uint32_t step = field == wheel.field ? wheel.step : 0;
      // Doubles what is known, so that no entry waits for its neighbour.
      for (int known = period_, turns = 1; known < end; known *= 2, turns *= 2) {
        const int count = std::min(known, end - known);
        for (int i = 0; i < count; ++i) ramp[known + i] = ramp[i] + static_cast<uint32_t>(turns) * step;
      }
    }
    ramp_moves_part_ |= wheel.field == kPart;
    if (rolls) return;
    period_ = end;
  }
}

void MaskPlan::make_keys(const DropoutCall& call, const Executor& executor) {
  const int64_t parts = layout_.parts;
  keys_.reset(new uint32_t[2 * parts]);
  executor.parallel_for(ceil_div(parts, kKeysInTask), [&](int64_t task) {
    const int64_t first = task * kKeysInTask, count = std::min(kKeysInTask, parts - first);
    primitives_.part_keys(call.keys + 4 * first, count, call.site, &keys_[first], &keys_[parts + first]);
  });
}

int MaskPlan::fill_run(int64_t segment, int count, Lanes& lanes, int lane) const {
  const auto phase = static_cast<int>(segment % period_);
  int64_t turns = segment / period_;
  const int64_t left = (wheels_[rolling_].size - turns % wheels_[rolling_].size) * period_ - phase;
  count = static_cast<int>(std::min<int64_t>(std::min(count, kRun), left));
  int64_t start[kFields] = {};
  for (int i = rolling_; i < wheel_count_; turns /= wheels_[i++].size) {
    start[wheels_[i].field] += turns % wheels_[i].size * wheels_[i].step;
  }

  for (int word = 0; word < 4; ++word) {
    const uint32_t* __restrict const ramp = ramps_[word] + phase;
    uint32_t* __restrict const out = lanes.w[word] + lane;
    for (int i = 0; i < count; ++i) out[i] = static_cast<uint32_t>(start[word]) + ramp[i];
  }
  for (int word = 0; word < 2; ++word) {
    const uint32_t* const keys = &keys_[word * layout_.parts + start[kPart]];
    uint32_t* const out = lanes.k[word] + lane;
    if (!ramp_moves_part_) {
      std::fill_n(out, count, *keys);
    } else if (period_ == 1) {
      std::copy_n(keys, count, out);
    } else {
      for (int i = 0; i < count; ++i) out[i] = keys[ramps_[kPart][phase + i]];
    }
  }
  return count;
}

int64_t MaskPlan::byte_aligned(int64_t segment) const {
  const int64_t part_lines = layout_.part_size / layout_.width;
  while (segment / per_line_ % part_lines * layout_.width % 8 != 0) segment += per_line_ - segment % per_line_;
  return segment;
}

MaskStream::MaskStream(const MaskPlan& plan, int64_t segment)
    : plan_(plan), segment_(segment), in_line_(segment % plan.per_line_) {}

void MaskStream::draw(int count, Backlog backlog) {
  for (int lane = 0; lane < count;) lane += plan_.fill_run(segment_ + lane, count - lane, lanes_, lane);
  segment_ += count;
  padded_ = static_cast<int>(ceil_div(count, kGroupLanes)) * kGroupLanes;
  if (padded_ > count) {
    for (auto& words : lanes_.w) std::fill_n(words + count, kGroupLanes, 0u);
    for (auto& words : lanes_.k) std::fill_n(words + count, kGroupLanes, 0u);
  }
  plan_.primitives_.draw(lanes_, padded_, plan_.steps_, plan_.threshold_, words_, backlog);
  written_ = 0;
}

void MaskStream::write(int count, BitWriter& destination) {
  // Local copies stay in registers, where a store of bytes might otherwise have changed them.
  BitWriter writer = destination;
  const uint32_t* const words = words_ + written_;
  const int span = plan_.span_, stride = padded_;
  const int64_t per_line = plan_.per_line_, width = plan_.layout_.width;
  const auto last_span = static_cast<int>(width - (per_line - 1) * span);
  int64_t in_line = in_line_;
  const auto next_span = [&] {
    if (++in_line < per_line) return span;
    in_line = 0;
    return last_span;
  };

  if (plan_.layout_.shared_width && width > 1) {
    for (int lane = 0; lane < count; ++lane) writer.repeat(words[lane] & 1, next_span());
  } else if (width == 8) {
    write_whole_units<uint8_t>(words, count, stride, writer);
  } else if (width == 16) {
    write_whole_units<uint16_t>(words, count, stride, writer);
  } else if (span == 32 && last_span == span) {
    write_whole_units<uint32_t>(words, count, stride, writer);
  } else if (span == 64 && last_span == span) {
    write_whole_units<uint32_t, 2>(words, count, stride, writer);
  } else if (span == 128 && last_span == span) {
    write_whole_units<uint32_t, 4>(words, count, stride, writer);
  } else if (span == 256 && last_span == span) {
    write_whole_units<uint32_t, 8>(words, count, stride, writer);
  } else if (width <= kMaxBits / 8) {
    write_short_lines<8>(words, count, span, writer);
  } else if (width <= kMaxBits / 4) {
    write_short_lines<4>(words, count, span, writer);
  } else if (width <= kMaxBits / 2) {
    write_short_lines<2>(words, count, span, writer);
  } else if (width % 8 == 0) {
    uint8_t* out = writer.end();
    for (int lane = 0; lane < count; ++lane) {
      const int bytes = next_span() / 8;
      for (int i = 0; 4 * i < bytes; ++i) std::memcpy(out + 4 * i, words + i * stride + lane, 4);
      out += bytes;
    }
    writer.move_to(out);
  } else {
    for (int lane = 0; lane < count; ++lane) {
      const uint32_t* word = words + lane;
      int left = next_span();
      for (; left > kWordBits; left -= kWordBits, word += stride) writer.append(*word, kWordBits);
      writer.append(*word & low_bits(left), left);
    }
  }
  destination = writer;
  in_line_ = in_line;
  written_ += count;
}

}  // namespace onnxdrop::cpu
