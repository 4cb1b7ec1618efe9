#include "core/layout.h"

#include <algorithm>

#include "core/error.h"

namespace onnxdrop {
namespace {

int64_t checked_axis(const char* attribute, int64_t axis, const Shape& shape) {
  const auto rank = static_cast<int64_t>(shape.size());
  if (axis < -rank || axis >= rank)
    reject(attribute, " names axis ", axis, ", but the tensor has the shape ", shape, ".");
  return axis < 0 ? axis + rank : axis;
}

// Axes arrive innermost first.
void add_outer_axis(Layout& layout, Axis axis) {
  if (axis.size == 1) return;
  const bool shared = axis.step == 0 && axis.role != Role::kPart;
  if (shared) axis.role = Role::kWord3;
  if (layout.rank == 0 && shared && layout.shared_width) {
    layout.width *= axis.size;
    return;
  }
  if (layout.rank > 0) {
    Axis& inner = layout.axes[layout.rank - 1];
    if (inner.role == axis.role && static_cast<uint32_t>(inner.size) * inner.step == axis.step) {
      inner.size *= axis.size;
      return;
    }
  }
  if (layout.rank == Layout::kMaxAxes) {
    reject("shared and unshared axes alternate too often: at most ", Layout::kMaxAxes, " groups are supported.");
  }
  layout.axes[layout.rank++] = axis;
}

}  // namespace

Layout make_layout(const Shape& shape, int64_t parts, int64_t batch_axis, const Shape& shared_axes) {
  const auto rank = static_cast<int64_t>(shape.size());
  for (const int64_t axis : shared_axes) checked_axis("shared_axes", axis, shape);
  const auto is_shared = [&](int64_t axis) {
    return std::any_of(shared_axes.begin(), shared_axes.end(),
                       [&](int64_t a) { return a == axis || a == axis - rank; });
  };

  Layout layout{};
  layout.count = element_count(shape);
  layout.parts = parts;
  layout.width = 1;
  int64_t split = -1;
  if (parts > 1 || (parts == 0 && layout.count > 0)) {
    split = checked_axis("batch_axis", batch_axis, shape);
    if (parts == 0 || shape[split] % parts != 0) {
      reject("axis ", batch_axis, " of the shape ", shape, " cannot be split into ", parts, " equal parts.");
    }
    if (is_shared(split)) reject("batch_axis ", batch_axis, " cannot be shared when there are ", parts, " keys.");
  }
  if (layout.count == 0) return layout;

  layout.part_size = layout.run = layout.count / parts;
  int64_t inside = 1;
  uint32_t leading_step = 1;
  for (int64_t axis = rank - 1; axis >= 0; --axis) {
    const int64_t size = axis == split ? shape[axis] / parts : shape[axis];
    const bool shared = is_shared(axis);
    if (axis == rank - 1) {
      layout.width = size;
      layout.shared_width = shared || size == 1;
    } else if (axis >= rank - 3) {
      add_outer_axis(layout, {size, shared ? 0u : 1u, axis == rank - 2 ? Role::kWord1 : Role::kWord2});
    } else {
      add_outer_axis(layout, {size, shared ? 0u : leading_step, Role::kWord3});
      if (!shared) leading_step *= static_cast<uint32_t>(size);
    }
    inside *= size;
    if (axis == split) {
      layout.run = inside;
      add_outer_axis(layout, {parts, 1, Role::kPart});
    }
  }
  std::reverse(layout.axes, layout.axes + layout.rank);
  return layout;
}

Layout by_part(Layout layout) {
  Axis* const end = layout.axes + layout.rank;
  Axis* const part = std::find_if(layout.axes, end, [](const Axis& axis) { return axis.role == Role::kPart; });
  if (part != end) std::rotate(layout.axes, part, part + 1);
  layout.run = layout.part_size;
  return layout;
}

}  // namespace onnxdrop
