#include "ort/int8.h"

namespace onnxdrop::ort {
namespace {

constexpr const char* kDomain = "ai.onnxdrop.mc";
// An empty tensor may claim any size. With longer rows than this, the padded length could overflow.
constexpr int64_t kLongestRow = int64_t{1} << 60;

Input read_rows(const Context& context, const char* name) {
  Input rows = context.input(0);
  if (rows.shape.empty() || rows.shape.back() < 1 || rows.shape.back() > kLongestRow) {
    reject(name, " must have a last axis that is not empty, but has the shape ", rows.shape, ".");
  }
  return rows;
}

Shape with_last(Shape shape, int64_t size) {
  shape.back() = size;
  return shape;
}

class QuantizeKernel final : public Kernel {
 public:
  explicit QuantizeKernel(const Int8Kernels& kernels) : kernels_(kernels) {}

  void compute(const Context& context) const override {
    const Input x = read_rows(context, "X");
    const int64_t depth = x.shape.back();
    const Shape rows = with_last(x.shape, 1);
    auto* levels = static_cast<uint8_t*>(context.output(0, with_last(x.shape, padded_depth(depth))));
    auto* steps = static_cast<float*>(context.output(1, rows));
    kernels_.quantize({element_count(rows), depth, x.as<float>(), levels, steps}, context.executor());
  }

 private:
  Int8Kernels kernels_;
};

class RescaleKernel final : public Kernel {
 public:
  explicit RescaleKernel(const Int8Kernels& kernels) : kernels_(kernels) {}

  void compute(const Context& context) const override {
    const Input sums = read_rows(context, "sums");
    const int64_t columns = sums.shape.back();
    const Shape rows = with_last(sums.shape, 1);
    const float* row_steps = context.shaped<float>(1, "row_steps", rows);
    const float* column_steps = context.shaped<float>(2, "column_steps", {columns});
    const float* bias = context.shaped<float>(3, "bias", {columns});
    auto* y = static_cast<float*>(context.output(0, sums.shape));
    kernels_.rescale({element_count(rows), columns, sums.as<int32_t>(), row_steps, column_steps, bias, y},
                     context.executor());
  }

 private:
  Int8Kernels kernels_;
};

class MultiplyKernel final : public Kernel {
 public:
  explicit MultiplyKernel(const Int8Kernels& kernels) : kernels_(kernels) {}

  void compute(const Context& context) const override {
    const Input levels = read_rows(context, "levels");
    const int64_t depth = levels.shape.back(), columns = element_count(context.input(2).shape);
    if (depth % kBoundedDepth != 0) {
      reject("the last axis of levels must be a multiple of ", kBoundedDepth, ", but the shape is ", levels.shape, ".");
    }
    const Shape rows = with_last(levels.shape, 1);
    const Shape panels{panel_count(columns), depth / kDepthRun, kPanelColumns, kDepthRun};
    const MultiplyCall call{element_count(rows),
                            depth,
                            columns,
                            levels.as<uint8_t>(),
                            context.shaped<int8_t>(1, "panels", panels),
                            context.shaped<int32_t>(2, "column_sums", {columns}),
                            context.shaped<float>(3, "row_steps", rows),
                            context.shaped<float>(4, "column_steps", {columns}),
                            context.shaped<float>(5, "bias", {columns}),
                            static_cast<float*>(context.output(0, with_last(levels.shape, columns)))};
    kernels_.multiply(call, context.executor());
  }

 private:
  Int8Kernels kernels_;
};

}  // namespace

void add_int8_operators(Registry& registry, const Device& device, const Int8Kernels& kernels) {
  constexpr DType kFloat = DType::kFloat32;
  const auto quantize = [=](const Attributes&) { return std::make_unique<QuantizeKernel>(kernels); };
  registry.add({kDomain, "QuantizeRows", device, {kFloat}, {DType::kUint8, kFloat}, 0, quantize});
  const auto rescale = [=](const Attributes&) { return std::make_unique<RescaleKernel>(kernels); };
  registry.add({kDomain, "Rescale", device, {DType::kInt32, kFloat, kFloat, kFloat}, {kFloat}, 0, rescale});
  const auto multiply = [=](const Attributes&) { return std::make_unique<MultiplyKernel>(kernels); };
  const std::vector<DType> factors{DType::kUint8, DType::kInt8, DType::kInt32, kFloat, kFloat, kFloat};
  registry.add({kDomain, "MultiplyLevels", device, factors, {kFloat}, 0, multiply});
}

}  // namespace onnxdrop::ort
