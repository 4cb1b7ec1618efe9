#pragma once

#include "core/window.h"

namespace onnxdrop::cuda {

const WindowKernels& window_kernels();

}  // namespace onnxdrop::cuda
