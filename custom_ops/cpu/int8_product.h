#pragma once

#include "core/int8.h"

namespace onnxdrop::cpu {

void multiply_levels(const MultiplyCall& call, const Executor& executor);

}  // namespace onnxdrop::cpu
