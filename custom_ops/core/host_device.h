// What lets one function serve both the host and the device.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define ONNXDROP_HD __host__ __device__ __forceinline__
#else
#define ONNXDROP_HD inline
#endif

namespace onnxdrop {

template <class To, class From>
ONNXDROP_HD To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

ONNXDROP_HD constexpr int64_t ceil_div(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }

// One correctly rounded operation each, never fused with its neighbours. Host code is built with contraction off.
#ifdef __CUDA_ARCH__
ONNXDROP_HD float multiply(float a, float b) { return __fmul_rn(a, b); }
ONNXDROP_HD double multiply(double a, double b) { return __dmul_rn(a, b); }
ONNXDROP_HD float add(float a, float b) { return __fadd_rn(a, b); }
ONNXDROP_HD double add(double a, double b) { return __dadd_rn(a, b); }
#else
inline float multiply(float a, float b) { return a * b; }
inline double multiply(double a, double b) { return a * b; }
inline float add(float a, float b) { return a + b; }
inline double add(double a, double b) { return a + b; }
#endif

}  // namespace onnxdrop
