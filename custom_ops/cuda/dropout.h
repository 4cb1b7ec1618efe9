#pragma once

#include "core/dropout.h"

namespace onnxdrop::cuda {

const DropoutKernels& dropout_kernels();

}  // namespace onnxdrop::cuda
