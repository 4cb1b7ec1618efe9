// The library's entry points, and the table of what it registers.
//
// ONNXDROP_WITH_CUDA adds the CUDA kernels. ONNXDROP_CUDA_SHIM, for tests, puts them in the CPU's place instead.
#include <cstdio>
#include <mutex>

#include "cpu/conv.h"
#include "cpu/dropout.h"
#include "cpu/instruction_set.h"
#include "cpu/int8.h"
#include "cpu/reducer.h"
#include "cpu/window.h"
#include "ort/conv.h"
#include "ort/dropout.h"
#include "ort/int8.h"
#include "ort/reducer.h"
#include "ort/window.h"

#if defined(ONNXDROP_WITH_CUDA) || defined(ONNXDROP_CUDA_SHIM)
#define ONNXDROP_HAS_CUDA_KERNELS
#include "cuda/dropout.h"
#include "cuda/reducer.h"
#include "cuda/window.h"
#endif

#ifdef _WIN32
#define ONNXDROP_EXPORT extern "C" __declspec(dllexport)
#else
#define ONNXDROP_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace onnxdrop::ort {
namespace {

void add_operators(Registry& registry) {
#ifdef ONNXDROP_CUDA_SHIM
  const Device gpu{"CPUExecutionProvider", false};
#else
  [[maybe_unused]] const Device gpu{"CUDAExecutionProvider", false};
  const Device host{"CPUExecutionProvider", true};
  add_dropout_operators(registry, host, cpu::dropout_kernels());
  add_window_operators(registry, host, cpu::window_kernels());
  add_reducer_operators(registry, host, cpu::reducer_kernels());
  add_int8_operators(registry, host, cpu::int8_kernels());
  add_conv_operators(registry, host, cpu::conv_kernels());
#endif
#ifdef ONNXDROP_HAS_CUDA_KERNELS
  add_dropout_operators(registry, gpu, cuda::dropout_kernels());
  add_window_operators(registry, gpu, cuda::window_kernels());
  add_reducer_operators(registry, gpu, cuda::reducer_kernels());
#endif
}

// One for each runtime in the process. Never freed: a session may outlive static destructors.
const Registry& registry_for(const Api& api) {
  static std::mutex mutex;
  static auto& registries = *new std::map<const Api*, std::unique_ptr<Registry>>;
  const std::lock_guard lock(mutex);
  auto& registry = registries[&api];
  if (!registry) {
    auto filled = std::make_unique<Registry>(api);
    add_operators(*filled);
    registry = std::move(filled);
  }
  return *registry;
}

// The runtime refuses a domain that is added twice, so the options remember which devices they have kernels for.
void register_once(const Api& api, OrtSessionOptions* options) {
  const auto has = [&](const char* key) {
    int found = 0;
    check(api, api.HasSessionConfigEntry(options, key, &found));
    return found != 0;
  };
  if (has("onnxdrop.cpu")) {
#ifdef ONNXDROP_WITH_CUDA
    if (!has("onnxdrop.cuda")) {
      reject("these session options already hold onnxdrop's CPU library. Register only the CUDA library: it has both.");
    }
#endif
    return;
  }
  registry_for(api).add_to(options);
  check(api, api.AddSessionConfigEntry(options, "onnxdrop.cpu", "1"));
#ifdef ONNXDROP_WITH_CUDA
  check(api, api.AddSessionConfigEntry(options, "onnxdrop.cuda", "1"));
#endif
}

}  // namespace
}  // namespace onnxdrop::ort

ONNXDROP_EXPORT OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const onnxdrop::ort::ApiBase* base) noexcept {
  using namespace onnxdrop::ort;
  const Api* api = base->GetApi(kApiVersion);
  if (!api) {
    char message[160];
    std::snprintf(message, sizeof message, "onnxdrop needs onnxruntime 1.%u or later, but this is %s. Upgrade it.",
                  kApiVersion, base->GetVersionString());
    return base->GetApi(1)->CreateStatus(kFail, message);
  }
  return guarded(*api, [&] {
    onnxdrop::cpu::instruction_set();  // A bad ONNXDROP_ISA fails here, not in the middle of a run.
    register_once(*api, options);
  });
}

// The name of the instruction set that the CPU kernels use, or null when ONNXDROP_ISA names none that can run.
ONNXDROP_EXPORT const char* OnnxdropInstructionSet() noexcept {
  try {
    return onnxdrop::cpu::name_of(onnxdrop::cpu::instruction_set());
  } catch (...) {
    return nullptr;
  }
}
