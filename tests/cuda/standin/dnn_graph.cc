// cuDNN's graph interface, through which onnxruntime runs convolutions. Any graph gets a plan, which computes nothing.
#include <algorithm>
#include <cstdint>

#include "dnn.h"

using namespace standin::dnn;

namespace {

enum AttributeType { kInt64 = 3, kDescriptor = 15, kInt32 = 23 };

}  // namespace

extern "C" {

int cudnnBackendCreateDescriptor(int, void** descriptor) {
  static char any;
  *descriptor = &any;
  return kSuccess;
}

int cudnnBackendFinalize(void*) { return kSuccess; }

// There is one of each thing that is a descriptor, such as an engine, and every number is 0, such as a workspace's
// size. Lists of notes and knobs are empty.
int cudnnBackendGetAttribute(void*, int, int type, int64_t capacity, int64_t* count, void* values) {
  if (count) *count = type == kDescriptor || type == kInt64 || type == kInt32;
  if (type == kInt64 && values) std::fill_n(static_cast<int64_t*>(values), capacity, 0);
  if (type == kInt32 && values) std::fill_n(static_cast<int32_t*>(values), capacity, 0);
  return kSuccess;
}

int cudnnBackendExecute(Handle* handle, void*, void*) { return run(handle, __func__, {}); }
}
