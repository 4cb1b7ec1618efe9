// A safe face on the C API: what an operator's adapter is written against. Failures are exceptions.
#pragma once

#include <exception>
#include <memory>
#include <optional>

#include "core/error.h"
#include "core/executor.h"
#include "core/shape.h"
#include "ort/c_api.h"

namespace onnxdrop::ort {

struct Device {
  const char* provider;
  // False where tensors are device data, which an adapter must not read.
  bool on_host;
};

struct Input {
  const void* data;
  Shape shape;

  template <class T>
  const T* as() const {
    return static_cast<const T*>(data);
  }
};

// A node's attributes, while its kernel is being made. One of the wrong type is an error.
class Attributes {
 public:
  Attributes(const Api& api, const OrtKernelInfo* info) : api_(api), info_(info) {}

  std::optional<int64_t> integer(const char* name) const;
  // Empty when the node lacks it.
  Shape integers(const char* name) const;

 private:
  bool found(OrtStatus* status, const char* name, const char* type) const;

  const Api& api_;
  const OrtKernelInfo* info_;
};

// One run of one node.
class Context {
 public:
  Context(const Api& api, OrtKernelContext* context, const Device& device)
      : api_(api), context_(context), device_(device) {}

  bool on_host() const { return device_.on_host; }
  size_t input_count() const;
  Input input(size_t index) const;
  // The data of an input that must hold exactly one value.
  template <class T>
  const T* scalar(size_t index, const char* name) const {
    const Input tensor = input(index);
    if (element_count(tensor.shape) != 1) reject(name, " must be a scalar, but has the shape ", tensor.shape, ".");
    return tensor.as<T>();
  }
  // The data of an input that must have this shape.
  template <class T>
  const T* shaped(size_t index, const char* name, const Shape& shape) const {
    const Input tensor = input(index);
    if (tensor.shape != shape) reject(name, " must have the shape ", shape, ", but has ", tensor.shape, ".");
    return tensor.as<T>();
  }
  // Allocates an output. The runtime may hand back the memory of an input that the operator offers for reuse.
  void* output(size_t index, const Shape& shape) const;
  // Valid while this context is.
  Executor executor() const;

 private:
  const Api& api_;
  OrtKernelContext* context_;
  const Device& device_;
};

// One node of one session. Several threads may run it at once.
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual void compute(const Context& context) const = 0;
};

// Releases a status, and throws its message if it is a failure.
void check(const Api& api, OrtStatus* status);

// Runs `body` at the ABI's edge: whatever it throws becomes a status, which the runtime then owns.
template <class Body>
OrtStatus* guarded(const Api& api, Body&& body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const InvalidArgument& error) {
    return api.CreateStatus(kInvalidArgument, error.what());
  } catch (const std::exception& error) {
    return api.CreateStatus(kFail, error.what());
  } catch (...) {
    return api.CreateStatus(kFail, "onnxdrop met an unknown exception.");
  }
}

}  // namespace onnxdrop::ort
