#include "ort/reducer.h"

namespace onnxdrop::ort {
namespace {

constexpr const char* kDomain = "ai.onnxdrop.mc";
// An empty tensor may claim any size. With more classes than this, the count of planes could overflow.
constexpr int64_t kMostClasses = int64_t{1} << 60;

int read_choice(const Attributes& attributes, const char* name, int highest) {
  const int64_t value = attributes.integer(name).value_or(0);
  if (value < 0 || value > highest) reject(name, " must be from 0 to ", highest, ", but is ", value, ".");
  return static_cast<int>(value);
}

// With no sizes yet.
Reduction read_reduction(const Attributes& attributes) {
  Reduction reduction{};
  constexpr int kLastReading = static_cast<int>(Reading::kIndependentLogProbabilities);
  reduction.reading = static_cast<Reading>(read_choice(attributes, "reading", kLastReading));
  reduction.has_squares = read_choice(attributes, "squares", 1) && reduction.has_probs();
  return reduction;
}

Input read_sums(const Context& context, size_t index) {
  Input sums = context.input(index);
  if (sums.shape.size() != 3) reject("sums must have the shape [groups, planes, places], but has ", sums.shape, ".");
  return sums;
}

class AccumulateKernel final : public Kernel {
 public:
  AccumulateKernel(const Attributes& attributes, DType dtype, const ReducerKernels& kernels)
      : reduction_(read_reduction(attributes)),
        dtype_(dtype),
        checked_(read_choice(attributes, "checked", 1)),
        kernels_(kernels) {}

  void compute(const Context& context) const override {
    const Input x = context.input(0), sums = read_sums(context, 1);
    if (x.shape.size() != 4 || x.shape[2] > kMostClasses) {
      reject("X must have the shape [samples, groups, classes, places], but has ", x.shape, ".");
    }
    const Reduction reduction{reduction_.reading, reduction_.has_squares, x.shape[1], x.shape[2], x.shape[3]};
    const Shape shape{reduction.groups, reduction.planes(), reduction.places};
    const bool started = sums.shape[0] > 0;
    if (started && sums.shape != shape) {
      reject("samples of the shape ", x.shape, " need sums of ", shape, ", but these have ", sums.shape,
             ": the output changes its shape from sample to sample, so it has no mean. Choose outputs of a fixed "
             "shape.");
    }
    auto* new_sums = static_cast<double*>(context.output(0, shape));
    if (reduction.groups == 0 || reduction.places == 0) return;
    kernels_.accumulate(
        {reduction, dtype_, checked_, x.shape[0], x.data, started ? sums.as<double>() : nullptr, new_sums},
        context.executor());
  }

 private:
  Reduction reduction_;
  DType dtype_;
  bool checked_;
  ReducerKernels kernels_;
};

class StatisticsKernel final : public Kernel {
 public:
  StatisticsKernel(const Attributes& attributes, const ReducerKernels& kernels)
      : reduction_(read_reduction(attributes)), kernels_(kernels) {}

  void compute(const Context& context) const override {
    const Input sums = read_sums(context, 0);
    const Reduction r{reduction_.reading, reduction_.has_squares, sums.shape[0], classes_in(sums.shape), sums.shape[2]};
    Shape shape = sums.shape;
    size_t index = 0;
    const auto next = [&](bool exists, int64_t classes) {
      shape[1] = exists ? classes : 0;
      return static_cast<double*>(context.output(index++, shape));
    };
    StatisticsCall call{};
    call.reduction = r;
    call.sums = sums.as<double>();
    for (double** moment : {&call.mean, &call.variance, &call.deviation, &call.error}) *moment = next(true, r.classes);
    call.probs = next(r.has_probs(), r.classes);
    call.probs_error = next(r.has_squares, r.classes);
    call.entropy = next(r.has_probs(), r.score_planes());
    call.information = next(r.has_probs(), r.score_planes());
    call.angle = next(r.reading == Reading::kDirections, 1);
    if (r.groups > 0 && r.places > 0) kernels_.statistics(call, context.executor());
  }

 private:
  int64_t classes_in(const Shape& sums) const {
    Reduction one_class = reduction_;
    one_class.classes = 1;
    const int64_t fixed = reduction_.planes(), each = one_class.planes() - fixed;
    if (sums[1] < fixed || (sums[1] - fixed) % each != 0) {
      reject("sums must have ", each, " planes for each class and ", fixed, " more, but has the shape ", sums,
             ". Give Statistics the same reading and squares as Accumulate.");
    }
    return (sums[1] - fixed) / each;
  }

  Reduction reduction_;
  ReducerKernels kernels_;
};

}  // namespace

// The runtime is not offered the sums for reuse: it would go by their declared shape, and fail on the empty start.
void add_reducer_operators(Registry& registry, const Device& device, const ReducerKernels& kernels) {
  constexpr DType kSums = DType::kFloat64;
  for (const DType dtype : {DType::kFloat32, DType::kFloat64, DType::kFloat16, DType::kBFloat16}) {
    const auto make = [=](const Attributes& given) {
      return std::make_unique<AccumulateKernel>(given, dtype, kernels);
    };
    registry.add({kDomain, "Accumulate", device, {dtype, kSums}, {kSums}, 0, make});
  }
  const auto make = [=](const Attributes& given) { return std::make_unique<StatisticsKernel>(given, kernels); };
  registry.add({kDomain, "Statistics", device, {kSums}, std::vector<DType>(9, kSums), 0, make});
}

}  // namespace onnxdrop::ort
