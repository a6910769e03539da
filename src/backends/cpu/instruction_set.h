#pragma once

#include <string_view>
#include <vector>

namespace basalt::cpu {

// The instruction sets that both this build and this machine have, best first. docs/cpu.md lists their names.
std::vector<std::string_view> instruction_sets();

// Makes the kernels of the whole process use one of them. States and caches do not carry over from another.
void use_instruction_set(std::string_view name);

// The one in use: the best, unless BASALT_CPU_TARGET or the function above has named another.
std::string_view current_instruction_set();

bool uses_amx();

}  // namespace basalt::cpu
