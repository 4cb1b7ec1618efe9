// What the x86 files of the kernels ask of the compiler. Each defines ONNXDROP_TARGET first.
#pragma once

#include <immintrin.h>

#include <cstdint>

#if defined(__GNUC__) || defined(__clang__)
#define ONNXDROP_INLINE ONNXDROP_TARGET __attribute__((always_inline)) inline
// Keeps a loop out of its caller, where it would have fewer registers.
#define ONNXDROP_APART __attribute__((noinline))
#define ONNXDROP_UNROLL _Pragma("GCC unroll 10")
// Has a vector computed here and now. Left alone, compilers reorder the rounds into one long chain of dependencies.
#define ONNXDROP_PIN(vector) asm volatile("" : "+v"(vector))
#else
#define ONNXDROP_INLINE __forceinline
#define ONNXDROP_APART __declspec(noinline)
#define ONNXDROP_UNROLL
#define ONNXDROP_PIN(vector)
#endif

namespace onnxdrop::cpu {

// Asks for the memory that lies some bytes after an address. It need not exist, so no pointer is added to.
inline void prefetch(const void* address, int64_t bytes) {
  _mm_prefetch(reinterpret_cast<const char*>(reinterpret_cast<uintptr_t>(address) + bytes), _MM_HINT_T0);
}

}  // namespace onnxdrop::cpu
