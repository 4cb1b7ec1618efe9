// The part of libcudart that describes a card: roughly an RTX 3090. It is compiled for each onnxruntime, because
// cudaDeviceProp changes with CUDA's major version.
#include <cuda_runtime_api.h>

#include <cstring>

static_assert(CUDART_VERSION / 1000 == STANDIN_CUDA_MAJOR,
              "This onnxruntime was built for another major version of CUDA. Give its headers with --headers.");

namespace {

cudaDeviceProp properties() {
  cudaDeviceProp card = {};
  std::strcpy(card.name, "Stand-in");
  card.major = 8;
  card.minor = 6;
  card.warpSize = 32;
  card.multiProcessorCount = 82;
  card.maxThreadsPerMultiProcessor = 1536;
  card.maxThreadsPerBlock = card.maxThreadsDim[0] = card.maxThreadsDim[1] = 1024;
  card.maxThreadsDim[2] = 64;
  card.maxGridSize[0] = 0x7fffffff;
  card.maxGridSize[1] = card.maxGridSize[2] = 65535;
  card.sharedMemPerBlock = 48 << 10;
  card.sharedMemPerBlockOptin = card.sharedMemPerMultiprocessor = 99 << 10;
  size_t free = 0;
  cudaMemGetInfo(&free, &card.totalGlobalMem);
  return card;
}

int attribute_of(const cudaDeviceProp& card, cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      return card.major;
    case cudaDevAttrComputeCapabilityMinor:
      return card.minor;
    case cudaDevAttrWarpSize:
      return card.warpSize;
    case cudaDevAttrMultiProcessorCount:
      return card.multiProcessorCount;
    case cudaDevAttrMaxThreadsPerBlock:
      return card.maxThreadsPerBlock;
    case cudaDevAttrMaxGridDimX:
      return card.maxGridSize[0];
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return static_cast<int>(card.sharedMemPerBlock);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return static_cast<int>(card.sharedMemPerBlockOptin);
    default:
      return 0;
  }
}

}  // namespace

extern "C" {

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int) {
  *card = properties();
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute_of(properties(), attribute);
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* kernel, const void*) {
  // Later fields are left alone: the caller's headers may be of an earlier minor version, and not have them.
  std::memset(kernel, 0, offsetof(cudaFuncAttributes, preferredShmemCarveout));
  kernel->ptxVersion = kernel->binaryVersion = 86;
  kernel->maxThreadsPerBlock = 1024;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }
}
