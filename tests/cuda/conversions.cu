// Each conversion that the kernels write in PTX, beside CUDA's. machine_code.py compares what nvcc makes of them.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/vector.cuh"

using namespace onnxdrop;
using onnxdrop::cuda::narrow_pair;

#define PAIR_KERNEL(name, value) \
  extern "C" __global__ void name(uint32_t* out, float low, float high) { *out = bit_cast<uint32_t>(value); }

PAIR_KERNEL(our_half_pair, narrow_pair<Float16>(low, high))
PAIR_KERNEL(swapped_half_pair, narrow_pair<Float16>(high, low))
PAIR_KERNEL(cudas_half_pair, __floats2half2_rn(low, high))
PAIR_KERNEL(our_bfloat_pair, narrow_pair<BFloat16>(low, high))
PAIR_KERNEL(cudas_bfloat_pair, __floats2bfloat162_rn(low, high))

extern "C" __global__ void our_to_half(uint16_t* out, float value) { *out = narrow<Float16>(value).bits; }
extern "C" __global__ void cudas_to_half(uint16_t* out, float value) {
  *out = __half_as_ushort(__float2half_rn(value));
}
extern "C" __global__ void our_from_half(float* out, uint16_t bits) { *out = widen(Float16{bits}); }
extern "C" __global__ void cudas_from_half(float* out, uint16_t bits) { *out = __half2float(__ushort_as_half(bits)); }
