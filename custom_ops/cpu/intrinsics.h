// What the x86 files of the dropout kernels ask of the compiler. Each defines ONNXDROP_TARGET first.
#pragma once

#include <immintrin.h>

#if defined(__GNUC__) || defined(__clang__)
#define ONNXDROP_INLINE ONNXDROP_TARGET __attribute__((always_inline)) inline
#define ONNXDROP_UNROLL _Pragma("GCC unroll 10")
// Has a vector computed here and now. Left alone, compilers reorder the rounds into one long chain of dependencies.
#define ONNXDROP_PIN(vector) asm volatile("" : "+v"(vector))
#else
#define ONNXDROP_INLINE __forceinline
#define ONNXDROP_UNROLL
#define ONNXDROP_PIN(vector)
#endif
