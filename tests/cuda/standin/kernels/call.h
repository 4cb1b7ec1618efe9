// A launch of one of onnxruntime's kernels. Its arguments are read by the types in the kernel's mangled name, so an
// emulation outlasts a version that widens an index.
#pragma once

#include <string>
#include <vector>

#include "kernels/elements.h"
#include "streams.h"

namespace standin {

// Without namespaces or const.
struct Signature {
  std::string name;
  std::vector<std::string> template_arguments, parameters;
};

Signature parse_signature(const char* mangled);

using Integers = std::vector<int64_t>;

// It lasts only as long as the launch, so the work that an emulation returns must not refer to it.
struct Call {
  const Signature& signature;
  void** arguments;
  Extent grid, block;

  // The argument itself, as an array of one.
  Elements scalar(int parameter) const;
  // Of an integer, or the divisor of a DivMod.
  int64_t integer(int parameter) const;
  // Of a TArray, each read as by `integer`.
  Integers integers(int parameter) const;

  // What a pointer leads to. Pageable host memory is a fault.
  char* pointer(int parameter) const;
  Elements elements(int parameter) const;
  size_t element_bytes(int parameter) const;
  // Of a TArray of pointers.
  std::vector<char*> pointers(int parameter) const;

  // The name of an argument's type, without its template arguments.
  std::string type_name(int parameter) const;
  const std::string& template_argument(int i) const { return signature.template_arguments.at(i); }
  bool template_flag(int i) const { return template_argument(i) == "true"; }
};

}  // namespace standin
