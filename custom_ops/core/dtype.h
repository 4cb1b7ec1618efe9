// Element types. Arithmetic happens in Real<T>, between one exact widening and one rounding.
#pragma once

#include <type_traits>

#include "core/host_device.h"

namespace onnxdrop {

// The values are those of ONNX's TensorProto.DataType.
enum class DType : int {
  kFloat32 = 1,
  kUint8 = 2,
  kInt8 = 3,
  kInt32 = 6,
  kInt64 = 7,
  kBool = 9,
  kFloat16 = 10,
  kFloat64 = 11,
  kBFloat16 = 16,
};

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

template <class T>
using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;

ONNXDROP_HD float widen(float value) { return value; }
ONNXDROP_HD double widen(double value) { return value; }
ONNXDROP_HD float widen(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }

ONNXDROP_HD float widen(Float16 value) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
#else
  const uint32_t magnitude = value.bits & 0x7FFFu;
  // The exponent's bias grows by 112. An exponent of all ones needs twice that to stay all ones.
  const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7C00 ? 224u << 23 : 112u << 23);
  const uint32_t subnormal = bit_cast<uint32_t>(static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24f);
  return bit_cast<float>((value.bits & 0x8000u) << 16 | (magnitude < 0x400 ? subnormal : normal));
#endif
}

// Rounds to the nearest value of T, ties to even.
template <class T>
ONNXDROP_HD T narrow(Real<T> value) {
  return value;
}

template <>
ONNXDROP_HD BFloat16 narrow<BFloat16>(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  const uint32_t rounded = bits + 0x7FFF + (bits >> 16 & 1);
  return {static_cast<uint16_t>((value != value ? bits | 0x400000 : rounded) >> 16)};
}

template <>
ONNXDROP_HD Float16 narrow<Float16>(float value) {
#ifdef __CUDA_ARCH__
  Float16 half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(value));
  return half;
#else
  const uint32_t bits = bit_cast<uint32_t>(value), magnitude = bits & 0x7FFFFFFF;
  const uint32_t normal = (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  // Floats next to 0.5 are 2^-24 apart, as float16's subnormals are, so this addition does the rounding.
  const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - (126u << 23);
  uint32_t half = magnitude < 113u << 23 ? subnormal : normal;
  half = magnitude >= 143u << 23 ? 0x7C00 : half;
  half = magnitude > 255u << 23 ? 0x7E00 : half;
  return {static_cast<uint16_t>((bits >> 16 & 0x8000) | half)};
#endif
}

// Calls `body(T{})` with the C++ type of one of the four float types.
template <class Body>
auto with_float_type(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::kFloat64:
      return body(double{});
    case DType::kFloat16:
      return body(Float16{});
    case DType::kBFloat16:
      return body(BFloat16{});
    default:
      return body(float{});
  }
}

}  // namespace onnxdrop
