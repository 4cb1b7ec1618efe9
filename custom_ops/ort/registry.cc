#include "ort/registry.h"

#include <limits>

namespace onnxdrop::ort {
namespace {

struct Instance {
  const Api& api;
  Device device;
  std::unique_ptr<Kernel> kernel;
};

// The runtime passes this callback no operator, hence one function for each count.
template <size_t kCount>
size_t leading_pairs(int** inputs, int** outputs) {
  static int indices[] = {0, 1};
  *inputs = *outputs = indices;
  return kCount;
}

}  // namespace

struct Registry::Entry : CustomOp {
  Operator description;

  static const Operator& of(const CustomOp* op) { return static_cast<const Entry*>(op)->description; }

  explicit Entry(Operator described) : CustomOp{}, description(std::move(described)) {
    version = kApiVersion;
    GetName = [](const CustomOp* op) { return of(op).name; };
    GetExecutionProviderType = [](const CustomOp* op) { return of(op).device.provider; };
    GetStartVersion = [](const CustomOp*) { return 1; };
    GetEndVersion = [](const CustomOp*) { return std::numeric_limits<int>::max(); };

    GetInputTypeCount = [](const CustomOp* op) { return of(op).inputs.size(); };
    GetOutputTypeCount = [](const CustomOp* op) { return of(op).outputs.size(); };
    GetInputType = [](const CustomOp* op, size_t index) { return static_cast<int>(of(op).inputs[index]); };
    GetOutputType = [](const CustomOp* op, size_t index) { return static_cast<int>(of(op).outputs[index]); };
    GetInputCharacteristic = [](const CustomOp* op, size_t index) {
      return of(op).variadic && index + 1 == of(op).inputs.size() ? kVariadic : kRequired;
    };
    GetOutputCharacteristic = [](const CustomOp*, size_t) { return kRequired; };
    // Even scalars stay on the device: a replayed CUDA graph never calls the host to read them.
    GetInputMemoryType = [](const CustomOp*, size_t) { return kDefaultMemory; };
    GetVariadicInputMinArity = GetVariadicOutputMinArity = [](const CustomOp*) { return 1; };
    GetVariadicInputHomogeneity = GetVariadicOutputHomogeneity = [](const CustomOp*) { return 1; };
    // InferOutputShapeFn stays null. It cannot say "unknown", and would make later Shape nodes silently wrong.

    if (description.in_place > 0) {
      GetMayInplace = description.in_place == 1 ? leading_pairs<1> : leading_pairs<2>;
      ReleaseMayInplace = [](int*, int*) {};
    }

    CreateKernelV2 = [](const CustomOp* op, const Api* api, const OrtKernelInfo* info, void** out) {
      return guarded(*api, [&] { *out = new Instance{*api, of(op).device, of(op).make_kernel({*api, info})}; });
    };
    KernelComputeV2 = [](void* state, OrtKernelContext* context) {
      const auto& instance = *static_cast<const Instance*>(state);
      return guarded(instance.api, [&] { instance.kernel->compute({instance.api, context, instance.device}); });
    };
    KernelDestroy = [](void* state) { delete static_cast<Instance*>(state); };
  }
};

Registry::Registry(const Api& api) : api_(api) {}

Registry::~Registry() {
  for (const auto& [name, domain] : domains_) api_.ReleaseCustomOpDomain(domain);
}

void Registry::add(Operator description) {
  OrtCustomOpDomain*& domain = domains_[description.domain];
  if (!domain) check(api_, api_.CreateCustomOpDomain(description.domain, &domain));
  entries_.push_back(std::make_unique<Entry>(std::move(description)));
  check(api_, api_.CustomOpDomain_Add(domain, entries_.back().get()));
}

void Registry::add_to(OrtSessionOptions* options) const {
  for (const auto& [name, domain] : domains_) check(api_, api_.AddCustomOpDomain(options, domain));
}

}  // namespace onnxdrop::ort
