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

struct Registers {
  unsigned a, b, c, d;
};

// The processor's extended features. All are 0 where there is no such leaf.
Registers extended_features([[maybe_unused]] int leaf) {
  Registers found{};
#if defined(ONNXDROP_X86) && defined(_MSC_VER)
  __cpuidex(reinterpret_cast<int*>(&found), 7, leaf);
#elif defined(ONNXDROP_X86)
  __get_cpuid_count(7, leaf, &found.a, &found.b, &found.c, &found.d);
#endif
  return found;
}

bool has_avx512() {
#if defined(ONNXDROP_X86) && defined(_MSC_VER)
  constexpr unsigned kNeeded = 1u << 16 | 1u << 17 | 1u << 30 | 1u << 31;  // F, DQ, BW, VL
  return (extended_features(0).b & kNeeded) == kNeeded && (_xgetbv(0) & 0xE6) == 0xE6;
#elif defined(ONNXDROP_X86)
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#else
  return false;
#endif
}

std::string setting(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

InstructionSet named(const std::string& asked, InstructionSet best) {
  std::string names;
  for (int index = 0; index <= static_cast<int>(best); ++index) {
    const auto set = static_cast<InstructionSet>(index);
    if (asked == name_of(set)) return set;
    names += (index ? ", " : "") + std::string(name_of(set));
  }
  reject("ONNXDROP_ISA is '", asked, "', but this processor runs only ", names, ". Unset it to use the best.");
}

struct Choice {
  InstructionSet general;
  ProductInstructions products;
};

Choice choose() {
  InstructionSet widest = !has_avx2()     ? InstructionSet::kPortable
                          : !has_avx512() ? InstructionSet::kAvx2
                                          : InstructionSet::kAvx512;
  // VBMI2 is not used. It marks the processors, from Ice Lake and Zen 4 on, that do not slow down for wide vectors.
  const bool slows_down = widest == InstructionSet::kAvx512 && !(extended_features(0).c & 1 << 6);
  InstructionSet general = slows_down ? InstructionSet::kAvx2 : widest;
  if (const std::string asked = setting("ONNXDROP_ISA"); !asked.empty()) general = widest = named(asked, general);
  const bool vnni =
      widest == InstructionSet::kAvx512 ? extended_features(0).c & 1 << 11 : extended_features(1).a & 1 << 4;
  return {general, {widest, vnni && setting("ONNXDROP_VNNI") != "0"}};
}

const Choice& choice() {
  static const Choice chosen = choose();
  return chosen;
}

}  // namespace

InstructionSet instruction_set() { return choice().general; }

ProductInstructions product_instructions() { return choice().products; }

const char* name_of(InstructionSet set) {
  constexpr const char* kNames[] = {"portable", "avx2", "avx512"};
  return kNames[static_cast<int>(set)];
}

}  // namespace onnxdrop::cpu
