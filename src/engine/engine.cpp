#include "basalt/engine.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "backends/backends.h"
#include "base/fail.h"
#include "base/timing.h"
#include "engine/decoder.h"
#include "engine/make_backend.h"
#include "engine/memory_plan.h"
#include "engine/model_parts.h"
#include "engine/sampling.h"
#include "model/loader.h"

namespace basalt {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kCpuChunk = 512;
constexpr int kGpuChunk = 8192;
constexpr size_t kLongestDecodedPrompt = 8;  // So few tokens are faster as a decode window than as a chunk.

struct Placement {
  Device device;
  std::unique_ptr<Backend> backend;
  SequenceLimits limits;
  std::unique_ptr<const model::Checkpoint> trimmed;  // The model without its MTP layer, if that is left out.
  Backend::Use experts;
};

void notify(const LoadOptions& options, std::string_view line) {
  if (options.on_notice) options.on_notice(line);
}

Placement place_on(Device device, const model::Checkpoint& checkpoint, const LoadOptions& options) {
  std::unique_ptr<Backend> backend = make_backend(device, options.num_threads);
  const SequenceLimits wanted{options.context, device == Device::kCuda ? kGpuChunk : kCpuChunk, options.cache_type};
  std::unique_ptr<const model::Checkpoint> trimmed;
  std::string draft_shortage;
  const auto fit = [&](Backend::Use experts) {
    const SequenceLimits limits = plan_memory(trimmed ? *trimmed : checkpoint, *backend, wanted, experts);
    if (!draft_shortage.empty()) notify(options, "leaving out the MTP layer, with which " + draft_shortage);
    return Placement{device, std::move(backend), limits, std::move(trimmed), experts};
  };
  if (checkpoint.geometry().draft) {
    try {
      if (options.draft_layer) return fit(Backend::Use::kProduct);
    } catch (const Error& error) {
      draft_shortage = error.what();
    }
    trimmed = std::make_unique<model::Checkpoint>(checkpoint.without_draft_layer());
  }
  try {
    return fit(Backend::Use::kProduct);
  } catch (const Error& error) {
    if (device != Device::kCpu || checkpoint.geometry().num_experts == 0) throw;
    Placement placement = fit(Backend::Use::kMapped);
    notify(options, str("reading the experts from the file, which is slower: {}", error.what()));
    return placement;
  }
}

Placement place(const model::Checkpoint& checkpoint, const LoadOptions& options) {
  if (options.context < 0 || options.context > kMaxContext) {
    fail("the context is {}, but must be 1 to {} tokens", options.context, kMaxContext);
  }
  if (options.num_threads < 0 || options.num_threads > kMaxThreads) {
    fail("the number of threads is {}, but must be 1 to {}", options.num_threads, kMaxThreads);
  }
  if (options.cache_type != Type::kF16 && options.cache_type != Type::kQ8_0) fail("the cache type must be F16 or Q8_0");
  if (options.device != Device::kAuto) return place_on(options.device, checkpoint, options);
  if (cuda_available()) {
    try {
      return place_on(Device::kCuda, checkpoint, options);
    } catch (const Error& error) {
      notify(options, str("using the CPU, not the GPU: {}", error.what()));
    }
  }
  return place_on(Device::kCpu, checkpoint, options);
}

void give_notices(const model::Checkpoint& checkpoint, const LoadOptions& options, int context) {
  const model::Geometry& geometry = checkpoint.geometry();
  if (options.context == 0 && context < default_context(geometry)) {
    notify(options, str("the context is reduced to {} tokens to fit the free memory", context));
  }
  if (context > geometry.trained_context) {
    notify(options, str("the context of {} tokens exceeds the {} that the model was trained on", context,
                        geometry.trained_context));
  }
  if (checkpoint.lacks_draft_layer()) {
    notify(options, "MTP is unavailable: the file announces an MTP layer but does not hold its tensors");
  }
}

}  // namespace

struct Engine::Parts {
  Parts(Model source, Placement where, const LoadOptions& options)
      : model(std::move(source)),
        placement(std::move(where)),
        checkpoint(placement.trimmed ? *placement.trimmed : model.parts_->checkpoint),
        weights(checkpoint, *placement.backend, options.on_progress, placement.experts),
        pool_memory(*placement.backend),
        pool(checkpoint.geometry(), placement.limits.context, placement.limits.cache_type, *placement.backend,
             pool_memory),
        sequence(checkpoint, weights.weights(), *placement.backend, pool, placement.limits),
        // The reference takes a GPU's order of work, so that it can be tested without one.
        decoder(sequence, checkpoint, placement.limits.context, placement.device != Device::kCpu) {}

  void check_prompt(std::span<const int32_t> tokens) const {
    if (tokens.empty()) fail("the prompt is empty");
    if (std::ssize(tokens) > placement.limits.context) {
      fail("the prompt has {} tokens, but the context holds {}", tokens.size(), placement.limits.context);
    }
    check_tokens(tokens, model.info().vocabulary_size, "token");
  }

  // The part of `tokens` that comes next, up to `count` of them.
  std::span<const int32_t> next_of(std::span<const int32_t> tokens, size_t count) const {
    return tokens.subspan(sequence.size(), std::min(count, tokens.size() - sequence.size()));
  }

  // The tokenizer is made only for a caller who wants text.
  void learn_stop_tokens(const Tokenizer* tokenizer) {
    if (tokenizer == nullptr || std::exchange(knows_stop_tokens, true)) return;
    std::vector<uint8_t> is_stop(std::min<size_t>(model.info().vocabulary_size, tokenizer->size()));
    for (size_t token = 0; token < is_stop.size(); ++token) {
      is_stop[token] = static_cast<uint8_t>(tokenizer->is_stop(static_cast<int32_t>(token)));
    }
    sequence.set_last_tokens(is_stop);
  }

