// cuDNN's handles, tensor descriptors, sums and reductions.
#include "dnn.h"

#include <algorithm>
#include <cmath>
#include <vector>

using namespace standin;
using namespace standin::dnn;

namespace {

enum Reduction { kSum, kProduct, kMinimum, kMaximum, kLargestMagnitude, kMean, kNorm1, kNorm2 };

struct ReductionDescriptor {
  int reduction = kSum;
  bool gives_indices = false;
};

double reduce(int reduction, const std::vector<double>& values) {
  if (reduction == kMinimum) return *std::min_element(values.begin(), values.end());
  if (reduction == kMaximum) return *std::max_element(values.begin(), values.end());
  double result = reduction == kProduct ? 1 : 0;
  for (const double value : values) {
    if (reduction == kProduct) result *= value;
    if (reduction == kSum || reduction == kMean) result += value;
    if (reduction == kLargestMagnitude) result = std::max(result, std::abs(value));
    if (reduction == kNorm1) result += std::abs(value);
    if (reduction == kNorm2) result = std::hypot(result, value);
  }
  return reduction == kMean ? result / values.size() : result;
}

}  // namespace

extern "C" {

size_t cudnnGetVersion() { return 91200; }
const char* cudnnGetErrorString(int status) {
  return status ? "CUDNN_STATUS_EXECUTION_FAILED" : "CUDNN_STATUS_SUCCESS";
}
void cudnnGetLastErrorString(char* text, size_t) { *text = 0; }

int cudnnCreate(Handle** handle) {
  *handle = new Handle;
  return kSuccess;
}

int cudnnDestroy(Handle* handle) {
  delete handle;
  return kSuccess;
}

int cudnnSetStream(Handle* handle, void* stream) {
  handle->stream = stream;
  return kSuccess;
}

int cudnnGetStream(Handle* handle, void** stream) {
  *stream = handle->stream;
  return kSuccess;
}

int cudnnCreateTensorDescriptor(Tensor** tensor) {
  *tensor = new Tensor;
  return kSuccess;
}

int cudnnDestroyTensorDescriptor(Tensor* tensor) {
  delete tensor;
  return kSuccess;
}

int cudnnSetTensorNdDescriptor(Tensor* tensor, int type, int rank, const int* shape, const int* strides) {
  *tensor = {type, {shape, shape + rank}, {strides, strides + rank}};
  return kSuccess;
}

int cudnnGetTensorNdDescriptor(const Tensor* tensor, int capacity, int* type, int* rank, int* shape, int* strides) {
  *type = tensor->type;
  *rank = static_cast<int>(tensor->shape.size());
  std::copy_n(tensor->shape.begin(), std::min(capacity, *rank), shape);
  std::copy_n(tensor->strides.begin(), std::min(capacity, *rank), strides);
  return kSuccess;
}

// Adds a convolution's bias. onnxruntime always passes an alpha and a beta of 1.
// A recurrent layer is loaded and placed, but not computed. All its weights lie at the start of one block.
int cudnnGetRNNWeightSpaceSize(Handle*, void*, size_t* bytes) {
  *bytes = size_t{64} << 20;
  return kSuccess;
}

int cudnnGetRNNWeightParams(Handle*, void*, int, size_t, void* block, int, Tensor* matrix, void** matrix_data,
                            Tensor* bias, void** bias_data) {
  *matrix = *bias = {kFloat, {1, 1, 1}, {1, 1, 1}};
  *matrix_data = *bias_data = block;
  return kSuccess;
}

int cudnnDropoutGetStatesSize(Handle*, size_t* bytes) {
  *bytes = 256;
  return kSuccess;
}

int cudnnAddTensor(Handle* handle, const void*, const Tensor* term, void* term_data, const void*, const Tensor* sum,
                   void* sum_data) {
  if (sum->type > kHalf) return run(handle, __func__, {});
  return run(handle, __func__, [=, from = *term, to = *sum] {
    const Elements terms = from.elements(term_data), sums = to.elements(sum_data);
    for (int64_t i = 0; i < to.size(); ++i) {
      const int64_t at = to.offset(to, i);
      sums.set_real(at, sums.real(at) + terms.real(from.offset(to, i)));
    }
  });
}

int cudnnCreateReduceTensorDescriptor(ReductionDescriptor** descriptor) {
  *descriptor = new ReductionDescriptor;
  return kSuccess;
}

int cudnnDestroyReduceTensorDescriptor(ReductionDescriptor* descriptor) {
  delete descriptor;
  return kSuccess;
}

int cudnnSetReduceTensorDescriptor(ReductionDescriptor* descriptor, int reduction, int, int, int gives_indices, int) {
  *descriptor = {reduction, gives_indices != 0};
  return kSuccess;
}

int cudnnGetReductionWorkspaceSize(Handle*, void*, Tensor*, Tensor*, size_t* bytes) {
  *bytes = 0;
  return kSuccess;
}

int cudnnGetReductionIndicesSize(Handle*, ReductionDescriptor* descriptor, Tensor*, Tensor* output, size_t* bytes) {
  *bytes = descriptor->gives_indices ? output->size() * sizeof(uint32_t) : 0;
  return kSuccess;
}

// onnxruntime always passes an alpha of 1 and a beta of 0, and a packed output.
int cudnnReduceTensor(Handle* handle, const ReductionDescriptor* descriptor, uint32_t* indices, size_t, void*, size_t,
                      const void*, const Tensor* input, void* input_data, const void*, const Tensor* output,
                      void* output_data) {
  if (input->type > kHalf || descriptor->reduction > kNorm2) return run(handle, __func__, {});
  return run(handle, __func__, [=, how = *descriptor, from = *input, to = *output] {
    const Elements values = from.elements(input_data), results = to.elements(output_data);
    std::vector<std::vector<double>> groups(to.size());
    for (int64_t i = 0; i < from.size(); ++i) groups[to.offset(from, i)].push_back(values.real(from.offset(from, i)));
    for (size_t i = 0; i < groups.size(); ++i) {
      const double result = reduce(how.reduction, groups[i]);
      results.set_real(i, result);
      if (how.gives_indices) indices[i] = std::find(groups[i].begin(), groups[i].end(), result) - groups[i].begin();
    }
  });
}
}
