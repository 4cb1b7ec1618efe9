// Which vector instructions the CPU kernels use, decided once at run time.
#pragma once

#if defined(__x86_64__) || defined(_M_X64)
#define ONNXDROP_X86
// Marks a function that may use AVX2, FMA and F16C. A flag for the whole file would not do: the linker may keep that
// file's copy of a shared inline function, and so crash older processors.
#if defined(__GNUC__) || defined(__clang__)
#define ONNXDROP_AVX2 __attribute__((target("avx2,fma,f16c")))
#define ONNXDROP_AVX512 __attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")))
// These allow VNNI's intrinsics too. A compiler uses those instructions only where it is asked to.
#define ONNXDROP_AVX512_VNNI __attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")))
#if __has_include(<avxvnniintrin.h>)
#define ONNXDROP_HAS_AVX_VNNI
#define ONNXDROP_AVX2_VNNI __attribute__((target("avx2,fma,f16c,avxvnni")))
#else
#define ONNXDROP_AVX2_VNNI ONNXDROP_AVX2
#endif
#else
#define ONNXDROP_AVX2
#define ONNXDROP_AVX512
#define ONNXDROP_AVX512_VNNI
#define ONNXDROP_AVX2_VNNI
#endif
#endif

// Marks a plain function that is compiled anew in each caller, with that caller's instructions.
#if defined(__GNUC__) || defined(__clang__)
#define ONNXDROP_IN_CALLER __attribute__((always_inline)) inline
#else
#define ONNXDROP_IN_CALLER __forceinline
#endif

namespace onnxdrop::cpu {

// Each includes those before it.
enum class InstructionSet { kPortable, kAvx2, kAvx512 };

// The best that this processor has, or the one that the variable ONNXDROP_ISA names. Throws if that one cannot run.
InstructionSet instruction_set();

struct ProductInstructions {
  InstructionSet set;
  bool vnni;
};

// For long products, which gain from AVX-512 even where it slows the processor down. ONNXDROP_VNNI=0 turns VNNI off.
ProductInstructions product_instructions();

const char* name_of(InstructionSet set);

}  // namespace onnxdrop::cpu