  // Reads the rest of the prompt and draws the first token. Returns false if it is cancelled first.
  bool read_prompt(std::span<const int32_t> prompt, const GenerateOptions& options) {
    while (sequence.size() < prompt.size()) {
      if (options.cancel != nullptr && options.cancel->load()) return false;
      const size_t first = sequence.size();
      const std::span<const int32_t> chunk = next_of(prompt, placement.limits.chunk);
      sequence.read(chunk, prompt.size() - first <= kLongestDecodedPrompt ? Phase::kDecode : Phase::kPrompt);
      sequence.brief_draft_layer(prompt.subspan(first + 1, std::min(chunk.size(), prompt.size() - first - 1)));
    }
    sequence.draw();
    sequence.await_draws();
    return true;
  }

  Model model;
  Placement placement;
  const model::Checkpoint& checkpoint;
  model::LoadedWeights weights;
  model::Allocator pool_memory;
  model::PagePool pool;
  Sequence sequence;
  Decoder decoder;
  bool knows_stop_tokens = false;
};

Engine::Engine(const Model& model, const LoadOptions& options) {
  const model::Checkpoint& checkpoint = model.parts_->checkpoint;
  Placement placement = place(checkpoint, options);
  give_notices(checkpoint, options, placement.limits.context);
  if (const std::string& refusal = model.parts_->draft_refusal; options.draft_layer && !refusal.empty()) {
    notify(options, "MTP is unavailable: " + refusal);
  }
  parts_ = std::make_unique<Parts>(model, std::move(placement), options);
}

Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

Device Engine::device() const { return parts_->placement.device; }

std::string Engine::device_description() const { return parts_->placement.backend->description(); }

int Engine::context() const { return parts_->placement.limits.context; }

bool Engine::has_draft_layer() const { return parts_->checkpoint.geometry().draft.has_value(); }

Reply Engine::generate(std::span<const int32_t> prompt, const GenerateOptions& options) {
  const Model::Parts& source = *parts_->model.parts_;
  Sequence& sequence = parts_->sequence;
  parts_->check_prompt(prompt);
  if (const int limit = options.max_tokens.value_or(0); limit < 0) {
    fail("the number of tokens to generate is {}, but must be 0 or more", limit);
  }
  const SamplingRule rule = make_rule(options.sampling ? *options.sampling : parts_->model.default_sampling());
  check_drafting(options.drafting);
  Reply reply;
  const Tokenizer* tokenizer = source.tokenizer.find(source.metadata());
  ReplyWriter writer(tokenizer, options, reply);
  parts_->learn_stop_tokens(tokenizer);

  Stopwatch stopwatch;
  sequence.start_reply(rule);
  // The last token is always read, for its logits.
  sequence.keep_prefix_of(prompt.first(prompt.size() - 1));
  reply.num_cached_tokens = static_cast<int>(sequence.size());
  const bool is_read = parts_->read_prompt(prompt, options);
  reply.num_prompt_tokens = static_cast<int>(sequence.size()) - reply.num_cached_tokens;
  reply.prompt_seconds = stopwatch.lap_seconds();

  reply.finish_reason = is_read ? parts_->decoder.write_reply(options, writer, reply) : FinishReason::kCancelled;
  reply.decode_seconds = stopwatch.lap_seconds();
  writer.finish();
  return reply;
}

void Engine::compute_logits(std::span<const int32_t> tokens, const LogitsOptions& options,
                            const std::function<void(int position, std::span<const float> logits)>& on_logits) {
  parts_->check_prompt(tokens);
  if (options.window < 0 || options.window > kMaxWindow) {
    fail("the window is {}, but must be 1 to {} tokens", options.window, kMaxWindow);
  }
  Sequence& sequence = parts_->sequence;
  const size_t row_size = parts_->model.info().vocabulary_size;
  std::vector<float> rows;
  const auto report = [&](int first_position, int count) {
    rows.resize(count * row_size);
    sequence.copy_logits(rows);
    for (int i = std::max(options.first_position, first_position) - first_position; i < count; ++i) {
      const std::span<const float> row = std::span(rows).subspan(i * row_size, row_size);
      if (!std::ranges::all_of(row, [](float logit) { return std::isfinite(logit); }))
        fail_on_logits(first_position + i);
      on_logits(first_position + i, row);
    }
  };

  const auto read_all = [&] {
    const Phase phase = options.window != 0 ? Phase::kDecode : Phase::kPrompt;
    while (sequence.size() < tokens.size()) {
      const auto start = static_cast<int>(sequence.size());
      sequence.read(parts_->next_of(tokens, options.window != 0 ? options.window : parts_->placement.limits.chunk),
                    phase);
      const auto end = static_cast<int>(sequence.size());
      if (end <= options.first_position) continue;
      const int first = phase == Phase::kDecode ? start : std::max(start, options.first_position);
      for (int position = first; position < end; position += kMaxWindow) {
        const int count = std::min(kMaxWindow, end - position);
        sequence.compute_logits(position - start, count);
        report(position, count);
      }
    }
  };

  // The MTP layer sees none of these tokens, so no reply may build on them.
  sequence.clear();
  try {
    read_all();
  } catch (...) {
    sequence.clear();
    throw;
  }
  sequence.clear();
}

std::vector<StageProfile> Engine::profile_last_step() { return parts_->sequence.profile_last_step(); }

void Engine::reset() { parts_->sequence.clear(); }

}  // namespace basalt
