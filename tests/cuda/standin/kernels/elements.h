// An array whose element type is known only at run time, by the name that it has in a kernel's signature.
#pragma once

#include <cstdint>
#include <string>

namespace standin {

// Thrown while a kernel's work is prepared, for a type or a variant that its emulation does not cover.
struct NotEmulated {};

struct ElementType;

class Elements {
 public:
  Elements(const std::string& type, void* data);

  explicit operator bool() const { return data_; }
  bool is_integer() const;
  size_t element_bytes() const;
  char* address(int64_t i) const { return data_ + i * element_bytes(); }

  // These convert as C++ does.
  double real(int64_t i) const;
  int64_t integer(int64_t i) const;
  void set_real(int64_t i, double value) const;
  void set_integer(int64_t i, int64_t value) const;

 private:
  const ElementType* type_;
  char* data_;
};

// Also of the vector types, which kernels only move.
size_t size_of(const std::string& type);

}  // namespace standin
