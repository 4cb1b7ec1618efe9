// The operators of a product in 8 bits.
#pragma once

#include "core/int8.h"
#include "ort/registry.h"

namespace onnxdrop::ort {

void add_int8_operators(Registry& registry, const Device& device, const Int8Kernels& kernels);

}  // namespace onnxdrop::ort
