// A tensor's shape, on the host.
#pragma once

#include <cstdint>
#include <vector>

namespace onnxdrop {

using Shape = std::vector<int64_t>;

inline int64_t element_count(const Shape& shape) {
  // Unsigned, as the other sizes of an empty tensor may multiply to anything.
  uint64_t count = 1;
  for (const int64_t size : shape) count *= static_cast<uint64_t>(size);
  return static_cast<int64_t>(count);
}

}  // namespace onnxdrop
