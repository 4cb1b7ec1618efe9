#pragma once

#include <cuda_runtime_api.h>

#include "streams.h"

namespace standin {

// What a call of libcudart returns. An error is kept for cudaGetLastError.
cudaError_t returned(Status status);

}  // namespace standin
