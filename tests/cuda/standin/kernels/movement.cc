// Kernels that move the elements of one input, whatever their type.
#include <cstring>

#include "kernels/emulations.h"

namespace standin {
namespace {

// What an IndexMap gives for an element that comes from no input.
constexpr int64_t kOutside = -1;

Work move(char* output, const char* input, size_t bytes, int64_t count, IndexMap index, std::string filler = {}) {
  filler.resize(bytes);
  return for_each_index(count, [=](int64_t i) {
    const int64_t from = index(i);
    std::memcpy(output + i * bytes, from == kOutside ? filler.data() : input + from * bytes, bytes);
  });
}

// Between two parameters.
Work move(const Call& call, int input, int output, int64_t count, IndexMap index, std::string filler = {}) {
  return move(call.pointer(output), call.pointer(input), call.element_bytes(output), count, index, filler);
}

std::string bytes_of(Elements value) { return {value.address(0), value.element_bytes()}; }

// (output, value, count)
Work fill(const Call& call) {
  return move(call, 0, 0, call.integer(2), [](int64_t) { return kOutside; }, bytes_of(call.scalar(1)));
}

// (output, input, count)
Work expand_scalar(const Call& call) { return move(call, 1, 0, call.integer(2), first_index); }

// (count, input, output, columns, row stride, column stride)
Work expand_matrix(const Call& call) {
  return move(call, 1, 2, call.integer(0), restride({call.integer(3), 1}, {call.integer(4), call.integer(5)}, 2));
}

// (rank, count, input, output, output strides, input strides)
Work expand(const Call& call) {
  return move(call, 2, 3, call.integer(1), restride(call.integers(4), call.integers(5), call.integer(0)));
}

// (input block, axis length, output block, slice, indices, bytes of an index, input, output, count)
Work gather(const Call& call) {
  const int64_t input_block = call.integer(0), length = call.integer(1);
  const int64_t output_block = call.integer(2), slice = call.integer(3);
  const Elements indices(call.integer(5) == 8 ? "long" : "int", call.pointer(4));
  return move(call, 6, 7, call.integer(8), [=](int64_t i) {
    int64_t chosen = indices.integer(i % output_block / slice);
    if (chosen < 0) chosen += length;
    return chosen < 0 || chosen >= length ? kOutside : i / output_block * input_block + chosen * slice + i % slice;
  });
}

// <is a gradient, rank>(starts, steps, input strides, output strides, input, output, count)
Work slice(const Call& call) {
  if (call.template_flag(0)) throw NotEmulated();
  const Integers starts = call.integers(0), steps = call.integers(1);
  Integers input_strides = call.integers(2);
  // Less than the template's rank, where whole axes were merged.
  const size_t rank = input_strides.size();
  int64_t first = 0;
  for (size_t axis = 0; axis < rank; ++axis) {
    first += starts[axis] * input_strides[axis];
    input_strides[axis] *= steps[axis];
  }
  const IndexMap index = restride(call.integers(3), input_strides, rank);
  return move(call, 4, 5, call.integer(6), [=](int64_t i) { return first + index(i); });
}

// (rank, input shape, input strides, input, output strides, output, count)
Work tile(const Call& call) {
  const Integers shape = call.integers(1), input_strides = call.integers(2), output_strides = call.integers(4);
  return move(call, 3, 5, call.integer(6), [=, rank = call.integer(0)](int64_t i) {
    int64_t index = 0;
    for (int axis = 0; axis < rank; i %= output_strides[axis++]) {
      index += i / output_strides[axis] % shape[axis] * input_strides[axis];
    }
    return index;
  });
}

// (input, output, input count, output count)
Work repeat_by_output(const Call& call) {
  return move(call, 0, 1, call.integer(3), [count = call.integer(2)](int64_t i) { return i % count; });
}

// (input, output, input count, repeats)
Work repeat_by_input(const Call& call) {
  const int64_t count = call.integer(2);
  return move(call, 0, 1, count * call.integer(3), [=](int64_t i) { return i % count; });
}

IndexMap repeated_rows(int64_t rows, int64_t input_row, int64_t output_row) {
  return [=](int64_t i) { return i / output_row % rows * input_row + i % input_row; };
}

// (input, output, output row, input row, rows, input row, output count)
Work repeat_rows_by_output(const Call& call) {
  return move(call, 0, 1, call.integer(6), repeated_rows(call.integer(4), call.integer(3), call.integer(2)));
}

// (input, output, input row, input row, output row, output batch, repeats of the batch, repeats of a row, input count)
Work repeat_rows_by_input(const Call& call) {
  const int64_t count = call.integer(8), row = call.integer(2);
  return move(call, 0, 1, count * call.integer(6) * call.integer(7),
              repeated_rows(count / row, row, row * call.integer(7)));
}

// (rank, input strides, input, output strides, output, count)
Work transpose(const Call& call) {
  return move(call, 2, 4, call.integer(5), restride(call.integers(3), call.integers(1), call.integer(0)));
}

// (rows, columns, elements of a matrix, input, output), with a matrix for each block along z.
Work transpose_matrices(const Call& call) {
  const int64_t rows = call.integer(0), columns = call.integer(1), matrix = call.integer(2);
  return move(call, 3, 4, matrix * call.grid.z, restride({matrix, rows, 1}, {matrix, 1, columns}, 3));
}

// (input strides, input, output strides, output, ...), both in the input's order of axes. The input is packed.
Work transpose_four_axes(const Call& call, size_t bytes, int64_t count) {
  const IndexMap index = restride(call.integers(0), call.integers(2), 4);
  char *input = call.pointer(1), *output = call.pointer(3);
  return for_each_index(count, [=](int64_t i) { std::memcpy(output + index(i) * bytes, input + i * bytes, bytes); });
}

// (..., bytes of an element, third length, count)
Work transpose_by_element(const Call& call) { return transpose_four_axes(call, call.integer(4), call.integer(6)); }

// <bytes of an element>(..., third length, count of 16-byte vectors)
Work transpose_by_vector(const Call& call) {
  const size_t bytes = std::stoi(call.template_argument(0));
  return transpose_four_axes(call, bytes, call.integer(5) * 16 / bytes);
}

// <type, upper>(diagonal, input, output, count, elements of a matrix, columns)
Work triangle(const Call& call) {
  const int64_t diagonal = call.integer(0), matrix = call.integer(4), columns = call.integer(5);
  return move(call, 1, 2, call.integer(3), [=, upper = call.template_flag(1)](int64_t i) {
    const int64_t above = i % columns - i % matrix / columns - diagonal;
    return (upper ? above >= 0 : above <= 0) ? i : kOutside;
  });
}

// Both kernels of Pad are <type, mode>, and only the constant mode is emulated.
Work pad(const Call& call, int value, int output, Integers shape, Integers input_strides, Integers output_strides,
         Integers before) {
  if (call.template_argument(1) != "0") throw NotEmulated();
  const auto index = [=](int64_t i) {
    int64_t from = 0;
    for (size_t axis = 0; axis < shape.size(); i %= output_strides[axis++]) {
      const int64_t position = i / output_strides[axis] - before[axis];
      if (position < 0 || position >= shape[axis]) return kOutside;
      from += position * input_strides[axis];
    }
    return from;
  };
  return move(call, value + 1, output, call.integer(output + 1), index, bytes_of(call.scalar(value)));
}

// (rank, input shape, input strides, pads before, [two arrays for wrapping], value, input, output strides, output,
// count)
Work pad_any_axes(const Call& call) {
  const int value = static_cast<int>(call.signature.parameters.size()) - 5;
  return pad(call, value, value + 3, call.integers(1), call.integers(2), call.integers(value + 2), call.integers(3));
}

// (batch, channels, height, padded height, width, padded width, top, left, value, input, output, count)
Work pad_images(const Call& call) {
  const int64_t height = call.integer(2), width = call.integer(4), padded_width = call.integer(5);
  return pad(call, 8, 10, {call.integer(0) * call.integer(1), height, width}, {height * width, width, 1},
             {call.integer(3) * padded_width, padded_width, 1}, {0, call.integer(6), call.integer(7)});
}

}  // namespace

Emulations movement_emulations() {
  return {
      {{"_Fill", 3}, fill},
      {{"_FillFromDataPtrKernel", 3}, expand_scalar},
      {{"ExpandKernel2D", 6}, expand_matrix},
      {{"ExpandKernel", 6}, expand},
      {{"_GatherKernel", 9}, gather},
      {{"_SliceKernel", 7}, slice},
      {{"_UnRolledTileKernel", 7}, tile},
      {{"_TileMemcpyKernelFromOutput", 4}, repeat_by_output},
      {{"_TileMemcpyKernelFromInput", 4}, repeat_by_input},
      {{"_TileBatchedMemcpyKernelFromOutput", 7}, repeat_rows_by_output},
      {{"_TileBatchedMemcpyKernelFromInput", 9}, repeat_rows_by_input},
      {{"TransposeKernel", 6}, transpose},
      {{"Transpose3DKernel", 5}, transpose_matrices},
      {{"Transpose4DKernelParallelizeOneElementPerThread", 7}, transpose_by_element},
      {{"Transpose4DKernelParallelizeMultipleElementsPerThreadInInnermostDim", 6}, transpose_by_vector},
      {{"TriluKernel", 6}, triangle},
      {{"_PadKernel", 9}, pad_any_axes},
      {{"_PadKernel", 11}, pad_any_axes},
      {{"_PadNCHWInputWithPaddingAlongHAndWKernel", 12}, pad_images},
  };
}

}  // namespace standin
