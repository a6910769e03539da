#include "backends/cpu/instruction_set.h"

#include <hwy/highway.h>
#include <hwy/targets.h>

#include <array>
#include <cstdlib>
#include <string>

#include "base/fail.h"

#if HWY_ARCH_X86_64 && HWY_OS_LINUX
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif HWY_ARCH_ARM_A64 && HWY_OS_LINUX
#include <sys/auxv.h>
#endif

namespace basalt::cpu {
namespace {

constexpr std::string_view kAmx = "AMX";

// Linux lends the matrix registers only to a process that asks for them.
bool obtain_amx() {
#if HWY_ARCH_X86_64 && HWY_OS_LINUX
  constexpr unsigned kHasAmxBf16 = 1 << 22;
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  std::array<unsigned, 4> words = {};
  auto& [eax, ebx, ecx, edx] = words;
  __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx);
  return (edx & kHasAmxBf16) != 0 && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

// Of all that NEON_BF16 stands for, the kernels use only the dot products, which many more processors have.
int64_t supported_targets() {
#if HWY_ARCH_ARM_A64 && HWY_OS_LINUX
  constexpr auto kNeeded = HWCAP_ASIMDDP | HWCAP_ASIMDHP;
  if ((getauxval(AT_HWCAP) & kNeeded) == kNeeded) return (hwy::SupportedTargets() | HWY_NEON_BF16) & HWY_TARGETS;
#endif
  return hwy::SupportedTargets() & HWY_TARGETS;
}

struct InstructionSet {
  std::string_view name;
  int64_t target;
};

const std::vector<InstructionSet>& available() {
  static const std::vector<InstructionSet> kSets = [] {
    std::vector<InstructionSet> sets;
    for (int64_t rest = supported_targets(); rest != 0; rest &= rest - 1) {
      const int64_t target = rest & -rest;
      if (target == HWY_AVX3_DL && obtain_amx()) sets.push_back({kAmx, target});
      sets.push_back({target == HWY_NEON_BF16 ? "NEON_DOT" : hwy::TargetName(target), target});
    }
    return sets;
  }();
  return kSets;
}

std::string_view current;

}  // namespace

std::vector<std::string_view> instruction_sets() {
  std::vector<std::string_view> names;
  for (const InstructionSet& set : available()) names.push_back(set.name);
  return names;
}

void use_instruction_set(std::string_view name) {
  std::string known;
  for (const InstructionSet& set : available()) {
    if (name == set.name) {
      hwy::GetChosenTarget().Update(set.target);
      current = set.name;
      return;
    }
    known += str(" {}", set.name);
  }
  fail("the instruction set '{}' is not available; this machine has:{}", name, known);
}

bool uses_amx() { return current == kAmx; }

std::string_view current_instruction_set() {
  if (current.empty()) {
    const char* name = std::getenv("BASALT_CPU_TARGET");
    use_instruction_set(name != nullptr && *name != 0 ? name : instruction_sets().front());
  }
  return current;
}

}  // namespace basalt::cpu
