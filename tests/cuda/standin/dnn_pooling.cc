// cuDNN's pooling.
#include <algorithm>
#include <cmath>

#include "dnn.h"

using namespace standin;
using namespace standin::dnn;

namespace {

enum Mode { kMaximum, kMeanWithPadding, kMeanWithoutPadding, kDeterministicMaximum };

struct Pooling {
  int mode = kMaximum;
  Window window;
};

void pool(const Pooling& pooling, const Tensor& input, Elements values, const Tensor& output, Elements results) {
  const int64_t channels = output.shape[1], pixels = output.size() / output.shape[0] / channels;
  const int64_t taps = product(pooling.window.shape);
  const bool is_mean = pooling.mode == kMeanWithPadding || pooling.mode == kMeanWithoutPadding;
  for (int64_t i = 0; i < output.size(); ++i) {
    const int64_t plane = i / pixels / channels * input.strides[0] + i / pixels % channels * input.strides[1];
    double largest = -INFINITY, sum = 0;
    int64_t inside = 0;
    for (int64_t tap = 0; tap < taps; ++tap) {
      const int64_t offset = pooling.window.offset(input, output, i % pixels, tap);
      if (offset < 0) continue;
      largest = std::max(largest, values.real(plane + offset));
      sum += values.real(plane + offset);
      ++inside;
    }
    const double mean = sum / (pooling.mode == kMeanWithPadding ? taps : inside);
    results.set_real(output.offset(output, i), is_mean ? mean : largest);
  }
}

}  // namespace

extern "C" {

int cudnnCreatePoolingDescriptor(Pooling** pooling) {
  *pooling = new Pooling;
  return kSuccess;
}

int cudnnDestroyPoolingDescriptor(Pooling* pooling) {
  delete pooling;
  return kSuccess;
}

int cudnnSetPoolingNdDescriptor(Pooling* pooling, int mode, int, int rank, const int* shape, const int* padding,
                                const int* strides) {
  *pooling = {mode, {{shape, shape + rank}, {strides, strides + rank}, Sizes(rank, 1), {padding, padding + rank}}};
  return kSuccess;
}

// onnxruntime always passes an alpha of 1 and a beta of 0.
int cudnnPoolingForward(Handle* handle, const Pooling* pooling, const void*, const Tensor* input, void* input_data,
                        const void*, const Tensor* output, void* output_data) {
  if (input->type > kHalf) return run(handle, __func__, {});
  return run(handle, __func__, [=, how = *pooling, from = *input, to = *output] {
    pool(how, from, from.elements(input_data), to, to.elements(output_data));
  });
}
}
