// cuBLAS, in float32 and float64. Matrices are stored by columns.
#include <cstdint>
#include <vector>

#include "streams.h"

using namespace standin;

namespace {

constexpr int kExecutionFailed = 13;

struct Handle {
  void* stream = nullptr;
  int math_mode = 0;
};

int run(const Handle* handle, const char* name, const Work& work) {
  return enqueue_kernel(handle->stream, name, work) ? kExecutionFailed : 0;
}

template <class T>
struct Matrix {
  const T* data;
  int64_t pitch;
  int transposed;

  T operator()(int64_t row, int64_t column) const {
    return transposed ? data[column + row * pitch] : data[row + column * pitch];
  }
};

// c = alpha a b + beta c, where a is [m, k] and b is [k, n]. With a beta of 0, c is not read.
template <class T>
void multiply(int m, int n, int k, T alpha, Matrix<T> a, Matrix<T> b, T beta, T* c, int64_t c_pitch) {
  std::vector<double> sums;
  for (int column = 0; column < n; ++column) {
    sums.assign(m, 0);
    for (int inner = 0; inner < k; ++inner) {
      const double factor = b(inner, column);
      for (int row = 0; row < m; ++row) sums[row] += a(row, inner) * factor;
    }
    T* results = c + column * c_pitch;
    for (int row = 0; row < m; ++row) results[row] = alpha * sums[row] + (beta ? beta * results[row] : 0);
  }
}

template <class T>
Work strided_products(int m, int n, int k, T alpha, Matrix<T> a, int64_t a_step, Matrix<T> b, int64_t b_step, T beta,
                      T* c, int64_t c_pitch, int64_t c_step, int batches) {
  return [=] {
    Matrix<T> left = a, right = b;
    for (int batch = 0; batch < batches; ++batch, left.data += a_step, right.data += b_step) {
      multiply(m, n, k, alpha, left, right, beta, c + batch * c_step, c_pitch);
    }
  };
}

template <class T>
Work weighted_sum(int m, int n, T alpha, Matrix<T> a, T beta, Matrix<T> b, T* c, int64_t c_pitch) {
  return [=] {
    for (int column = 0; column < n; ++column) {
      for (int row = 0; row < m; ++row) {
        c[row + column * c_pitch] = alpha * a(row, column) + (beta ? beta * b(row, column) : 0);
      }
    }
  };
}

}  // namespace

extern "C" {

int cublasCreate_v2(Handle** handle) {
  *handle = new Handle;
  return 0;
}

int cublasDestroy_v2(Handle* handle) {
  delete handle;
  return 0;
}

int cublasSetStream_v2(Handle* handle, void* stream) {
  handle->stream = stream;
  return 0;
}

int cublasSetMathMode(Handle* handle, int mode) {
  handle->math_mode = mode;
  return 0;
}

int cublasGetMathMode(Handle* handle, int* mode) {
  *mode = handle->math_mode;
  return 0;
}

const char* cublasGetStatusName(int) { return "CUBLAS_STATUS_EXECUTION_FAILED"; }
const char* cublasGetStatusString(int) { return "the function failed to launch on the GPU"; }

int cublasSgemm_v2(Handle* handle, int a_transposed, int b_transposed, int m, int n, int k, const float* alpha,
                   const float* a, int a_pitch, const float* b, int b_pitch, const float* beta, float* c, int c_pitch) {
  return run(handle, __func__,
             strided_products(m, n, k, *alpha, {a, a_pitch, a_transposed}, 0, {b, b_pitch, b_transposed}, 0, *beta, c,
                              c_pitch, 0, 1));
}

int cublasDgemm_v2(Handle* handle, int a_transposed, int b_transposed, int m, int n, int k, const double* alpha,
                   const double* a, int a_pitch, const double* b, int b_pitch, const double* beta, double* c,
                   int c_pitch) {
  return run(handle, __func__,
             strided_products(m, n, k, *alpha, {a, a_pitch, a_transposed}, 0, {b, b_pitch, b_transposed}, 0, *beta, c,
                              c_pitch, 0, 1));
}

int cublasSgemmStridedBatched(Handle* handle, int a_transposed, int b_transposed, int m, int n, int k,
                              const float* alpha, const float* a, int a_pitch, int64_t a_step, const float* b,
                              int b_pitch, int64_t b_step, const float* beta, float* c, int c_pitch, int64_t c_step,
                              int batches) {
  return run(handle, __func__,
             strided_products(m, n, k, *alpha, {a, a_pitch, a_transposed}, a_step, {b, b_pitch, b_transposed}, b_step,
                              *beta, c, c_pitch, c_step, batches));
}

// The lists of pointers are in device memory.
int cublasSgemmBatched(Handle* handle, int a_transposed, int b_transposed, int m, int n, int k, const float* alpha,
                       const float* const* a, int a_pitch, const float* const* b, int b_pitch, const float* beta,
                       float* const* c, int c_pitch, int batches) {
  return run(handle, __func__, [=, alpha = *alpha, beta = *beta] {
    for (int i = 0; i < batches; ++i) {
      multiply(m, n, k, alpha, {a[i], a_pitch, a_transposed}, {b[i], b_pitch, b_transposed}, beta, c[i], c_pitch);
    }
  });
}

int cublasSgeam(Handle* handle, int a_transposed, int b_transposed, int m, int n, const float* alpha, const float* a,
                int a_pitch, const float* beta, const float* b, int b_pitch, float* c, int c_pitch) {
  return run(handle, __func__,
             weighted_sum(m, n, *alpha, {a, a_pitch, a_transposed}, *beta, {b, b_pitch, b_transposed}, c, c_pitch));
}

int cublasDgeam(Handle* handle, int a_transposed, int b_transposed, int m, int n, const double* alpha, const double* a,
                int a_pitch, const double* beta, const double* b, int b_pitch, double* c, int c_pitch) {
  return run(handle, __func__,
             weighted_sum(m, n, *alpha, {a, a_pitch, a_transposed}, *beta, {b, b_pitch, b_transposed}, c, c_pitch));
}

int cublasScopy_v2(Handle* handle, int count, const float* from, int from_step, float* to, int to_step) {
  return run(handle, __func__, [=] {
    for (int64_t i = 0; i < count; ++i) to[i * to_step] = from[i * from_step];
  });
}
}
