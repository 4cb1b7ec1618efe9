// Which key and counter each element of a tensor draws from.
#pragma once

#include "core/host_device.h"
#include "core/shape.h"

namespace onnxdrop {

// What an axis moves: the part, and with it the key, or one of the counter's upper three words.
enum class Role : int { kPart = 0, kWord1 = 1, kWord2 = 2, kWord3 = 3 };

struct Axis {
  int64_t size;
  // What one step along the axis adds to its word. 0 on a shared axis.
  uint32_t step;
  Role role;
};

// The tensor as [axes..., width]: a sequence of lines of `width` consecutive elements.
// Element i of a line takes draw i % 8 of the block whose first word is i / 8. When `shared_width`, all take draw 0 of
// block 0. The batch axis is split in two, axes of size 1 are left out, and neighbours that act as one are merged.
struct Layout {
  static constexpr int kMaxAxes = 12;

  int64_t count;      // elements in the tensor
  int64_t parts;      // R
  int64_t part_size;  // elements in one part
  int64_t run;        // consecutive elements that belong to one part, before the next part's begin
  int64_t width;
  bool shared_width;
  int rank;
  Axis axes[kMaxAxes];  // outermost first
};

struct Line {
  int64_t part;
  uint32_t w1, w2, w3;
};

ONNXDROP_HD void advance(Line& line, const Axis& axis, int64_t steps) {
  const uint32_t offset = static_cast<uint32_t>(steps) * axis.step;
  line.part += axis.role == Role::kPart ? steps : 0;
  line.w1 += axis.role == Role::kWord1 ? offset : 0;
  line.w2 += axis.role == Role::kWord2 ? offset : 0;
  line.w3 += axis.role == Role::kWord3 ? offset : 0;
}

// The part and counter of the line that starts at element `index * width`.
ONNXDROP_HD Line locate(const Layout& layout, int64_t index) {
  Line line{};
  for (int i = layout.rank - 1; i >= 0; --i) {
    advance(line, layout.axes[i], index % layout.axes[i].size);
    index /= layout.axes[i].size;
  }
  return line;
}

// The length of one row of DropoutMask's output.
ONNXDROP_HD int64_t mask_row_bytes(const Layout& layout) { return ceil_div(layout.part_size, 8); }

// Where an element's bit lies in DropoutMask's output, counted in bits from its start.
ONNXDROP_HD int64_t mask_bit(const Layout& layout, int64_t element) {
  const int64_t run = element / layout.run;
  return run % layout.parts * mask_row_bytes(layout) * 8 + run / layout.parts * layout.run + element % layout.run;
}

// Throws InvalidArgument when the axes or the number of parts do not fit the shape.
Layout make_layout(const Shape& shape, int64_t parts, int64_t batch_axis, const Shape& shared_axes);

// The layout of the same tensor with its parts stacked one after another, as in DropoutMask's output.
Layout by_part(Layout layout);

}  // namespace onnxdrop
