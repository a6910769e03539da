#include "basalt/engine.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "backends/backends.h"
#include "base/fail.h"
#include "base/timing.h"
#include "engine/memory_plan.h"
#include "engine/model_parts.h"
#include "engine/sampling.h"
#include "engine/sequence.h"
#include "model/loader.h"
#include "text/stream_decoder.h"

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
};

void notify(const LoadOptions& options, std::string_view line) {
  if (options.on_notice) options.on_notice(line);
}

Placement place_on(Device device, const model::Checkpoint& checkpoint, const LoadOptions& options) {
  std::unique_ptr<Backend> backend = device == Device::kCuda  ? make_cuda_backend()
                                     : device == Device::kCpu ? make_cpu_backend(options.num_threads)
                                                              : make_reference_backend();
  const SequenceLimits limits = plan_memory(
      checkpoint, *backend, {options.context, device == Device::kCuda ? kGpuChunk : kCpuChunk, options.cache_type});
  return {device, std::move(backend), limits};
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

[[noreturn]] void fail_on_logits(size_t position) {
  fail("the logits at position {} are NaN or infinite; the model's weights may be damaged", position);
}

bool is_cancelled(const GenerateOptions& options) { return options.cancel != nullptr && options.cancel->load(); }

// Collects a reply's tokens and text, and hands them to the caller as they come.
class ReplyWriter {
 public:
  ReplyWriter(const Tokenizer* tokenizer, const GenerateOptions& options, Reply& reply)
      : tokenizer_(tokenizer), options_(options), reply_(reply) {
    if (tokenizer != nullptr) decoder_.emplace(*tokenizer);
  }

  bool stops_at(int32_t token) const {
    return !options_.ignore_stop && is_spelled(token) && tokenizer_->is_stop(token);
  }

  void push(int32_t token) {
    reply_.tokens.push_back(token);
    emit(token, decoder_ && is_spelled(token) ? decoder_->push(token) : std::string());
  }

  void finish() {
    const std::string rest = decoder_ ? decoder_->finish() : std::string();
    if (!rest.empty()) emit(-1, rest);
  }

 private:
  // A head may have more rows than the tokenizer has tokens.
  bool is_spelled(int32_t token) const { return tokenizer_ != nullptr && token < tokenizer_->size(); }

  void emit(int32_t token, const std::string& text) {
    reply_.text += text;
    if (options_.on_token) options_.on_token(token, text);
  }

  const Tokenizer* tokenizer_;
  const GenerateOptions& options_;
  Reply& reply_;
  std::optional<StreamDecoder> decoder_;
};

}  // namespace

struct Engine::Parts {
  Parts(Model source, Placement where, const LoadOptions& options)
      : model(std::move(source)),
        placement(std::move(where)),
        weights(model.parts_->checkpoint, *placement.backend, options.on_progress),
        pool_memory(*placement.backend),
        pool(model.parts_->checkpoint.geometry(), placement.limits.context, placement.limits.cache_type,
             *placement.backend, pool_memory),
        sequence(model.parts_->checkpoint, weights.weights(), *placement.backend, pool, placement.limits) {}

  void check_prompt(std::span<const int32_t> tokens) const {
    if (tokens.empty()) fail("the prompt is empty");
    if (std::ssize(tokens) > placement.limits.context) {
      fail("the prompt has {} tokens, but the context holds {}", tokens.size(), placement.limits.context);
    }
    const int vocabulary_size = model.info().vocabulary_size;
    for (const int32_t token : tokens) {
      if (token < 0 || token >= vocabulary_size) {
        fail("the token id {} is outside the model's vocabulary of {}", token, vocabulary_size);
      }
    }
  }

  // The part of `tokens` that comes next, up to `count` of them.
  std::span<const int32_t> next_of(std::span<const int32_t> tokens, size_t count) const {
    return tokens.subspan(sequence.size(), std::min(count, tokens.size() - sequence.size()));
  }

  // Reads the rest of the prompt and draws the first token, unless it is cancelled first.
  std::optional<int32_t> read_prompt(std::span<const int32_t> prompt, const GenerateOptions& options) {
    while (!is_cancelled(options)) {
      const std::span<const int32_t> chunk = next_of(prompt, placement.limits.chunk);
      if (prompt.size() - sequence.size() <= kLongestDecodedPrompt) {
        sequence.decode(chunk);
        return drawn_token();
      }
      sequence.read(chunk);
      if (sequence.size() == prompt.size()) {
        sequence.draw_after_chunk();
        return drawn_token();
      }
    }
    return std::nullopt;
  }

