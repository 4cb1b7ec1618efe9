// The operators of ai.onnxdrop, over any backend.
#pragma once

#include "core/dropout.h"
#include "ort/registry.h"

namespace onnxdrop::ort {

void add_dropout_operators(Registry& registry, const Device& device, const DropoutKernels& kernels);

}  // namespace onnxdrop::ort
