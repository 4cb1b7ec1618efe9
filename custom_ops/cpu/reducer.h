#pragma once

#include "core/reducer.h"

namespace onnxdrop::cpu {

const ReducerKernels& reducer_kernels();

}  // namespace onnxdrop::cpu
