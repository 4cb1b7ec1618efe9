#include "ort/conv.h"

#include <algorithm>
#include <vector>

#include "core/host_device.h"

namespace onnxdrop::ort {
namespace {

constexpr const char* kDomain = "ai.onnxdrop.mc";
// Of an attribute's numbers. Products of three, with a size of the input, then fit 64 bits.
constexpr int64_t kLargestSetting = 1 << 12;
// A panel's offsets have 32 bits.
constexpr int64_t kMostSteps = 1 << 25;

// How the number of a window's positions is found. The last two ignore `pads`, as ONNX's auto_pad does.
enum class Padding { kFloor, kCeil, kSameUpper, kSameLower };

int64_t read_choice(const Attributes& attributes, const char* name, int64_t least, int64_t most) {
  const int64_t value = attributes.integer(name).value_or(least);
  if (value < least || value > most) reject(name, " must be from ", least, " to ", most, ", but is ", value, ".");
  return value;
}

// An absent list holds `least` throughout.
Shape read_list(const Attributes& attributes, const char* name, size_t count, int64_t least) {
  const Shape values = attributes.integers(name);
  if (values.empty()) return Shape(count, least);
  const auto [low, high] = std::minmax_element(values.begin(), values.end());
  if (values.size() != count || *low < least || *high > kLargestSetting) {
    reject(name, " must hold ", count, " numbers from ", least, " to ", kLargestSetting, ", but is ", values, ".");
  }
  return values;
}

// Where an axis of a map of this rank goes among kMapAxes.
int place_of(size_t axis, size_t rank) { return static_cast<int>(axis + kMapAxes - rank); }

class LayerKernel final : public Kernel {
 public:
  LayerKernel(const ConvKernels& kernels, LayerKind kind, const Attributes& attributes)
      : kernels_(kernels), kind_(kind), rank_(attributes.integers("kernel").size()) {
    if (rank_ < 1 || rank_ > kMapAxes) reject("kernel must hold one to three sizes, but holds ", rank_, ".");
    kernel_ = read_list(attributes, "kernel", rank_, 1);
    strides_ = read_list(attributes, "strides", rank_, 1);
    dilations_ = read_list(attributes, "dilations", rank_, 1);
    pads_ = read_list(attributes, "pads", 2 * rank_, 0);
    phases_ = read_list(attributes, "phases", rank_, 1);
    crops_ = read_list(attributes, "crops", 2 * rank_, 0);
    padding_ = static_cast<Padding>(read_choice(attributes, "padding", 0, 3));
    activation_ = static_cast<Activation>(read_choice(attributes, "activation", 0, kActivationCount - 1));
    groups_ = read_choice(attributes, "groups", 1, mixes_channels(kind_) ? kMostSteps : 1);
    if (!mixes_channels(kind_) && element_count(phases_) > 1)
      reject("only a layer that mixes channels can have phases.");
  }

  void compute(const Context& context) const override {
    const Input table = context.input(0), addend = context.input(1), factors = context.input(2);
    if (table.shape.size() != 2 || table.shape[0] != kTableRows || table.shape[1] < 1) {
      reject("table must have ", int{kTableRows}, " rows and some columns, but has the shape ", table.shape, ".");
    }
    LayerCall call{};
    call.kind = kind_, call.activation = activation_, call.groups = groups_;
    call.columns = table.shape[1], call.table = table.as<float>();
    const Shape x = read_sources(context, call);
    Shape own{x[0]};
    for (size_t i = 0; i < rank_; ++i) own.push_back((call.axes[place_of(i, rank_)] = axis(i, x[i + 1])).output);
    own.push_back(call.columns);
    read_weights(context, call);

    const Shape shape = broadcast(broadcast(own, addend.shape, "addend"), factors.shape, "factors");
    for (size_t i = 0; i < rank_; ++i) {
      MapAxis& each = call.axes[place_of(i, rank_)];
      if (each.output == shape[i + 1]) continue;
      if (each.phases > 1 || each.crop > 0) reject("the result of a layer with phases or crops cannot be broadcast.");
      each.stride = 0, each.positions = each.output = shape[i + 1];
    }
    call.samples = shape[0];
    call.addend = operand(addend), call.factors = operand(factors);
    call.y = static_cast<float*>(context.output(0, shape));
    if (element_count(shape) > 0) kernels_.layer(call, context.executor());
  }

