// What the parts of cuDNN share. Its headers are not installed, so the few constants that matter are repeated.
#pragma once

#include <functional>
#include <numeric>
#include <vector>

#include "kernels/elements.h"
#include "streams.h"

namespace standin::dnn {

constexpr int kSuccess = 0;
constexpr int kExecutionFailed = 5000;

struct Handle {
  void* stream = nullptr;
};

inline int run(const Handle* handle, const char* name, const Work& work) {
  return enqueue_kernel(handle->stream, name, work) ? kExecutionFailed : kSuccess;
}

using Sizes = std::vector<int64_t>;

inline int64_t product(const Sizes& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

// Those after kHalf are not emulated.
enum DataType { kFloat, kDouble, kHalf };

// An image's axes are batch, channel, and then the spatial ones.
struct Tensor {
  int type = kFloat;
  Sizes shape, strides;

  int64_t size() const { return product(shape); }

  // Where the element lies that is number `i` in `outer`, to which this tensor broadcasts.
  int64_t offset(const Tensor& outer, int64_t i) const {
    int64_t sum = 0;
    for (size_t axis = shape.size(); axis-- > 0; i /= outer.shape[axis]) {
      sum += i % outer.shape[axis] % shape[axis] * strides[axis];
    }
    return sum;
  }

  Elements elements(void* data) const {
    return {type == kFloat ? "float" : type == kDouble ? "double" : "__half", data};
  }
};

// What slides over an image in a convolution or a pooling. Each field has an entry for each spatial axis.
struct Window {
  Sizes shape, strides, dilations, padding;

  // Where a tap of the window falls in a channel of `input`, for a pixel of `output`. In the padding, that is -1.
  int64_t offset(const Tensor& input, const Tensor& output, int64_t pixel, int64_t tap) const {
    int64_t sum = 0;
    for (size_t axis = shape.size(); axis-- > 0; pixel /= output.shape[axis + 2], tap /= shape[axis]) {
      const int64_t start = pixel % output.shape[axis + 2] * strides[axis] - padding[axis];
      const int64_t position = start + tap % shape[axis] * dilations[axis];
      if (position < 0 || position >= input.shape[axis + 2]) return -1;
      sum += position * input.strides[axis + 2];
    }
    return sum;
  }
};

}  // namespace standin::dnn
