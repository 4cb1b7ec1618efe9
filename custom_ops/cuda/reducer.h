#pragma once

#include "core/reducer.h"

namespace onnxdrop::cuda {

const ReducerKernels& reducer_kernels();

}  // namespace onnxdrop::cuda
