#include "kernels/call.h"

#include <cxxabi.h>

#include <cstdlib>

#include "ledger.h"
#include "memory.h"

namespace standin {
namespace {

bool starts_with(const std::string& text, const char* prefix) { return text.rfind(prefix, 0) == 0; }

// Splits the list that opens at `at`, and leaves `at` just after its closing bracket.
std::vector<std::string> split_list(const std::string& text, size_t& at) {
  std::vector<std::string> items;
  size_t start = ++at;
  for (int depth = 1; depth > 0 && at < text.size(); ++at) {
    depth += (text[at] == '<' || text[at] == '(') - (text[at] == '>' || text[at] == ')');
    if (depth == 0 || (depth == 1 && text[at] == ',')) {
      items.push_back(text.substr(start, at - start - (text[at - 1] == ' ')));
      start = at + 2;
    }
  }
  return items;
}

std::string pointee(const std::string& type) {
  if (type.back() != '*') throw NotEmulated();
  return type.substr(0, type.size() - 1);
}

// A DivMod holds its divisor first. For 32 bits, two more fields speed up the division.
int64_t read_integer(const std::string& type, char* array, int64_t i) {
  if (type == "DivMod<int>" || type == "fast_divmod") return Elements("int", array).integer(3 * i);
  if (type == "DivMod<long>" && i == 0) return Elements("long", array).integer(0);
  return Elements(type.back() == '*' ? "long" : type, array).integer(i);
}

}  // namespace

Signature parse_signature(const char* mangled) {
  char* demangled = abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr);
  std::string text = demangled ? demangled : mangled;
  std::free(demangled);
  for (const std::string noise : {"(anonymous namespace)::", "onnxruntime::", "contrib::", "cuda::", "detail::",
                                  "cast_helper_impl::", " const"}) {
    for (size_t at; (at = text.find(noise)) != text.npos;) text.erase(at, noise.size());
  }
  if (starts_with(text, "void ")) text.erase(0, 5);

  size_t at = text.find_first_of("<(");
  Signature signature{text.substr(0, at), {}, {}};
  if (at < text.size() && text[at] == '<') signature.template_arguments = split_list(text, at);
  if (at < text.size()) signature.parameters = split_list(text, at);
  return signature;
}

Elements Call::scalar(int parameter) const { return {signature.parameters[parameter], arguments[parameter]}; }

int64_t Call::integer(int parameter) const {
  return read_integer(signature.parameters[parameter], static_cast<char*>(arguments[parameter]), 0);
}

// A TArray is an int that counts its items, and then the items.
Integers Call::integers(int parameter) const {
  if (type_name(parameter) != "TArray") throw NotEmulated();
  size_t at = signature.parameters[parameter].find('<');
  const std::string item = split_list(signature.parameters[parameter], at)[0];
  char* items = static_cast<char*>(arguments[parameter]) + (item == "long" || item.back() == '*' ? 8 : 4);
  Integers values(*static_cast<int*>(arguments[parameter]));
  for (size_t i = 0; i < values.size(); ++i) values[i] = read_integer(item, items, i);
  return values;
}

char* Call::pointer(int parameter) const {
  if (signature.parameters[parameter].back() != '*') throw NotEmulated();
  char* address = *static_cast<char**>(arguments[parameter]);
  if (address && !is_on_device(address) && !is_pinned(address)) fault(signature.name + " is given host memory");
  return address;
}

Elements Call::elements(int parameter) const { return {pointee(signature.parameters[parameter]), pointer(parameter)}; }

size_t Call::element_bytes(int parameter) const { return size_of(pointee(signature.parameters[parameter])); }

std::vector<char*> Call::pointers(int parameter) const {
  std::vector<char*> addresses;
  for (const int64_t address : integers(parameter)) addresses.push_back(reinterpret_cast<char*>(address));
  return addresses;
}

std::string Call::type_name(int parameter) const {
  return signature.parameters[parameter].substr(0, signature.parameters[parameter].find('<'));
}

}  // namespace standin
