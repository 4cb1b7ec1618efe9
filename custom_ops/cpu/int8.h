#pragma once

#include "core/int8.h"

namespace onnxdrop::cpu {

const Int8Kernels& int8_kernels();

}  // namespace onnxdrop::cpu