 private:
  // Returns the shape that the parts of X share: all but their channels.
  Shape read_sources(const Context& context, LayerCall& call) const {
    const size_t first = kind_ == LayerKind::kMaximum ? 3 : kind_ == LayerKind::kLevels ? 6 : 4;
    Shape shared;
    for (size_t index = first, count = context.input_count(); index < count; ++index) {
      const Input x = context.input(index);
      if (x.shape.size() != rank_ + 2 || *std::min_element(x.shape.begin() + 1, x.shape.end() - 1) < 1) {
        reject("X must have ", rank_ + 2, " axes and some pixels, but has the shape ", x.shape, ".");
      }
      const Shape own(x.shape.begin(), x.shape.end() - 1);
      if (index > first && own != shared) reject("maps of the sizes ", shared, " and ", own, " cannot be joined.");
      shared = own;
      call.sources.push_back({x.as<float>(), own[0] > 1 ? element_count(x.shape) / own[0] : 0, x.shape.back()});
      call.channels += x.shape.back();
    }
    if (call.channels < 1) reject("X has no channels.");
    return shared;
  }

  MapAxis axis(size_t i, int64_t size) const {
    MapAxis axis{size, kernel_[i], strides_[i], dilations_[i], pads_[i], 0, phases_[i], crops_[i], 0};
    const int64_t window = (axis.kernel - 1) * axis.dilation + 1;
    if (padding_ == Padding::kSameUpper || padding_ == Padding::kSameLower) {
      axis.positions = ceil_div(size, axis.stride);
      const int64_t missing = std::max<int64_t>((axis.positions - 1) * axis.stride + window - size, 0);
      axis.pad = (missing + (padding_ == Padding::kSameLower)) / 2;
    } else {
      const int64_t room = size + pads_[i] + pads_[rank_ + i] - window;
      // Division rounds towards 0, so a pool gives a window that is a little too large one position, as the runtime's.
      axis.positions = room < 0 && kind_ != LayerKind::kMaximum ? 0 : room / axis.stride + 1;
      // A last window must start before the padding.
      const bool has_more = room > 0 && room % axis.stride != 0 && axis.positions * axis.stride < size + axis.pad;
      axis.positions += padding_ == Padding::kCeil && has_more;
    }
    axis.output = axis.positions * axis.phases - crops_[i] - crops_[rank_ + i];
    if (axis.output < 1) reject("a map of size ", size, " is too small for a window of ", window, ".");
    return axis;
  }

  void read_weights(const Context& context, LayerCall& call) const {
    if (mixes_channels(kind_) ? call.channels % groups_ != 0 || call.columns % groups_ != 0
                              : call.channels != call.columns) {
      reject("X has ", call.channels, " channels, which do not suit ", call.columns, " outputs in ", groups_,
             " groups.");
    }
    if (call.taps() > kMostSteps / call.group_words()) reject("the window is too large.");
    if (kind_ == LayerKind::kMaximum) return;
    const int64_t panels = panel_count(call.columns / groups_);
    Shape shape{panels, call.taps(), kPanelColumns};
    if (mixes_channels(kind_)) shape = {call.phases(), groups_, panels, call.taps(), call.group_words(), kPanelColumns};
    if (kind_ == LayerKind::kLevels) {
      if (groups_ > 1 && call.channels / groups_ % kDepthRun != 0) {
        reject("each group must have a multiple of ", kDepthRun, " channels, but has ", call.channels / groups_, ".");
      }
      shape.push_back(kDepthRun);
      call.input_scales = context.shaped<float>(4, "input_scales", {call.channels});
      call.column_sums = context.shaped<int32_t>(5, "column_sums", {call.phases(), call.columns});
    }
    call.panels = context.shaped<void>(3, "panels", shape);
  }

  static Shape broadcast(Shape shape, const Shape& other, const char* name) {
    bool fits = other.size() == shape.size() && other.back() == shape.back();
    for (size_t i = 0; fits && i < shape.size(); ++i) fits = shape[i] == other[i] || shape[i] == 1 || other[i] == 1;
    if (!fits) reject(name, " has the shape ", other, ", which cannot be broadcast with ", shape, ".");
    for (size_t i = 0; i < shape.size(); ++i) shape[i] = shape[i] == 1 ? other[i] : shape[i];
    return shape;
  }

  Operand operand(const Input& input) const {
    Operand result{input.as<float>(), 0, {}};
    int64_t stride = input.shape.back();
    for (size_t i = rank_; i-- > 0; stride *= input.shape[i + 1]) {
      result.strides[place_of(i, rank_)] = input.shape[i + 1] == 1 ? 0 : stride;
    }
    result.sample_stride = input.shape[0] == 1 ? 0 : stride;
    return result;
  }

