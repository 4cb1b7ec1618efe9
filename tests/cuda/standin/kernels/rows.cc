// Kernels that sum along an axis.
#include <algorithm>
#include <cmath>

#include "kernels/emulations.h"

namespace standin {
namespace {

// <types, log2 of the length, is logarithmic>(output, input, rows, stride, length)
Work softmax(const Call& call) {
  const Elements output = call.elements(0), input = call.elements(1);
  const int64_t stride = call.integer(3), length = call.integer(4);
  return for_each_index(call.integer(2), [=, is_logarithmic = call.template_flag(4)](int64_t row) {
    const int64_t start = row * stride, end = start + length;
    double largest = -INFINITY, sum = 0;
    for (int64_t i = start; i < end; ++i) largest = std::max(largest, input.real(i));
    for (int64_t i = start; i < end; ++i) sum += std::exp(input.real(i) - largest);
    for (int64_t i = start; i < end; ++i) {
      const double logarithm = input.real(i) - largest - std::log(sum);
      output.set_real(i, is_logarithmic ? logarithm : std::exp(logarithm));
    }
  });
}

// <types, is simplified>(output, means, inverse deviations, input, rows, length, epsilon, scale, shift, broadcast,
// skip, bias, sum). Only the plain LayerNormalization is emulated.
Work layer_normalization(const Call& call) {
  if (call.template_flag(3) || call.pointer(1) || call.pointer(2) || call.integer(9) || call.pointer(10)) {
    throw NotEmulated();
  }
  const Elements output = call.elements(0), input = call.elements(3), scale = call.elements(7),
                 shift = call.elements(8);
  const int64_t length = call.integer(5);
  return for_each_index(call.integer(4), [=, epsilon = call.scalar(6).real(0)](int64_t row) {
    const int64_t start = row * length;
    double mean = 0, variance = 0;
    for (int64_t i = 0; i < length; ++i) mean += input.real(start + i) / length;
    for (int64_t i = 0; i < length; ++i) variance += std::pow(input.real(start + i) - mean, 2) / length;
    for (int64_t i = 0; i < length; ++i) {
      const double normal = (input.real(start + i) - mean) / std::sqrt(variance + epsilon);
      output.set_real(start + i, normal * (scale ? scale.real(i) : 1) + (shift ? shift.real(i) : 0));
    }
  });
}

// <types, Identity or Square, Identity or Sqrt, divides>(rows, length, input, output, scratch, scratch)
Work sum_each_row(const Call& call) {
  const Elements input = call.elements(2), output = call.elements(3);
  const int64_t length = call.integer(1);
  const bool squares = call.template_argument(3) == "Square", takes_root = call.template_argument(4) == "Sqrt";
  return for_each_index(call.integer(0), [=, divides = call.template_flag(5)](int64_t row) {
    double sum = 0;
    for (int64_t i = row * length; i < (row + 1) * length; ++i) sum += std::pow(input.real(i), squares ? 2 : 1);
    if (divides) sum /= length;
    output.set_real(row, takes_root ? std::sqrt(sum) : sum);
  });
}

// (input, output, rows, length). It adds to what the output holds.
Work sum_each_column(const Call& call) {
  const Elements input = call.elements(0), output = call.elements(1);
  const int64_t rows = call.integer(2), length = call.integer(3);
  return for_each_index(length, [=](int64_t column) {
    double sum = output.real(column);
    for (int64_t row = 0; row < rows; ++row) sum += input.real(row * length + column);
    output.set_real(column, sum);
  });
}

// (input, length, stride, output, count, is exclusive, is reversed)
Work cumulative_sum(const Call& call) {
  const Elements input = call.elements(0), output = call.elements(3);
  const int64_t length = call.integer(1), stride = call.integer(2);
  const bool is_exclusive = call.integer(5), is_reversed = call.integer(6);
  return for_each_index(call.integer(4) / length, [=](int64_t line) {
    double sum = 0;
    for (int64_t step = 0; step < length; ++step) {
      const int64_t position = is_reversed ? length - 1 - step : step;
      const int64_t i = (line / stride * length + position) * stride + line % stride;
      const double value = input.real(i);
      output.set_real(i, is_exclusive ? sum : sum + value);
      sum += value;
    }
  });
}

}  // namespace

Emulations row_emulations() {
  return {
      {{"softmax_warp_forward", 5}, softmax},
      {{"softmax_warp_forward_resource_efficient", 5}, softmax},
      {{"cuApplyLayerNorm", 13}, layer_normalization},
      {{"reduce_matrix_columns_kernel", 6}, sum_each_row},
      {{"reduce_matrix_rows_kernel", 4}, sum_each_column},
      {{"_CumSumKernel", 7}, cumulative_sum},
  };
}

}  // namespace standin
