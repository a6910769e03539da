#include "backends/cpu/instruction_set.h"

#include <hwy/highway.h>
#include <hwy/targets.h>

#include <cstdlib>
#include <string>

#include "base/fail.h"

namespace basalt::cpu {
namespace {

const std::vector<int64_t>& targets() {
  static const std::vector<int64_t> kTargets = hwy::SupportedAndGeneratedTargets();
  return kTargets;
}

std::string_view current;

}  // namespace

std::vector<std::string_view> instruction_sets() {
  std::vector<std::string_view> names;
  for (const int64_t target : targets()) names.emplace_back(hwy::TargetName(target));
  return names;
}

void use_instruction_set(std::string_view name) {
  std::string known;
  for (const int64_t target : targets()) {
    if (name == hwy::TargetName(target)) {
      hwy::GetChosenTarget().Update(target);
      current = hwy::TargetName(target);
      return;
    }
    known += str(" {}", hwy::TargetName(target));
  }
  fail("the instruction set '{}' is not available; this machine has:{}", name, known);
}

std::string_view current_instruction_set() {
  if (current.empty()) {
    const char* name = std::getenv("BASALT_CPU_TARGET");
    use_instruction_set(name != nullptr && *name != 0 ? name : instruction_sets().front());
  }
  return current;
}

}  // namespace basalt::cpu
