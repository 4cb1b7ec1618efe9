#pragma once

#include "core/window.h"

namespace onnxdrop::cpu {

const WindowKernels& window_kernels();

}  // namespace onnxdrop::cpu