  int32_t drawn_token() {
    const int32_t token = sequence.drawn_token();
    if (token != Sample::kNotFinite) return token;
    const size_t position = sequence.size() - 1;
    sequence.clear();
    fail_on_logits(position);
  }

  FinishReason write_reply(int32_t token, const GenerateOptions& options, ReplyWriter& writer, Reply& reply) {
    if (options.max_tokens == 0) return FinishReason::kMaxTokens;
    while (!writer.stops_at(token)) {
      writer.push(token);
      if (options.max_tokens == std::ssize(reply.tokens)) return FinishReason::kMaxTokens;
      if (std::cmp_equal(sequence.size(), placement.limits.context)) return FinishReason::kContextFull;
      if (is_cancelled(options)) return FinishReason::kCancelled;
      sequence.decode({&token, 1});
      token = drawn_token();
      ++reply.num_decode_steps;
    }
    return FinishReason::kStop;
  }

  Model model;
  Placement placement;
  model::LoadedWeights weights;
  model::Allocator pool_memory;
  model::PagePool pool;
  Sequence sequence;
};

Engine::Engine(const Model& model, const LoadOptions& options) {
  const model::Checkpoint& checkpoint = model.parts_->checkpoint;
  Placement placement = place(checkpoint, options);
  give_notices(checkpoint, options, placement.limits.context);
  parts_ = std::make_unique<Parts>(model, std::move(placement), options);
}

Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

Device Engine::device() const { return parts_->placement.device; }

std::string Engine::device_description() const { return parts_->placement.backend->description(); }

int Engine::context() const { return parts_->placement.limits.context; }

Reply Engine::generate(std::span<const int32_t> prompt, const GenerateOptions& options) {
  const Model::Parts& source = *parts_->model.parts_;
  Sequence& sequence = parts_->sequence;
  parts_->check_prompt(prompt);
  if (const int limit = options.max_tokens.value_or(0); limit < 0) {
    fail("the number of tokens to generate is {}, but must be 0 or more", limit);
  }
  const SamplingRule rule = make_rule(options.sampling ? *options.sampling : parts_->model.default_sampling());
  Reply reply;
  ReplyWriter writer(source.tokenizer.find(source.metadata()), options, reply);

  Stopwatch stopwatch;
  sequence.start_reply(rule);
  // The last token is always read, for its logits.
  sequence.keep_prefix_of(prompt.first(prompt.size() - 1));
  reply.num_cached_tokens = static_cast<int>(sequence.size());
  const std::optional<int32_t> first_token = parts_->read_prompt(prompt, options);
  reply.num_prompt_tokens = static_cast<int>(sequence.size()) - reply.num_cached_tokens;
  reply.prompt_seconds = stopwatch.lap_seconds();

  reply.finish_reason =
      first_token ? parts_->write_reply(*first_token, options, writer, reply) : FinishReason::kCancelled;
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
      if (!std::ranges::all_of(row, [](float logit) { return std::isfinite(logit); })) {
        sequence.clear();
        fail_on_logits(first_position + i);
      }
      on_logits(first_position + i, row);
    }
  };

  sequence.clear();
  sequence.start_reply({});
  while (sequence.size() < tokens.size()) {
    const auto start = static_cast<int>(sequence.size());
    if (options.window != 0) {
      sequence.decode(parts_->next_of(tokens, options.window));
      report(start, static_cast<int>(sequence.size()) - start);
      continue;
    }
    sequence.read(parts_->next_of(tokens, parts_->placement.limits.chunk));
    const auto end = static_cast<int>(sequence.size());
    for (int position = std::max(start, options.first_position); position < end; position += kMaxWindow) {
      const int count = std::min(kMaxWindow, end - position);
      sequence.compute_chunk_logits(position - start, count);
      report(position, count);
    }
  }
}

std::vector<StageProfile> Engine::profile_last_step() { return parts_->sequence.profile_last_step(); }

void Engine::reset() { parts_->sequence.clear(); }

}  // namespace basalt
