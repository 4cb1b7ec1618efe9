#pragma once

#include "core/conv.h"

namespace onnxdrop::cpu {

void transpose(const TransposeCall& call, const Executor& executor);

}  // namespace onnxdrop::cpu
