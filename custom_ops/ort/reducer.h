// The operators of ai.onnxdrop.mc, over any backend.
#pragma once

#include "core/reducer.h"
#include "ort/registry.h"

namespace onnxdrop::ort {

void add_reducer_operators(Registry& registry, const Device& device, const ReducerKernels& kernels);

}  // namespace onnxdrop::ort
