#pragma once

#include "core/dropout.h"

namespace onnxdrop::cuda {

// Allocates on the current device and waits for it, so it is for loading a model and not for running one.
Seeder make_seeder(int64_t seed);

}  // namespace onnxdrop::cuda
