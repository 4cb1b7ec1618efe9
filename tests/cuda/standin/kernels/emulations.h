// Host versions of onnxruntime's kernels. Each reads a launch's arguments and returns the work, which may run later.
#pragma once

#include <map>

#include "kernels/call.h"

namespace standin {

// By a kernel's name and its number of parameters, so that one whose signature changes counts as not emulated.
using Emulations = std::map<std::pair<std::string, size_t>, Work (*)(const Call&)>;

Emulations elementwise_emulations();
Emulations joining_emulations();
Emulations movement_emulations();
Emulations row_emulations();

// For an element of the output, the one that it reads in an input.
using IndexMap = std::function<int64_t(int64_t)>;

inline int64_t same_index(int64_t i) { return i; }
inline int64_t first_index(int64_t) { return 0; }

// Takes an index apart by the output's strides, and puts it together by the input's.
inline IndexMap restride(const Integers& output_strides, const Integers& input_strides, size_t rank) {
  return [=](int64_t i) {
    int64_t index = 0;
    for (size_t axis = 0; axis < rank; i %= output_strides[axis++]) {
      index += i / output_strides[axis] * input_strides[axis];
    }
    return index;
  };
}

// The work of calling `step` on each index below `count`.
inline Work for_each_index(int64_t count, std::function<void(int64_t)> step) {
  return [=] {
    for (int64_t i = 0; i < count; ++i) step(i);
  };
}

}  // namespace standin
