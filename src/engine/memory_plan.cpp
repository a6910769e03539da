#include "engine/memory_plan.h"

#include <algorithm>
#include <string>

#include "base/fail.h"
#include "model/loader.h"

namespace basalt {
namespace {

constexpr int kLargestDefaultContext = 32768;
constexpr int kSmallestDefaultContext = 2048;
constexpr int kSmallestChunk = 256;

// An estimate of what a back end reserves for a step: each route's input, hidden values and output, and a margin for
// the rest, such as the partial results of attention.
size_t scratch_bytes(const model::Geometry& geometry, int chunk) {
  const size_t width = geometry.width;
  const size_t routed = geometry.experts_per_token * (width + geometry.expert_width);
  const size_t shared = width + geometry.shared_width;
  const size_t widest = std::max({geometry.query_width(), geometry.delta.num_channels(), geometry.shared_width});
  return (2 * (routed + shared) * chunk + widest * width) * sizeof(float);
}

std::string size_text(size_t bytes) {
  const double megabytes = static_cast<double>(bytes) / 1e6;
  return megabytes < 1000 ? str("{:.1f} MB", megabytes) : str("{:.2f} GB", megabytes / 1000);
}

}  // namespace

int default_context(const model::Geometry& geometry) {
  return std::min(geometry.trained_context, kLargestDefaultContext);
}

SequenceLimits plan_memory(const model::Checkpoint& checkpoint, const Backend& backend, SequenceLimits wanted,
                           Backend::Use experts) {
  const model::Geometry& geometry = checkpoint.geometry();
  const size_t free_bytes = backend.available_bytes();
  const size_t weight_bytes = model::LoadedWeights::size_bytes(checkpoint, backend, experts);
  const auto needed_bytes = [&](SequenceLimits limits) {
    return weight_bytes + Sequence::size_bytes(geometry, backend, limits) + scratch_bytes(geometry, limits.chunk);
  };

  SequenceLimits limits = wanted;
  if (wanted.context == 0) limits.context = default_context(geometry);
  limits.chunk = std::min(wanted.chunk, limits.context);
  while (needed_bytes(limits) > free_bytes) {
    if (limits.chunk > kSmallestChunk) {
      limits.chunk = std::max(limits.chunk / 2, kSmallestChunk);
    } else if (wanted.context == 0 && limits.context > kSmallestDefaultContext) {
      limits.context = std::max(limits.context / 2, kSmallestDefaultContext);
    } else {
      const bool context_decides = needed_bytes({kPageSize, limits.chunk, limits.cache_type}) <= free_bytes;
      fail("the model needs {} with a context of {} ({} of it weights), but {} is free on {}; {}",
           size_text(needed_bytes(limits)), limits.context, size_text(weight_bytes), size_text(free_bytes),
           backend.description(), context_decides ? "lower the context" : "take a smaller model or quantization");
    }
  }
  return limits;
}

}  // namespace basalt
