// The operators of a convolutional net whose channels come last.
#pragma once

#include "core/conv.h"
#include "ort/registry.h"

namespace onnxdrop::ort {

void add_conv_operators(Registry& registry, const Device& device, const ConvKernels& kernels);

}  // namespace onnxdrop::ort
