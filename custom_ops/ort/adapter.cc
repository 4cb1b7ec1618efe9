#include "ort/adapter.h"

#include <string>

namespace onnxdrop::ort {
namespace {

std::string take_message(const Api& api, OrtStatus* status) {
  const auto release = [&api](OrtStatus* owned) { api.ReleaseStatus(owned); };
  const std::unique_ptr<OrtStatus, decltype(release)> owner(status, release);
  return api.GetErrorMessage(status);
}

}  // namespace

void check(const Api& api, OrtStatus* status) {
  if (status) throw std::runtime_error(take_message(api, status));
}

bool Attributes::found(OrtStatus* status, const char* name, const char* type) const {
  if (!status) return true;
  // The runtime gives a missing attribute and a mistyped one the same error code.
  if (take_message(api_, status).find("No attribute") != std::string::npos) return false;
  reject("the attribute ", name, " must be ", type, ". Build the node with onnxdrop.ops.");
}

std::optional<int64_t> Attributes::integer(const char* name) const {
  int64_t value = 0;
  if (!found(api_.KernelInfoGetAttribute_int64(info_, name, &value), name, "an integer")) return std::nullopt;
  return value;
}

Shape Attributes::integers(const char* name) const {
  size_t count = 0;
  OrtStatus* const status = api_.KernelInfoGetAttributeArray_int64(info_, name, nullptr, &count);
  if (!found(status, name, "a list of integers")) return {};
  Shape values(count);
  if (count > 0) {
    check(api_, api_.KernelInfoGetAttributeArray_int64(info_, name, values.data(), &count));
    return values;
  }
  // The runtime reads an attribute of any other type as an empty list.
  const auto read = [this](OrtStatus* failure) {
    if (failure) api_.ReleaseStatus(failure);
    return !failure;
  };
  int64_t whole = 0;
  float real = 0;
  size_t size = 0;
  OrtAllocator* allocator = nullptr;
  OrtValue* tensor = nullptr;
  check(api_, api_.GetAllocatorWithDefaultOptions(&allocator));
  if (read(api_.KernelInfoGetAttribute_int64(info_, name, &whole)) ||
      read(api_.KernelInfoGetAttribute_float(info_, name, &real)) ||
      read(api_.KernelInfoGetAttribute_string(info_, name, nullptr, &size)) ||
      (read(api_.KernelInfoGetAttributeArray_float(info_, name, nullptr, &size)) && size > 0) ||
      read(api_.KernelInfoGetAttribute_tensor(info_, name, allocator, &tensor))) {
    if (tensor) api_.ReleaseValue(tensor);
    reject("the attribute ", name, " must be a list of integers. Build the node with onnxdrop.ops.");
  }
  return values;
}

size_t Context::input_count() const {
  size_t count = 0;
  check(api_, api_.KernelContext_GetInputCount(context_, &count));
  return count;
}

Input Context::input(size_t index) const {
  const OrtValue* value = nullptr;
  check(api_, api_.KernelContext_GetInput(context_, index, &value));
  if (!value) reject("input ", index, " is missing, and none is optional.");

  OrtTensorTypeAndShapeInfo* info = nullptr;
  check(api_, api_.GetTensorTypeAndShape(value, &info));
  const auto release = [this](OrtTensorTypeAndShapeInfo* owned) { api_.ReleaseTensorTypeAndShapeInfo(owned); };
  const std::unique_ptr<OrtTensorTypeAndShapeInfo, decltype(release)> owner(info, release);
  size_t rank = 0;
  check(api_, api_.GetDimensionsCount(info, &rank));
  Shape shape(rank);
  if (rank > 0) check(api_, api_.GetDimensions(info, shape.data(), rank));

  // This version of the API has no accessor for constant data.
  void* data = nullptr;
  check(api_, api_.GetTensorMutableData(const_cast<OrtValue*>(value), &data));
  return {data, std::move(shape)};
}

void* Context::output(size_t index, const Shape& shape) const {
  OrtValue* value = nullptr;
  check(api_, api_.KernelContext_GetOutput(context_, index, shape.data(), shape.size(), &value));
  if (!value) reject("output ", index, " is missing, and none is optional.");
  void* data = nullptr;
  check(api_, api_.GetTensorMutableData(value, &data));
  return data;
}

Executor Context::executor() const {
  Executor executor;
  if (!on_host()) {
    check(api_, api_.KernelContext_GetGPUComputeStream(context_, &executor.stream));
    return executor;
  }
  executor.pool = this;
  executor.run_tasks = [](const void* pool, Executor::Task task, void* closure, size_t count) {
    const auto& self = *static_cast<const Context*>(pool);
    // With no batches, each thread takes the next task when it is free.
    check(self.api_, self.api_.KernelContext_ParallelFor(self.context_, task, count, size_t{0}, closure));
  };
  return executor;
}

}  // namespace onnxdrop::ort
