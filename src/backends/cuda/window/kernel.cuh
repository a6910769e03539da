#pragma once

// A launch of the one kernel that does all of a window's products.

#include "backends/cuda/window/down.cuh"
#include "backends/cuda/window/gate_up.cuh"
#include "backends/cuda/window/mix.cuh"
#include "backends/cuda/window/project.cuh"

namespace basalt::cuda::window {

inline constexpr int kMaxBlocks = 256;

// A tagged union, since the kernel would read a std::variant's members through generic pointers.
struct Job {
  enum class Kind : uint8_t { kProject, kMix, kGateUp, kDown };

  Job() : kind(Kind::kProject), projections{} {}
  explicit Job(const Mixing& job) : kind(Kind::kMix), mixing(job) {}
  explicit Job(const GateUp& job) : kind(Kind::kGateUp), gate_up(job) {}
  explicit Job(const Down& job) : kind(Kind::kDown), down(job) {}

  Kind kind;
  union {
    Projection projections[kMaxParts];  // One for each part.
    Mixing mixing;
    GateUp gate_up;
    Down down;
  };
};

struct Launch {
  PlainRows rows;
  GroupTable table;
  Job job;
  Part parts[kMaxParts];
  uint8_t part_of_block[kMaxBlocks] = {};
};

// `max_columns` is the most that an item has.
void launch(Queue& queue, const Launch& launch, int num_blocks, int shared_bytes, int max_columns);

}  // namespace basalt::cuda::window
