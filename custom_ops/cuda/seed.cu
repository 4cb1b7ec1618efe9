// The Seed operator. Its run counter lives on the device, so that each replay of a CUDA graph gives a new value.
#include <memory>

#include "core/error.h"
#include "core/philox.h"
#include "cuda/launch.h"
#include "cuda/seed.h"

namespace onnxdrop::cuda {
namespace {

// The 64-bit type that atomicAdd takes.
using Counter = unsigned long long;

__global__ void seed_kernel(int64_t seed, Counter* runs, int64_t* output) {
  // Atomic, as one session may run on several streams at once.
  if (threadIdx.x == 0) *output = seed_value(seed, atomicAdd(runs, Counter{1}));
}

int current_device() {
  int device = 0;
  check(cudaGetDevice(&device), "find the current device");
  return device;
}

}  // namespace

Seeder make_seeder(int64_t seed) {
  const int home = current_device();
  void* memory = nullptr;
  check(cudaMalloc(&memory, sizeof(Counter)), "allocate the counter of a Seed node");
  // A destructor has nobody to report to, and at exit the driver may already have freed everything.
  const std::shared_ptr<Counter> runs(static_cast<Counter*>(memory), [](Counter* owned) { cudaFree(owned); });
  check(cudaMemsetAsync(memory, 0, sizeof(Counter), nullptr), "clear the counter of a Seed node");
  // The runtime's streams do not wait for the default one.
  check(cudaStreamSynchronize(nullptr), "clear the counter of a Seed node");

  return [=](int64_t* output, const Executor& executor) {
    if (const int device = current_device(); device != home) {
      reject("this Seed node was loaded on CUDA device ", home, " but runs on device ", device,
             ". Make that device current before creating the session, or feed the keys as an input.");
    }
    launch(seed_kernel, 1, executor.stream, seed, runs.get(), output);
  };
}

}  // namespace onnxdrop::cuda
