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

InstructionSet choose() {
  const InstructionSet best = has_avx2() ? InstructionSet::kAvx2 : InstructionSet::kPortable;
  const char* variable = std::getenv("ONNXDROP_ISA");
  const std::string asked = variable ? variable : "";
  if (asked.empty() || asked == name_of(best)) return best;
  if (asked == name_of(InstructionSet::kPortable)) return InstructionSet::kPortable;
  reject("ONNXDROP_ISA is '", asked, "', but this processor runs only portable",
         best == InstructionSet::kAvx2 ? " and avx2" : "", ". Unset it to use the best.");
}

}  // namespace

InstructionSet instruction_set() {
  static const InstructionSet chosen = choose();
  return chosen;
}

const char* name_of(InstructionSet set) { return set == InstructionSet::kAvx2 ? "avx2" : "portable"; }

}  // namespace onnxdrop::cpu
