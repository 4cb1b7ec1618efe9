#pragma once

#include "core/dropout.h"

namespace onnxdrop::cpu {

const DropoutKernels& dropout_kernels();

}  // namespace onnxdrop::cpu
