#pragma once

#include <cstdint>

namespace onnxdrop::cpu {

// From `begin` up to, but without, `end`.
struct Span {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

}  // namespace onnxdrop::cpu
