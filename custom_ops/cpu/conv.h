#pragma once

#include "core/conv.h"

namespace onnxdrop::cpu {

const ConvKernels& conv_kernels();

}  // namespace onnxdrop::cpu
