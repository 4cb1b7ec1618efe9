// Describes operators to the runtime.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/dtype.h"
#include "ort/adapter.h"

namespace onnxdrop::ort {

// One operator, for one device and one choice of element types. Every input and output is required.
struct Operator {
  const char* domain;
  const char* name;
  Device device;
  std::vector<DType> inputs;
  std::vector<DType> outputs;
  // Output i may reuse the memory of input i, for each i below this: 0, 1 or 2.
  int in_place;
  std::function<std::unique_ptr<Kernel>(const Attributes&)> make_kernel;
  // The last input may be given several times.
  bool variadic = false;
};

// Owns what the runtime only borrows, so it must outlive every session that it was added to.
class Registry {
 public:
  explicit Registry(const Api& api);
  Registry(const Registry&) = delete;
  Registry& operator=(const Registry&) = delete;
  ~Registry();

  void add(Operator description);
  void add_to(OrtSessionOptions* options) const;

 private:
  struct Entry;

  const Api& api_;
  std::map<std::string, OrtCustomOpDomain*> domains_;
  std::vector<std::unique_ptr<Entry>> entries_;
};

}  // namespace onnxdrop::ort
