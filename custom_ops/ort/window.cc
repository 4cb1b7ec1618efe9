#include "ort/window.h"

#include "core/window_checks.h"

namespace onnxdrop::ort {
namespace {

constexpr const char* kDomain = "ai.onnxdrop.sparse";
// ONNX's undefined type, which the runtime takes to mean any type.
constexpr DType kAnyType{0};

// The element types that one registration stands for.
struct Types {
  DType values, input_start, output_start, scale;
};

Input read_matrix(const Context& context, size_t index, const char* name, const char* axes) {
  Input input = context.input(index);
  if (input.shape.size() != 2) reject(name, " must have the shape ", axes, ", but has ", input.shape, ".");
  return input;
}

Input read_weights(const Context& context, size_t index) {
  return read_matrix(context, index, "W", "[output size, input size]");
}

const void* read_vector(const Context& context, size_t index, const char* name, int64_t size, const char* meaning) {
  const Input input = context.input(index);
  if (input.shape.size() != 1 || input.shape[0] != size) {
    reject(name, " must have the shape [", size, "], one value for each ", meaning, ", but has ", input.shape, ".");
  }
  return input.data;
}

int64_t read_window(const Attributes& attributes, const char* name) {
  const std::optional<int64_t> size = attributes.integer(name);
  if (!size) reject("the attribute ", name, " is missing. Build the node with onnxdrop.ops.");
  if (*size < 0) reject(name, " must be at least 0, but is ", *size, ".");
  return *size;
}

// The starts are the inputs `first` and `first + 1`.
WindowCall make_call(const Context& context, const Types& types, const Input& w, size_t first, int64_t batch,
                     int64_t height, int64_t width) {
  const Starts left{read_vector(context, first, "input_start", batch, "example"), types.input_start == DType::kInt64};
  const Starts top{read_vector(context, first + 1, "output_start", batch, "example"),
                   types.output_start == DType::kInt64};
  WindowCall call{};
  call.windows = {batch, w.shape[0], w.shape[1], height, width, top, left};
  check_windows(call.windows, context.on_host());
  call.dtype = types.values;
  call.w = w.data;
  return call;
}

class ForwardKernel final : public Kernel {
 public:
  ForwardKernel(const Attributes& attributes, const Types& types, const WindowKernels& kernels)
      : types_(types), kernels_(kernels), height_(read_window(attributes, "output_window")) {}

  void compute(const Context& context) const override {
    const Input x = read_matrix(context, 0, "X", "[batch, input window]"), w = read_weights(context, 1);
    WindowCall call = make_call(context, types_, w, 2, x.shape[0], height_, x.shape[1]);
    call.x = x.data;
    call.b = read_vector(context, 4, "B", w.shape[0], "row of W");
    call.result = context.output(0, {x.shape[0], height_});
    if (x.shape[0] > 0 && height_ > 0) kernels_.forward(call, context.executor());
  }

 private:
  Types types_;
  WindowKernels kernels_;
  int64_t height_;
};

class GradKernel final : public Kernel {
 public:
  GradKernel(const Attributes& attributes, const Types& types, const WindowKernels& kernels)
      : types_(types), kernels_(kernels), width_(read_window(attributes, "input_window")) {}

  void compute(const Context& context) const override {
    const Input dy = read_matrix(context, 0, "dY", "[batch, output window]");
    WindowCall call = make_call(context, types_, read_weights(context, 1), 2, dy.shape[0], dy.shape[1], width_);
    call.dy = dy.data;
    call.result = context.output(0, {dy.shape[0], width_});
    if (dy.shape[0] > 0 && width_ > 0) kernels_.grad(call, context.executor());
  }

 private:
  Types types_;
  WindowKernels kernels_;
  int64_t width_;
};

class AccumulateKernel final : public Kernel {
 public:
  AccumulateKernel(const Types& types, const WindowKernels& kernels) : types_(types), kernels_(kernels) {}

  // Everything is checked before anything is written, so a refused update leaves the weights as they were.
  void compute(const Context& context) const override {
    const Input w = read_weights(context, 0), x = read_matrix(context, 2, "X", "[batch, input window]");
    const Input dy = read_matrix(context, 3, "dY", "[batch, output window]");
    if (x.shape[0] != dy.shape[0]) {
      reject("X and dY must have one row for each example, but have the shapes ", x.shape, " and ", dy.shape, ".");
    }
    WindowCall call = make_call(context, types_, w, 4, x.shape[0], dy.shape[1], x.shape[1]);
    call.x = x.data;
    call.dy = dy.data;
    call.b = read_vector(context, 1, "B", w.shape[0], "row of W");
    call.scale = context.scalar<void>(6, "scale");
    call.scale_is_float32 = types_.scale == DType::kFloat32;
    call.result = context.output(0, w.shape);
    call.new_b = context.output(1, {w.shape[0]});
    kernels_.accumulate(call, context.executor());
  }

 private:
  Types types_;
  WindowKernels kernels_;
};

void add_typed(Registry& registry, const Device& device, const WindowKernels& kernels, const Types& types) {
  const DType t = types.values, left = types.input_start, top = types.output_start;
  const auto forward = [=](const Attributes& given) { return std::make_unique<ForwardKernel>(given, types, kernels); };
  const auto grad = [=](const Attributes& given) { return std::make_unique<GradKernel>(given, types, kernels); };
  const auto accumulate = [=](const Attributes&) { return std::make_unique<AccumulateKernel>(types, kernels); };
  if (types.scale == t) {
    registry.add({kDomain, "WindowSparse", device, {t, t, left, top, t}, {t}, 0, forward});
    registry.add({kDomain, "WindowSparseGrad", device, {t, t, left, top}, {t}, 0, grad});
  }
  const std::vector<DType> inputs{t, t, t, t, left, top, types.scale, kAnyType};
  registry.add({kDomain, "WindowSparseAccumulate", device, inputs, {t, t}, 2, accumulate});
}

}  // namespace

void add_window_operators(Registry& registry, const Device& device, const WindowKernels& kernels) {
  for (const DType values : {DType::kFloat32, DType::kFloat64, DType::kFloat16}) {
    for (const DType left : {DType::kInt64, DType::kInt32}) {
      for (const DType top : {DType::kInt64, DType::kInt32}) {
        add_typed(registry, device, kernels, {values, left, top, values});
        if (values != DType::kFloat32) add_typed(registry, device, kernels, {values, left, top, DType::kFloat32});
      }
    }
  }
}

}  // namespace onnxdrop::ort
