// The operators of ai.onnxdrop.sparse, over any backend.
#pragma once

#include "core/window.h"
#include "ort/registry.h"

namespace onnxdrop::ort {

void add_window_operators(Registry& registry, const Device& device, const WindowKernels& kernels);

}  // namespace onnxdrop::ort
