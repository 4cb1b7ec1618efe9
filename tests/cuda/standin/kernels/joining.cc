// The kernels of Concat and Split. Each sees the whole as [outer, axis, inner], and its parts as runs along the axis.
#include <cstring>

#include "kernels/emulations.h"

namespace standin {
namespace {

enum Direction { kConcat, kSplit };

// These two are read when the work runs, since a kernel may be given its lists in device memory.
using PartAddress = std::function<char*(int64_t part)>;
// Where a part ends along the axis.
using PartEnd = std::function<int64_t(int64_t part)>;

PartAddress addresses(const Call& call, int parameter) {
  if (call.type_name(parameter) == "TArray") return [list = call.pointers(parameter)](int64_t i) { return list[i]; };
  return [list = reinterpret_cast<char**>(call.pointer(parameter))](int64_t i) { return list[i]; };
}

PartEnd ends(const Call& call, int parameter) {
  if (call.type_name(parameter) == "TArray") return [list = call.integers(parameter)](int64_t i) { return list[i]; };
  return [list = call.elements(parameter)](int64_t i) { return list.integer(i); };
}

PartEnd equal_parts(int64_t length) {
  return [=](int64_t part) { return (part + 1) * length; };
}

// In elements.
struct Layout {
  int64_t count, block, inner;
};

Work join(Direction direction, char* whole, size_t bytes, Layout layout, PartAddress address, PartEnd end) {
  return for_each_index(layout.count / layout.block, [=](int64_t outer) {
    for (int64_t part = 0, start = 0; start < layout.block; ++part) {
      const int64_t length = end(part) * layout.inner - start;
      char* in_whole = whole + (outer * layout.block + start) * bytes;
      char* in_part = address(part) + outer * length * bytes;
      std::memcpy(direction == kConcat ? in_whole : in_part, direction == kConcat ? in_part : in_whole, length * bytes);
      start += length;
    }
  });
}

// Most of the kernels are (block, inner, ..., whole, parts, count).
Work join(Direction direction, const Call& call, PartEnd end) {
  const int last = static_cast<int>(call.signature.parameters.size()) - 1;
  return join(direction, call.pointer(last - 2), call.element_bytes(last - 2),
              {call.integer(last), call.integer(0), call.integer(1)}, addresses(call, last - 1), end);
}

Work concat(const Call& call) { return join(kConcat, call, ends(call, 3)); }
Work concat_by_output(const Call& call) { return join(kConcat, call, ends(call, 2)); }
Work concat_equal_parts(const Call& call) { return join(kConcat, call, equal_parts(call.integer(2))); }
Work split(const Call& call) { return join(kSplit, call, ends(call, 3)); }
Work split_equal_parts(const Call& call) { return join(kSplit, call, equal_parts(call.integer(2))); }

// (parts, last blocks, starts, lengths, outer, block, whole), with starts and lengths in elements.
Work concat_by_input(const Call& call) {
  const Integers starts = call.integers(2), lengths = call.integers(3);
  return join(kConcat, call.pointer(6), call.element_bytes(6), {call.integer(4) * call.integer(5), call.integer(5), 1},
              addresses(call, 0), [=](int64_t part) { return starts[part] + lengths[part]; });
}

}  // namespace

Emulations joining_emulations() {
  return {
      {{"_ConcatKernel", 8}, concat},
      {{"_ConcatKernelOutputMajor", 6}, concat_by_output},
      {{"_ConcatKernelInputMajor", 7}, concat_by_input},
      {{"_ConcatKernelSameConcatDim", 6}, concat_equal_parts},
      {{"_SplitKernel", 9}, split},
      {{"_SplitKernelSameSplitDim", 7}, split_equal_parts},
  };
}

}  // namespace standin
