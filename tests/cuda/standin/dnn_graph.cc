// cuDNN's graph interface. Any graph gets a plan, but only one that is a single convolution computes something.
#include <algorithm>
#include <map>

#include "dnn.h"

using namespace standin;
using namespace standin::dnn;

namespace {

enum AttributeType { kDataType = 1, kInt64 = 3, kPointer = 6, kDescriptor = 15, kInt32 = 23 };

enum Attribute {
  kDilations = 102,
  kWindowStrides = 103,
  kPaddingBefore = 105,
  kHeuristicsGraph = 201,
  kEngineConfigurations = 202,
  kPlanConfiguration = 401,
  kForwardSettings = 702,
  kForwardWeights = 703,
  kForwardInput = 704,
  kForwardOutput = 705,
  kTransposedSettings = 708,
  kTransposedWeights = 709,
  kTransposedOutput = 710,
  kTransposedInput = 711,
  kOperations = 801,
  kTensorType = 901,
  kTensorShape = 902,
  kTensorStrides = 903,
  kTensorId = 906,
  kBoundIds = 1000,
  kBoundPointers = 1001,
};

// Of any kind. It keeps copies of the descriptors that it is given, since the caller may destroy those.
struct Descriptor {
  std::map<int, Sizes> numbers;
  std::map<int, std::vector<Descriptor>> parts;

  const Descriptor& part(Attribute name) const { return parts.at(name).at(0); }
};

struct Operand : Tensor {
  Elements data;
};

Operand bind(const Descriptor& described, const Descriptor& bindings) {
  const auto& numbers = described.numbers;
  const Tensor tensor{static_cast<int>(numbers.at(kTensorType)[0]), numbers.at(kTensorShape),
                      numbers.at(kTensorStrides)};
  if (tensor.type > kHalf) throw NotEmulated();
  const Sizes& ids = bindings.numbers.at(kBoundIds);
  const size_t index = std::find(ids.begin(), ids.end(), numbers.at(kTensorId)[0]) - ids.begin();
  return {tensor, tensor.elements(reinterpret_cast<void*>(bindings.numbers.at(kBoundPointers).at(index)))};
}

// Calls `visit` with the offsets in x and in the weights of each product that element `i` of y sums.
template <class Visit>
void for_each_product(const Window& window, const Tensor& x, const Tensor& weights, const Tensor& y, int64_t i,
                      Visit visit) {
  const int64_t filters = y.shape[1], pixels = y.size() / y.shape[0] / filters, filter = i / pixels % filters;
  const int64_t channels = weights.shape[1], group = filter / (filters * channels / x.shape[1]);
  const int64_t start = i / pixels / filters * x.strides[0] + group * channels * x.strides[1];
  for (int64_t tap = 0, taps = product(window.shape); tap < taps; ++tap) {
    const int64_t offset = window.offset(x, y, i % pixels, tap);
    if (offset < 0) continue;
    const int64_t first_weight = weights.offset(weights, filter * channels * taps + tap);
    for (int64_t channel = 0; channel < channels; ++channel) {
      visit(start + offset + channel * x.strides[1], first_weight + channel * weights.strides[1]);
    }
  }
}

Window window_of(const Descriptor& settings, const Tensor& weights) {
  return {{weights.shape.begin() + 2, weights.shape.end()},
          settings.numbers.at(kWindowStrides),
          settings.numbers.at(kDilations),
          settings.numbers.at(kPaddingBefore)};
}

Work convolution(const Descriptor& operation, const Descriptor& bindings) {
  const Operand x = bind(operation.part(kForwardInput), bindings), y = bind(operation.part(kForwardOutput), bindings);
  const Operand weights = bind(operation.part(kForwardWeights), bindings);
  return [=, window = window_of(operation.part(kForwardSettings), weights)] {
    for (int64_t i = 0; i < y.size(); ++i) {
      double sum = 0;
      for_each_product(window, x, weights, y, i, [&](int64_t in_x, int64_t in_weights) {
        sum += x.data.real(in_x) * weights.data.real(in_weights);
      });
      y.data.set_real(y.offset(y, i), sum);
    }
  };
}

// The same products, from y back to x, which is packed.
Work transposed_convolution(const Descriptor& operation, const Descriptor& bindings) {
  const Operand x = bind(operation.part(kTransposedOutput), bindings),
                y = bind(operation.part(kTransposedInput), bindings);
  const Operand weights = bind(operation.part(kTransposedWeights), bindings);
  return [=, window = window_of(operation.part(kTransposedSettings), weights)] {
    std::vector<double> sums(x.size());
    for (int64_t i = 0; i < y.size(); ++i) {
      const double value = y.data.real(y.offset(y, i));
      for_each_product(window, x, weights, y, i, [&](int64_t in_x, int64_t in_weights) {
        sums.at(in_x) += value * weights.data.real(in_weights);
      });
    }
    for (int64_t i = 0; i < x.size(); ++i) x.data.set_real(i, sums[i]);
  };
}

Work emulate(const std::vector<Descriptor>& operations, const Descriptor& bindings) {
  if (operations.size() != 1) return {};
  try {
    if (operations[0].parts.count(kForwardSettings)) return convolution(operations[0], bindings);
    if (operations[0].parts.count(kTransposedSettings)) return transposed_convolution(operations[0], bindings);
  } catch (const NotEmulated&) {
  }
  return {};
}

}  // namespace

extern "C" {

int cudnnBackendCreateDescriptor(int, Descriptor** descriptor) {
  *descriptor = new Descriptor;
  return kSuccess;
}

int cudnnBackendDestroyDescriptor(Descriptor* descriptor) {
  delete descriptor;
  return kSuccess;
}

int cudnnBackendFinalize(Descriptor*) { return kSuccess; }

int cudnnBackendSetAttribute(Descriptor* descriptor, int name, int type, int64_t count, const void* values) {
  if (type == kDataType) descriptor->numbers[name] = {*static_cast<const int*>(values)};
  if (type == kInt64 || type == kPointer) {
    const auto* numbers = static_cast<const int64_t*>(values);
    descriptor->numbers[name].assign(numbers, numbers + count);
  }
  if (type == kDescriptor) {
    const auto* parts = static_cast<Descriptor* const*>(values);
    descriptor->parts[name].clear();
    for (int64_t i = 0; i < count; ++i) descriptor->parts[name].push_back(*parts[i]);
  }
  return kSuccess;
}

// There is one of each thing that is a descriptor, such as an engine, and every number is 0, such as a workspace's
// size. Lists of notes are empty. The one configuration that the heuristics offer is a copy of the graph.
int cudnnBackendGetAttribute(Descriptor* descriptor, int name, int type, int64_t capacity, int64_t* count,
                             void* values) {
  if (count) *count = type == kDescriptor || type == kInt64 || type == kInt32;
  if (!values || !capacity) return kSuccess;
  if (name == kEngineConfigurations) **static_cast<Descriptor**>(values) = descriptor->part(kHeuristicsGraph);
  if (type == kInt64) std::fill_n(static_cast<int64_t*>(values), capacity, 0);
  if (type == kInt32) std::fill_n(static_cast<int32_t*>(values), capacity, 0);
  return kSuccess;
}

int cudnnBackendExecute(Handle* handle, const Descriptor* plan, const Descriptor* bindings) {
  return run(handle, __func__, emulate(plan->part(kPlanConfiguration).parts.at(kOperations), *bindings));
}
}