  ConvKernels kernels_;
  LayerKind kind_;
  size_t rank_;
  Shape kernel_, strides_, dilations_, pads_, phases_, crops_;
  Padding padding_;
  Activation activation_;
  int64_t groups_;
};

class ResampleKernel final : public Kernel {
 public:
  explicit ResampleKernel(const ConvKernels& kernels) : kernels_(kernels) {}

  void compute(const Context& context) const override {
    const Input x = context.input(0), given = context.input(2);
    const size_t rank = x.shape.size();
    if (rank < 3 || rank > kResampledAxes) reject("X must have three to five axes, but has the shape ", x.shape, ".");
    const int64_t* sizes = context.shaped<int64_t>(1, "sizes", {static_cast<int64_t>(rank)});
    const Shape shape(sizes, sizes + rank);
    std::vector<float> coordinates(given.as<float>(), given.as<float>() + element_count(given.shape));
    static constexpr float kOrigin = 0;
    ResampleCall call{};
    std::fill_n(call.input, kResampledAxes, 1), std::fill_n(call.output, kResampledAxes, 1);
    std::fill_n(call.coordinates, kResampledAxes, &kOrigin);
    float* next = coordinates.data();
    for (size_t i = 0; i < rank; ++i) {
      if (shape[i] < 0 || shape[i] > coordinates.data() + coordinates.size() - next || (shape[i] && !x.shape[i])) {
        reject("sizes is ", shape, ", which does not suit X's shape ", x.shape, " and ", coordinates.size(),
               " coordinates.");
      }
      if (x.shape[i] > 1 << 24) reject("float32 cannot hold the coordinates of the shape ", x.shape, ".");
      const size_t axis = i == 0 ? 0 : i + kResampledAxes - rank;
      call.input[axis] = x.shape[i], call.output[axis] = shape[i], call.coordinates[axis] = next;
      const auto last = static_cast<float>(x.shape[i] - 1);
      for (const float* end = next + shape[i]; next < end; ++next) *next = *next > 0 ? std::min(*next, last) : 0;
    }
    call.x = x.as<float>();
    call.y = static_cast<float*>(context.output(0, shape));
    if (element_count(shape) > 0) kernels_.resample(call, context.executor());
  }

 private:
  ConvKernels kernels_;
};

class MoveKernel final : public Kernel {
 public:
  MoveKernel(const ConvKernels& kernels, bool to_last) : kernels_(kernels), to_last_(to_last) {}

  void compute(const Context& context) const override {
    const Input x = context.input(0);
    if (x.shape.size() < 3) reject("X must have at least three axes, but has the shape ", x.shape, ".");
    Shape shape = x.shape;
    const auto cut = to_last_ ? shape.begin() + 2 : shape.end() - 1;
    const int64_t rows = element_count({shape.begin() + 1, cut}), columns = element_count({cut, shape.end()});
    std::rotate(shape.begin() + 1, cut, shape.end());
    auto* y = static_cast<float*>(context.output(0, shape));
    if (element_count(shape) > 0) kernels_.transpose({shape[0], rows, columns, x.as<float>(), y}, context.executor());
  }

 private:
  ConvKernels kernels_;
  bool to_last_;
};

}  // namespace

void add_conv_operators(Registry& registry, const Device& device, const ConvKernels& kernels) {
  constexpr DType kFloat = DType::kFloat32;
  const auto add = [&](const char* name, LayerKind kind, const std::vector<DType>& weights) {
    std::vector<DType> inputs(4, kFloat);
    inputs.insert(inputs.end() - 1, weights.begin(), weights.end());
    const auto make = [=](const Attributes& given) { return std::make_unique<LayerKernel>(kernels, kind, given); };
    registry.add({kDomain, name, device, inputs, {kFloat}, 0, make, true});
  };
  add("Convolve", LayerKind::kDense, {kFloat});
  add("ConvolveLevels", LayerKind::kLevels, {DType::kInt8, kFloat, DType::kInt32});
  add("ConvolveChannels", LayerKind::kDepthwise, {kFloat});
  add("PoolMaximum", LayerKind::kMaximum, {});
  for (const bool to_last : {false, true}) {
    const auto move = [=](const Attributes&) { return std::make_unique<MoveKernel>(kernels, to_last); };
    registry.add({kDomain, to_last ? "ChannelsLast" : "ChannelsFirst", device, {kFloat}, {kFloat}, 0, move});
  }
  const auto resample = [=](const Attributes&) { return std::make_unique<ResampleKernel>(kernels); };
  registry.add({kDomain, "Resample", device, {kFloat, DType::kInt64, kFloat}, {kFloat}, 0, resample});
}

}  // namespace onnxdrop::ort
