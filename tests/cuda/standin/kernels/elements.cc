#include "kernels/elements.h"

#include <map>
#include <type_traits>

namespace standin {

struct ElementType {
  size_t bytes;
  bool is_integer;
  double (*real)(const void*);
  int64_t (*integer)(const void*);
  void (*set_real)(void*, double);
  void (*set_integer)(void*, int64_t);
};

namespace {

template <class T>
ElementType describe() {
  return {sizeof(T),
          std::is_integral_v<T>,
          [](const void* from) { return static_cast<double>(*static_cast<const T*>(from)); },
          [](const void* from) { return static_cast<int64_t>(*static_cast<const T*>(from)); },
          [](void* to, double value) { *static_cast<T*>(to) = static_cast<T>(value); },
          [](void* to, int64_t value) { *static_cast<T*>(to) = static_cast<T>(value); }};
}

const ElementType& find_type(const std::string& name) {
  static const auto& types = *new std::map<std::string, ElementType>{
      {"bool", describe<bool>()},
      {"signed char", describe<int8_t>()},
      {"unsigned char", describe<uint8_t>()},
      {"short", describe<int16_t>()},
      {"unsigned short", describe<uint16_t>()},
      {"int", describe<int32_t>()},
      {"unsigned int", describe<uint32_t>()},
      {"long", describe<int64_t>()},
      {"unsigned long", describe<uint64_t>()},
      {"__half", describe<_Float16>()},
      {"float", describe<float>()},
      {"double", describe<double>()},
  };
  const auto found = types.find(name);
  if (found == types.end()) throw NotEmulated();
  return found->second;
}

}  // namespace

Elements::Elements(const std::string& type, void* data) : type_(&find_type(type)), data_(static_cast<char*>(data)) {}

bool Elements::is_integer() const { return type_->is_integer; }
size_t Elements::element_bytes() const { return type_->bytes; }
double Elements::real(int64_t i) const { return type_->real(address(i)); }
int64_t Elements::integer(int64_t i) const { return type_->integer(address(i)); }
void Elements::set_real(int64_t i, double value) const { type_->set_real(address(i), value); }
void Elements::set_integer(int64_t i, int64_t value) const { type_->set_integer(address(i), value); }

size_t size_of(const std::string& type) {
  const std::string vector = "aligned_vector<";
  if (type.rfind(vector, 0) != 0) return find_type(type).bytes;
  const size_t comma = type.find(',');
  return size_of(type.substr(vector.size(), comma - vector.size())) * std::stoi(type.substr(comma + 1));
}

}  // namespace standin
