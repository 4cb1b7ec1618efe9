// The kernels as C functions, for a caller that owns the tensors, the threads and the stream. onnxruntime plays no
// part. onnxdrop/runtime/eager.py mirrors these declarations.
//
// Tensors are contiguous, and all lie on the device that the queue names. Element types have the numbers of ONNX's
// TensorProto.DataType. On a GPU no function allocates or waits, so a graph can capture any of them.
#pragma once

#include <stdint.h>

#ifdef _WIN32
#define ONNXDROP_API __declspec(dllexport)
#else
#define ONNXDROP_API __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef enum { kOnnxdropOk = 0, kOnnxdropInvalidArgument = 1, kOnnxdropFailure = 2 } OnnxdropStatus;

// What went wrong in this thread's last call that failed.
ONNXDROP_API const char* OnnxdropLastError(void);

// Where the work goes.
typedef struct {
  // If not 0: to `stream`, a cudaStream_t of the current device.
  int32_t on_gpu;
  void* stream;
  // Otherwise to a team of `threads`. `run_team` has each of them call `work(data)`, and waits. It is given 0 as
  // `flags`, so that an OpenMP runtime's GOMP_parallel serves. If it is null, the calling thread works alone.
  int32_t threads;
  void (*run_team)(void (*work)(void*), void* data, unsigned threads, unsigned flags);
} OnnxdropQueue;

// The operators Dropout and DropoutGrad, with a site and a batch axis of 0.
typedef struct {
  int32_t dtype;
  int32_t variant;
  int32_t active;
  int32_t gradient;
  float ratio;
  // The rows of the keys.
  int64_t parts;
  int64_t rank;
  const int64_t* shape;
  int64_t shared_axis_count;
  const int64_t* shared_axes;
} OnnxdropDropoutSpec;

// `keys` is [parts, 4]. `y` may be `x`.
ONNXDROP_API OnnxdropStatus OnnxdropDropout(const OnnxdropDropoutSpec* spec, const void* x, const int64_t* keys,
                                            void* y, const OnnxdropQueue* queue);

// W is [rows, columns], X is [batch, width], and Y is [batch, height].
typedef struct {
  int32_t dtype;
  int64_t batch, rows, columns, height, width;
  const int64_t *input_start, *output_start;
} OnnxdropWindows;

ONNXDROP_API OnnxdropStatus OnnxdropWindowSparse(const OnnxdropWindows* windows, const void* x, const void* w,
                                                 const void* b, void* y, const OnnxdropQueue* queue);

ONNXDROP_API OnnxdropStatus OnnxdropWindowSparseGrad(const OnnxdropWindows* windows, const void* dy, const void* w,
                                                     void* dx, const OnnxdropQueue* queue);

// Updates `w` and `b` in place. `scale` is one float32 on the device.
ONNXDROP_API OnnxdropStatus OnnxdropWindowSparseAccumulate(const OnnxdropWindows* windows, const void* x,
                                                           const void* dy, const float* scale, void* w, void* b,
                                                           const OnnxdropQueue* queue);

#ifdef __cplusplus
}
#endif
