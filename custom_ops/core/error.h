// How host code reports a failure. The adapters turn it into a status, so it never crosses the ABI.
#pragma once

#include <cstdint>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "core/shape.h"

namespace onnxdrop {

// A fault of the model or its inputs. Any other exception, such as a device's failure, is a fault of the run.
class InvalidArgument : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <class T>
std::string to_text(const T& value) {
  if constexpr (std::is_same_v<T, Shape>) {
    std::string text;
    for (const int64_t size : value) text += (text.empty() ? "" : ", ") + std::to_string(size);
    return "[" + text + "]";
  } else if constexpr (std::is_floating_point_v<T>) {
    char text[32];
    std::snprintf(text, sizeof text, "%.7g", static_cast<double>(value));
    return text;
  } else if constexpr (std::is_integral_v<T>) {
    return std::to_string(value);
  } else {
    return value;
  }
}

// Throws an InvalidArgument whose message joins strings, numbers and shapes.
template <class... Pieces>
[[noreturn]] void reject(const Pieces&... pieces) {
  throw InvalidArgument((to_text(pieces) + ...));
}

}  // namespace onnxdrop
