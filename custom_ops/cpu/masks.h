// A tensor's mask as a stream of bits in memory order, a tile at a time.
//
// Each line is cut into segments, and each vector lane draws one segment. Lanes thus run along a long line, or across
// short lines and small parts, and no shape leaves them idle.
#pragma once

#include <memory>

#include "core/dropout.h"
#include "cpu/bits.h"
#include "cpu/primitives.h"

namespace onnxdrop::cpu {

// The most elements in a tile. Only tiles of lines that share one draw come near it.
constexpr int kMaxTileElements = 1 << 15;
// Holds a tile's bits, even when each lane ends a part and is padded.
using TileBits = uint8_t[kMaxTileElements / 8 + kTileLanes + kBitSlack];

// What all threads of one call share: the cutting into segments, and the keys. The call must drop something.
class MaskPlan {
 public:
  MaskPlan(const DropoutCall& call, const Primitives& primitives, const Executor& executor);

  int64_t segments() const { return segments_; }
  // The most segments in a tile, and about how many elements those are.
  int tile_segments() const { return tile_segments_; }
  int64_t tile_elements() const { return tile_segments_ * layout_.width / per_line_; }
  int64_t first_element(int64_t segment) const {
    return segment / per_line_ * layout_.width + segment % per_line_ * span_;
  }
  // For a layout that is by_part: the first segment from this one on whose bits start a byte of the output.
  int64_t byte_aligned(int64_t segment) const;

 private:
  friend class MaskStream;

  // A segment's place is its counter's four words and, as a fifth field, its part.
  static constexpr int kPart = 4, kFields = 5;
  // The most lanes that are set up at a time, and the most segments that the wheels inside the rolling one may span.
  static constexpr int kRun = 128, kMaxPeriod = 32;
  // A line's segments, then the layout's axes from the innermost on, count segments as an odometer's wheels do.
  struct Wheel {
    int64_t size;
    int field;
    uint32_t step;
  };

  void make_wheels();
  void make_keys(const DropoutCall& call, const Executor& executor);
  // Sets up lanes from `lane` on, for at most `count` segments from `segment` on. Returns how many.
  int fill_run(int64_t segment, int count, Lanes& lanes, int lane) const;

  const Layout& layout_;
  const Primitives& primitives_;
  uint32_t threshold_;
  int steps_;  // blocks in a segment
  int span_;   // elements in a segment, but for the last of a line
  int64_t per_line_;
  int64_t segments_;
  int tile_segments_;
  std::unique_ptr<uint32_t[]> keys_;  // [2, parts]

  // Short axes would end a run of lanes every few segments. So the wheels inside the rolling one, which repeat every
  // `period_` segments, go into a table together with it: how far each field has moved since a period's start.
  Wheel wheels_[Layout::kMaxAxes + 1];
  int wheel_count_ = 0;
  int rolling_ = 0;
  int period_ = 1;
  bool ramp_moves_part_ = false;
  uint32_t ramps_[kFields][kMaxPeriod + kRun];
};

// One thread's place in the mask.
class MaskStream {
 public:
  MaskStream(const MaskPlan& plan, int64_t segment);

  // Draws the next `count` segments, at most a tile, and meanwhile finishes the backlog.
  void draw(int count, Backlog backlog);
  // Writes the bits of the next `count` of the segments that were drawn.
  void write(int count, BitWriter& writer);

 private:
  const MaskPlan& plan_;
  int64_t segment_;  // the next to draw
  Lanes lanes_;
  uint32_t words_[kTileBlocks];
  int padded_ = 0;   // lanes that were drawn
  int written_ = 0;  // lanes that were written
  int64_t in_line_;  // the place in its line of the next segment to write
};

}  // namespace onnxdrop::cpu
