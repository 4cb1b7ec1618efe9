#include "ort/dropout.h"

#include <atomic>

#include "core/dropout_checks.h"
#include "core/philox.h"

#ifdef __linux__
#include <unistd.h>
#else
#include <random>
#endif

namespace onnxdrop::ort {
namespace {

constexpr const char* kDomain = "ai.onnxdrop";

enum class Kind { kDropout, kGrad, kMask, kApply };

class DropoutKernel final : public Kernel {
 public:
  DropoutKernel(const Attributes& attributes, Kind kind, DType dtype, const DropoutKernels& kernels)
      : kind_(kind),
        dtype_(dtype),
        kernels_(kernels),
        variant_(checked_variant(attributes.integer("variant").value_or(0))),
        site_(attributes.integer("site").value_or(0)),
        batch_axis_(attributes.integer("batch_axis").value_or(0)),
        shared_axes_(attributes.integers("shared_axes")) {}

  void compute(const Context& context) const override {
    const Input x = context.input(0);
    DropoutCall call = kind_ == Kind::kApply ? masked(x, context.input(2)) : keyed(x, context.input(2));
    call.dtype = dtype_;
    call.variant = variant_;
    call.forward = kind_ == Kind::kDropout;
    call.site = site_;
    call.ratio = context.scalar<float>(1, "ratio");
    call.active = context.scalar<bool>(3, "active");
    if (context.on_host()) check_ratio(*call.ratio);

    if (kind_ == Kind::kMask) {
      call.layout = by_part(call.layout);
      call.y = context.output(0, {call.layout.parts, mask_row_bytes(call.layout)});
    } else {
      call.x = x.data;
      call.y = context.output(0, x.shape);
    }
    if (call.layout.count == 0) return;
    const auto launch = kind_ == Kind::kMask    ? kernels_.mask
                        : kind_ == Kind::kApply ? kernels_.apply
                                                : kernels_.dropout;
    launch(call, context.executor());
  }

 private:
  DropoutCall keyed(const Input& x, const Input& keys) const {
    if (keys.shape.size() != 2 || keys.shape[1] != 4)
      reject("keys must have the shape [R, 4], but has ", keys.shape, ".");
    DropoutCall call{};
    call.layout = make_layout(x.shape, keys.shape[0], batch_axis_, shared_axes_);
    call.keys = keys.as<int64_t>();
    return call;
  }

  DropoutCall masked(const Input& x, const Input& mask) const {
    if (mask.shape.size() != 2) reject("mask must have the shape [R, bytes], but has ", mask.shape, ".");
    DropoutCall call{};
    call.layout = make_layout(x.shape, mask.shape[0], batch_axis_, {});
    if (const int64_t bytes = mask_row_bytes(call.layout); mask.shape[1] != bytes) {
      reject("mask must have the shape ", Shape{mask.shape[0], bytes}, ", but has ", mask.shape, ".");
    }
    call.mask = mask.as<uint8_t>();
    return call;
  }

  Kind kind_;
  DType dtype_;
  DropoutKernels kernels_;
  Variant variant_;
  int64_t site_;
  int64_t batch_axis_;
  Shape shared_axes_;
};

// Asked on every run, so that processes forked from one session do not repeat each other.
int64_t entropy() {
#ifdef __linux__
  int64_t value;
  if (getentropy(&value, sizeof value) != 0) {
    throw std::runtime_error("the system gave no entropy. Set the seed attribute of the Seed node.");
  }
  return value;
#else
  std::random_device device;
  return static_cast<int64_t>(uint64_t{device()} << 32 | device());
#endif
}

class SeedKernel final : public Kernel {
 public:
  SeedKernel(const Attributes& attributes, const DropoutKernels& kernels)
      : seed_(attributes.integer("seed").value_or(-1)),
        seeder_(kernels.make_seeder ? kernels.make_seeder(seed_ < 0 ? entropy() : seed_) : nullptr) {}

  void compute(const Context& context) const override {
    auto* output = static_cast<int64_t*>(context.output(0, {}));
    if (seeder_) return seeder_(output, context.executor());
    *output = seed_ < 0 ? entropy() : seed_value(seed_, runs_.fetch_add(1, std::memory_order_relaxed));
  }

 private:
  int64_t seed_;
  Seeder seeder_;
  mutable std::atomic<uint64_t> runs_{0};
};

}  // namespace

void add_dropout_operators(Registry& registry, const Device& device, const DropoutKernels& kernels) {
  for (const DType dtype : {DType::kFloat32, DType::kFloat64, DType::kFloat16, DType::kBFloat16}) {
    const auto add = [&](const char* name, Kind kind, DType source, DType output) {
      const auto make = [=](const Attributes& attributes) {
        return std::make_unique<DropoutKernel>(attributes, kind, dtype, kernels);
      };
      const int in_place = output == dtype ? 1 : 0;
      registry.add({kDomain, name, device, {dtype, DType::kFloat32, source, DType::kBool}, {output}, in_place, make});
    };
    add("Dropout", Kind::kDropout, DType::kInt64, dtype);
    add("DropoutGrad", Kind::kGrad, DType::kInt64, dtype);
    add("DropoutMask", Kind::kMask, DType::kInt64, DType::kUint8);
    add("DropoutApply", Kind::kApply, DType::kUint8, dtype);
  }
  const auto make_seed = [=](const Attributes& attributes) {
    return std::make_unique<SeedKernel>(attributes, kernels);
  };
  registry.add({kDomain, "Seed", device, {}, {DType::kInt64}, 0, make_seed});
}

}  // namespace onnxdrop::ort
