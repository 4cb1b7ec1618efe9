#include "cpu/instruction_set.h"

#include <cstdlib>
#include <string>

#include "core/error.h"

#if defined(ONNXDROP_X86) && defined(_MSC_VER)
#include <intrin.h>
#elif defined(ONNXDROP_X86)
#include <cpuid.h>
#endif

namespace onnxdrop::cpu {
namespace {

bool has_avx2() {
#if defined(ONNXDROP_X86) && defined(_MSC_VER)
  constexpr int kNeeded = 1 << 12 | 1 << 27 | 1 << 28 | 1 << 29;  // FMA, OSXSAVE, AVX, F16C
  int basic[4], extended[4];
  __cpuid(basic, 1);
  __cpuidex(extended, 7, 0);
  return (basic[2] & kNeeded) == kNeeded && (_xgetbv(0) & 6) == 6 && (extended[1] & 1 << 5);
#elif defined(ONNXDROP_X86)
  // The builtin also asks whether the system saves the wide registers, but not every compiler's knows F16C.
  unsigned a, b, c, d;
  return __builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_FMA) && (c & bit_F16C);
#else
  return false;
#endif
}

// VBMI2 is not used. It marks the processors, from Ice Lake and Zen 4 on, that do not slow down for wide vectors.
bool has_avx512() {
#if defined(ONNXDROP_X86) && defined(_MSC_VER)
  constexpr unsigned kNeeded = 1u << 16 | 1u << 17 | 1u << 30 | 1u << 31;  // F, DQ, BW, VL
  int extended[4];
  __cpuidex(extended, 7, 0);
  return (extended[1] & kNeeded) == kNeeded && (extended[2] & 1 << 6) && (_xgetbv(0) & 0xE6) == 0xE6;
#elif defined(ONNXDROP_X86)
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vbmi2");
#else
  return false;
#endif
}

InstructionSet choose() {
  const InstructionSet best = !has_avx2()     ? InstructionSet::kPortable
                              : !has_avx512() ? InstructionSet::kAvx2
                                              : InstructionSet::kAvx512;
  const char* variable = std::getenv("ONNXDROP_ISA");
  const std::string asked = variable ? variable : "";
  if (asked.empty()) return best;
  std::string names;
  for (int index = 0; index <= static_cast<int>(best); ++index) {
    const auto set = static_cast<InstructionSet>(index);
    if (asked == name_of(set)) return set;
    names += (index ? ", " : "") + std::string(name_of(set));
  }
  reject("ONNXDROP_ISA is '", asked, "', but this processor runs only ", names, ". Unset it to use the best.");
}

}  // namespace

InstructionSet instruction_set() {
  static const InstructionSet chosen = choose();
  return chosen;
}

const char* name_of(InstructionSet set) {
  constexpr const char* kNames[] = {"portable", "avx2", "avx512"};
  return kNames[static_cast<int>(set)];
}

}  // namespace onnxdrop::cpu
