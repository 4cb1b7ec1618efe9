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

template <class Unit>
void write_whole_units(const uint32_t* __restrict words, int count, BitWriter& writer) {
  uint8_t* __restrict out = writer.end();
  for (int lane = 0; lane < count; ++lane) {
    const auto unit = static_cast<Unit>(words[lane]);
    std::memcpy(out + lane * sizeof unit, &unit, sizeof unit);
  }
  writer.move_to(out + count * sizeof(Unit));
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
  tile_segments_ = std::min(kTileBlocks / steps_, kMaxTileElements / span_) / kGroupLanes * kGroupLanes;

  // Keys are copied a group at a time, past the last part.
  key_stride_ = layout_.parts + kGroupLanes;
  keys_.reset(new uint32_t[2 * key_stride_]);
  uint32_t* const k0 = keys_.get();
  uint32_t* const k1 = k0 + key_stride_;
  std::fill_n(k0 + layout_.parts, kGroupLanes, 0u);
  std::fill_n(k1 + layout_.parts, kGroupLanes, 0u);
  executor.parallel_for(ceil_div(layout_.parts, kKeysInTask), [&](int64_t task) {
    const int64_t first = task * kKeysInTask, count = std::min(kKeysInTask, layout_.parts - first);
    primitives.part_keys(call.keys + 4 * first, count, call.site, k0 + first, k1 + first);
  });
}

int64_t MaskPlan::byte_aligned(int64_t segment) const {
  const int64_t part_lines = layout_.part_size / layout_.width;
  while (segment / per_line_ % part_lines * layout_.width % 8 != 0) segment += per_line_ - segment % per_line_;
  return segment;
}

MaskStream::MaskStream(const MaskPlan& plan, int64_t segment) : plan_(plan), in_line_(segment % plan.per_line_) {
  const auto add_wheel = [&](int64_t size, int word, uint32_t step) {
    Wheel& wheel = wheels_[wheel_count_++] = {size, segment % size, {}, word < 0};
    segment /= size;
    if (word >= 0) counter_[word] += (wheel.steps[word] = step) * static_cast<uint32_t>(wheel.position);
    part_ += wheel.part_step * wheel.position;
  };
  const Layout& layout = plan.layout_;
  if (plan.per_line_ > 1 || layout.rank == 0) add_wheel(plan.per_line_, 0, layout.shared_width ? 0 : plan.steps_);
  for (int i = layout.rank - 1; i >= 0; --i) {
    const Axis& axis = layout.axes[i];
    add_wheel(axis.size, axis.role == Role::kPart ? -1 : static_cast<int>(axis.role), axis.step);
  }
}

void MaskStream::fill_lanes(int count) {
  constexpr int kChunk = 8;
  const uint32_t* const k0 = plan_.keys_.get();
  const uint32_t* const k1 = k0 + plan_.key_stride_;
  Wheel& inner = wheels_[0];
  uint32_t ramps[4][kChunk];
  for (int word = 0; word < 4; ++word) {
    for (uint32_t i = 0; i < kChunk; ++i) ramps[word][i] = i * inner.steps[word];
  }
  const auto turn = [this](Wheel& wheel, int64_t by) {
    wheel.position += by;
    part_ += by * wheel.part_step;
    for (int word = 0; word < 4; ++word) counter_[word] += static_cast<uint32_t>(by) * wheel.steps[word];
  };

  for (int lane = 0; lane < count;) {
    // A whole chunk is stored even when the wheel has fewer places left: the next one overwrites the rest.
    const uint32_t w0 = counter_[0], w1 = counter_[1], w2 = counter_[2], w3 = counter_[3];
    for (int i = 0; i < kChunk; ++i) {
      lanes_.w0[lane + i] = w0 + ramps[0][i];
      lanes_.w1[lane + i] = w1 + ramps[1][i];
      lanes_.w2[lane + i] = w2 + ramps[2][i];
      lanes_.w3[lane + i] = w3 + ramps[3][i];
    }
    if (inner.part_step) {
      std::memcpy(lanes_.k0 + lane, k0 + part_, kChunk * sizeof *k0);
      std::memcpy(lanes_.k1 + lane, k1 + part_, kChunk * sizeof *k1);
    } else {
      const Key key{k0[part_], k1[part_]};
      std::fill_n(lanes_.k0 + lane, kChunk, key.k0);
      std::fill_n(lanes_.k1 + lane, kChunk, key.k1);
    }
    const auto taken = static_cast<int>(std::min<int64_t>(std::min(kChunk, count - lane), inner.size - inner.position));
    lane += taken;
    turn(inner, taken);
    for (int i = 0; i + 1 < wheel_count_ && wheels_[i].position == wheels_[i].size; ++i) {
      turn(wheels_[i], -wheels_[i].size);
      turn(wheels_[i + 1], 1);
    }
  }
}

void MaskStream::draw(int count, Upcoming upcoming) {
  fill_lanes(count);
  padded_ = static_cast<int>(ceil_div(count, kGroupLanes)) * kGroupLanes;
  if (padded_ > count) {
    for (uint32_t* words : {lanes_.w0, lanes_.w1, lanes_.w2, lanes_.w3, lanes_.k0, lanes_.k1}) {
      std::fill_n(words + count, kGroupLanes, 0u);
    }
  }
  // Where one draw serves a whole line there is no arithmetic to hide a fetch behind.
  if (plan_.layout_.shared_width) upcoming.bytes = 0;
  plan_.primitives_.draw(lanes_, padded_, plan_.steps_, plan_.threshold_, words_, upcoming);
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
    write_whole_units<uint8_t>(words, count, writer);
  } else if (width == 16) {
    write_whole_units<uint16_t>(words, count, writer);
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
