// What cuDNN's two interfaces share. Its headers are not installed, so the few constants that matter are repeated.
#pragma once

#include "streams.h"

namespace standin::dnn {

constexpr int kSuccess = 0;
constexpr int kExecutionFailed = 5000;

struct Handle {
  void* stream = nullptr;
};

inline int run(const Handle* handle, const char* name, const Work& work) {
  return enqueue_kernel(handle->stream, name, work) ? kExecutionFailed : kSuccess;
}

}  // namespace standin::dnn
