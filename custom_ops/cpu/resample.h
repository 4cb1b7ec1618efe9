#pragma once

#include "core/conv.h"

namespace onnxdrop::cpu {

void resample(const ResampleCall& call, const Executor& executor);

}  // namespace onnxdrop::cpu
