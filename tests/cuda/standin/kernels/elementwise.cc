// Kernels that compute each element of the output from one of each input.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/emulations.h"

namespace standin {
namespace {

template <class Function>
Function find_function(const std::map<std::string, Function>& functions, const std::string& functor) {
  const auto found = functions.find(functor);
  if (found == functions.end()) throw NotEmulated();
  return found->second;
}

double gelu(double x) { return x * (1 + std::erf(x / std::sqrt(2))) / 2; }

// In double precision, from which a float32 result rounds as the card's would.
template <class T>
auto unary_function(const std::string& functor) {
  static const std::map<std::string, T (*)(T)> functions = {
      {"OP_Abs", [](T x) -> T { return std::abs(x); }},
      {"OP_Cast", [](T x) { return x; }},
      {"OP_Ceil", [](T x) -> T { return std::ceil(x); }},
      {"OP_Erf", [](T x) -> T { return std::erf(x); }},
      {"OP_Exp", [](T x) -> T { return std::exp(x); }},
      {"OP_Floor", [](T x) -> T { return std::floor(x); }},
      {"OP_Gelu", [](T x) -> T { return gelu(x); }},
      {"OP_Log", [](T x) -> T { return std::log(x); }},
      {"OP_Neg", [](T x) { return -x; }},
      {"OP_Not", [](T x) -> T { return !x; }},
      {"OP_Reciprocal", [](T x) -> T { return 1.0 / x; }},
      {"OP_Relu", [](T x) { return std::max<T>(x, 0); }},
      {"OP_Round", [](T x) -> T { return std::nearbyint(x); }},
      {"OP_Sigmoid", [](T x) -> T { return 1 / (1 + std::exp(-x)); }},
      {"OP_Softplus", [](T x) -> T { return std::max<T>(x, 0) + std::log1p(std::exp(-std::abs(x))); }},
      {"OP_Sqrt", [](T x) -> T { return std::sqrt(x); }},
      {"OP_Tanh", [](T x) -> T { return std::tanh(x); }},
      {"_IsNan", [](T x) -> T { return std::isnan(x); }},
  };
  return find_function(functions, functor);
}

// A card does not trap on a division by zero.
int64_t divide(int64_t x, int64_t y) { return y ? x / y : -1; }
double divide(double x, double y) { return x / y; }

template <class T>
auto binary_function(const std::string& functor) {
  static const std::map<std::string, T (*)(T, T)> functions = {
      {"OP_Add", [](T x, T y) { return x + y; }},
      {"OP_And", [](T x, T y) -> T { return x && y; }},
      {"OP_Div", [](T x, T y) { return divide(x, y); }},
      {"OP_Equal", [](T x, T y) -> T { return x == y; }},
      {"OP_Greater", [](T x, T y) -> T { return x > y; }},
      {"OP_GreaterOrEqual", [](T x, T y) -> T { return x >= y; }},
      {"OP_Less", [](T x, T y) -> T { return x < y; }},
      {"OP_LessOrEqual", [](T x, T y) -> T { return x <= y; }},
      {"OP_Max", [](T x, T y) { return std::isnan(y) ? y : std::max(x, y); }},
      {"OP_Min", [](T x, T y) { return std::isnan(y) ? y : std::min(x, y); }},
      {"OP_Mul", [](T x, T y) { return x * y; }},
      {"OP_Or", [](T x, T y) -> T { return x || y; }},
      {"OP_Pow", [](T x, T y) -> T { return std::pow(x, y); }},
      {"OP_Sub", [](T x, T y) { return x - y; }},
  };
  return find_function(functions, functor);
}

// (input, output, functor, count)
Work unary(const Call& call) {
  const Elements input = call.elements(0), output = call.elements(1);
  // The last step of ReduceMean. The functor holds the divisor.
  if (call.type_name(2) == "OP_Div") {
    const double divisor = Elements(call.template_argument(0), call.arguments[2]).real(0);
    return for_each_index(call.integer(3), [=](int64_t i) { output.set_real(i, input.real(i) / divisor); });
  }
  if (input.is_integer()) {
    const auto function = unary_function<int64_t>(call.type_name(2));
    return for_each_index(call.integer(3), [=](int64_t i) { output.set_integer(i, function(input.integer(i))); });
  }
  const auto function = unary_function<double>(call.type_name(2));
  return for_each_index(call.integer(3), [=](int64_t i) { output.set_real(i, function(input.real(i))); });
}

// Every binary kernel ends in (output, functor, count).
Work binary(const Call& call, Elements left, IndexMap left_index, Elements right, IndexMap right_index) {
  const int last = static_cast<int>(call.signature.parameters.size()) - 1;
  const Elements output = call.elements(last - 2);
  if (left.is_integer() && right.is_integer()) {
    const auto function = binary_function<int64_t>(call.type_name(last - 1));
    return for_each_index(call.integer(last), [=](int64_t i) {
      output.set_integer(i, function(left.integer(left_index(i)), right.integer(right_index(i))));
    });
  }
  const auto function = binary_function<double>(call.type_name(last - 1));
  return for_each_index(call.integer(last), [=](int64_t i) {
    output.set_real(i, function(left.real(left_index(i)), right.real(right_index(i))));
  });
}

// <left advances, right advances>(left, right, ...)
Work binary_with_scalars(const Call& call) {
  return binary(call, call.elements(0), call.template_flag(0) ? same_index : first_index, call.elements(1),
                call.template_flag(1) ? same_index : first_index);
}

// (left, right, elements of a channel, ...)
Work binary_by_channel(const Call& call) {
  const int64_t channel = call.integer(2);
  return binary(call, call.elements(0), same_index, call.elements(1), [=](int64_t i) { return i / channel; });
}

// (left, right, elements of a channel, channels, ...)
Work binary_by_channel_in_batches(const Call& call) {
  const int64_t channel = call.integer(2), channels = call.integer(3);
  return binary(call, call.elements(0), same_index, call.elements(1),
                [=](int64_t i) { return i / channel % channels; });
}

// <types, functor, left broadcasts, right broadcasts>(rank, strides, left, strides, right, output strides, ...)
Work binary_with_broadcast(const Call& call) {
  const auto index = [&](int flag, int strides) -> IndexMap {
    return call.template_flag(flag) ? restride(call.integers(5), call.integers(strides), call.integer(0)) : same_index;
  };
  return binary(call, call.elements(2), index(4, 1), call.elements(4), index(5, 3));
}

// Both kernels of Where end in (output, count).
Work where(const Call& call, Elements condition, Elements chosen, Elements other, const std::vector<IndexMap>& index) {
  const int last = static_cast<int>(call.signature.parameters.size()) - 1;
  const Elements output = call.elements(last - 1);
  return for_each_index(call.integer(last), [=](int64_t i) {
    const char* from = condition.integer(index[0](i)) ? chosen.address(index[1](i)) : other.address(index[2](i));
    std::memcpy(output.address(i), from, output.element_bytes());
  });
}

// After the type, a template argument for each input says whether it is whole (0), a scalar (1), or strided (2).
std::vector<IndexMap> where_indices(const Call& call) {
  std::vector<IndexMap> indices;
  for (int input = 0; input < 3; ++input) {
    const char kind = call.template_argument(1 + input).back();
    if (kind == '2') {
      indices.push_back(restride(call.integers(7), call.integers(1 + 2 * input), call.integer(0)));
    } else {
      indices.push_back(kind == '0' ? same_index : first_index);
    }
  }
  return indices;
}

// (condition, chosen, other, ...)
Work where_with_scalars(const Call& call) {
  return where(call, call.elements(0), call.elements(1), call.elements(2), where_indices(call));
}

// (rank, strides, condition, strides, chosen, strides, other, output strides, ...)
Work where_with_broadcast(const Call& call) {
  return where(call, call.elements(2), call.elements(4), call.elements(6), where_indices(call));
}

// (input, output, lowest or null, highest or null, default lowest, default highest, count)
Work clip(const Call& call) {
  const Elements input = call.elements(0), output = call.elements(1), low = call.elements(2), high = call.elements(3);
  const double default_low = call.scalar(4).real(0), default_high = call.scalar(5).real(0);
  return for_each_index(call.integer(6), [=](int64_t i) {
    const double raised = std::max(input.real(i), low ? low.real(0) : default_low);
    output.set_real(i, std::min(raised, high ? high.real(0) : default_high));
  });
}

// (start, step, count, output)
Work range(const Call& call) {
  const Elements start = call.scalar(0), step = call.scalar(1), output = call.elements(3);
  if (output.is_integer()) {
    return for_each_index(call.integer(2), [output, first = start.integer(0), delta = step.integer(0)](int64_t i) {
      output.set_integer(i, first + i * delta);
    });
  }
  return for_each_index(call.integer(2), [output, first = start.real(0), delta = step.real(0)](int64_t i) {
    output.set_real(i, first + i * delta);
  });
}

// <type, index, scales>(bias, output, count, columns, row stride, column stride, scale): Gemm's C.
Work broadcast_bias(const Call& call) {
  const Elements bias = call.elements(0), output = call.elements(1);
  const IndexMap index = restride({call.integer(3), 1}, {call.integer(4), call.integer(5)}, 2);
  const double scale = call.template_argument(2) == "false" ? 1 : call.scalar(6).real(0);
  return for_each_index(call.integer(2), [=](int64_t i) { output.set_real(i, scale * bias.real(index(i))); });
}

// (columns, input, bias, output), with a row for each block along x.
Work bias_gelu(const Call& call) {
  const Elements input = call.elements(1), bias = call.elements(2), output = call.elements(3);
  const int64_t columns = call.integer(0);
  return for_each_index(columns * call.grid.x,
                        [=](int64_t i) { output.set_real(i, gelu(input.real(i) + bias.real(i % columns))); });
}

// <threads, elements, output type>(input, output, scale, zero point or null, count, rounding)
Work quantize(const Call& call) {
  const Elements input = call.elements(0), output = call.elements(1), scale = call.elements(2), zero = call.elements(3);
  if (output.element_bytes() != 1) throw NotEmulated();
  const double lowest = call.template_argument(2) == "signed char" ? -128 : 0;
  return for_each_index(call.integer(4), [=](int64_t i) {
    const double steps = std::nearbyint(static_cast<float>(input.real(i) / scale.real(0)));
    output.set_real(i, std::clamp(steps + (zero ? zero.real(0) : 0), lowest, lowest + 255));
  });
}

// (input, output, scale, zero point or null, count)
Work dequantize(const Call& call) {
  const Elements input = call.elements(0), output = call.elements(1), scale = call.elements(2), zero = call.elements(3);
  return for_each_index(call.integer(4), [=](int64_t i) {
    output.set_real(i, (input.real(i) - (zero ? zero.real(0) : 0)) * scale.real(0));
  });
}

}  // namespace

Emulations elementwise_emulations() {
  return {
      {{"_UnaryElementWise", 4}, unary},
      {{"_BinaryElementWiseSimple", 5}, binary_with_scalars},
      {{"_BinaryElementWiseRhsPerChannelBatch1", 6}, binary_by_channel},
      {{"_BinaryElementWiseRhsPerChannelBatchN", 7}, binary_by_channel_in_batches},
      {{"_BinaryElementWise", 9}, binary_with_broadcast},
      {{"_TenaryElementWiseSimple", 5}, where_with_scalars},
      {{"_TenaryElementWise", 10}, where_with_broadcast},
      {{"_Clip", 7}, clip},
      {{"RangeKernel", 4}, range},
      {{"BroadcastBiasKernel", 7}, broadcast_bias},
      {{"BiasGeluKernel", 4}, bias_gelu},
      {{"VectorizedBiasGeluKernel", 4}, bias_gelu},
      {{"QuantizeLinearKernelStd", 6}, quantize},
      {{"DequantizeLinearKernelStd", 5}, dequantize},
  };
}

}  // namespace standin
