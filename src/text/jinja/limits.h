#pragma once

// A template comes from a model file, so its time, memory and recursion are all bounded.

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace basalt::jinja {

inline constexpr size_t kMaxSourceBytes = size_t{4} << 20;
inline constexpr size_t kMaxTextBytes = size_t{64} << 20;  // Of the output, or any string.
inline constexpr int kMaxSyntaxDepth = 100;
inline constexpr int kMaxValueDepth = 100;
inline constexpr int kMaxEvaluationDepth = 500;
inline constexpr int64_t kMaxRangeSize = 100'000;  // As in Jinja's sandbox.
// A step is about the work of one node of the syntax tree, or of one item of a list.
inline constexpr size_t kMaxSteps = 20'000'000;

// While one exists, the work that its thread spends counts against kMaxSteps.
class Budget {
 public:
  Budget();
  ~Budget();
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
};

// Each throws Error when the budget runs out.
void spend(size_t steps);
inline void spend_on_copy(size_t bytes) { spend(1 + bytes / 32); }
inline void spend_on_scan(size_t bytes) { spend(1 + bytes / 8); }

// Counts one level of recursion for its lifetime. Throws Error, naming what nests, past the limit.
class Nesting {
 public:
  Nesting(int& depth, int limit, std::string_view what);
  ~Nesting() { --*depth_; }
  Nesting(const Nesting&) = delete;
  Nesting& operator=(const Nesting&) = delete;

 private:
  int* depth_;
};

}  // namespace basalt::jinja
