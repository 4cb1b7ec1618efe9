// The part of libcudart that nvcc's generated code calls to register and launch onnxruntime's kernels.
#include <unordered_map>

#include "kernels/call.h"
#include "kernels/emulations.h"
#include "ledger.h"
#include "runtime.h"

using namespace standin;

namespace {

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};

thread_local Configuration pushed;
// By the address of a kernel's host stub. Of tens of thousands, only those that are launched are parsed.
auto& mangled_names = *new std::unordered_map<const void*, const char*>;
auto& signatures = *new std::unordered_map<const void*, Signature>;

const Signature& signature_of(const void* kernel) {
  if (!signatures.count(kernel)) {
    signatures[kernel] = parse_signature(mangled_names.count(kernel) ? mangled_names[kernel] : "an unknown kernel");
  }
  return signatures[kernel];
}

// Empty if there is no emulation for this name and number of parameters, or it does not cover this call.
Work emulate(const Call& call) {
  static const Emulations tables[] = {elementwise_emulations(), joining_emulations(), movement_emulations(),
                                      row_emulations()};
  for (const Emulations& table : tables) {
    const auto found = table.find({call.signature.name, call.signature.parameters.size()});
    if (found == table.end()) continue;
    try {
      return found->second(call);
    } catch (const NotEmulated&) {
      break;
    }
  }
  return {};
}

}  // namespace

extern "C" {

void** __cudaRegisterFatBinary(void*) {
  static void* module;
  return &module;
}

void __cudaRegisterFunction(void**, const char* stub, char*, const char* name, int, void*, void*, void*, void*, int*) {
  const auto held = lock();
  mangled_names[stub] = name;
  signatures.erase(stub);
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  pushed = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared_bytes = pushed.shared_bytes;
  *stream = pushed.stream;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t, cudaStream_t stream) {
  const auto held = lock();
  const Call call{signature_of(kernel), arguments, {grid.x, grid.y, grid.z}, {block.x, block.y, block.z}};
  return returned(launch(stream, call.signature.name, call.grid, call.block, emulate(call)));
}

// CUDA 13 launches through a handle. Here that is the stub's address.
cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* handle, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                               cudaStream_t stream) {
  return cudaLaunchKernel(handle, grid, block, arguments, shared_bytes, stream);
}
}
