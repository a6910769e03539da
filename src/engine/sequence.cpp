#include "engine/sequence.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/fail.h"
#include "base/portable.h"
#include "engine/profile.h"
#include "model/ngrams.h"

namespace basalt {
namespace {

// All that the host tells a step lies together, so that it takes one copy. These are offsets in bytes.
struct InputLayout {
  static constexpr size_t kAlignment = 64;
  static constexpr size_t kFirstPosition = 0;
  static constexpr size_t kLastPosition = 16;
  static constexpr size_t kTokens = 32;

  InputLayout(const model::Geometry& geometry, size_t num_tokens)
      : ngram_embeddings(round_up(kTokens + num_tokens * sizeof(int32_t), kAlignment)),
        size_bytes(ngram_embeddings + num_tokens * geometry.ngrams.width() * sizeof(float)) {}

  size_t ngram_embeddings;
  size_t size_bytes;
};

int max_step_size(SequenceLimits limits) { return std::max(limits.chunk, kMaxWindow); }

}  // namespace

Sequence::Memory::Memory(const model::Geometry& geometry, const model::PagePool& pool, SequenceLimits limits,
                         model::Allocator& allocator)
    : state(geometry, limits.context, pool, allocator),
      activations(geometry, max_step_size(limits), allocator),
      inputs(allocator.take<std::byte>(InputLayout(geometry, max_step_size(limits)).size_bytes)),
      logits(allocator.take<float>(static_cast<size_t>(kMaxWindow) * geometry.vocabulary_size)),
      rule(allocator.take<SamplingRule>(1)),
      counts(allocator.take<int32_t>(geometry.vocabulary_size)),
      drawn_token(allocator.take<int32_t>(1)) {}

Sequence::Sequence(const model::Checkpoint& checkpoint, const model::Weights& weights, Backend& backend,
                   model::PagePool& pool, SequenceLimits limits)
    : checkpoint_(checkpoint),
      geometry_(checkpoint.geometry()),
      weights_(weights),
      backend_(backend),
      allocator_(backend),
      memory_(geometry_, pool, limits, allocator_),
      pages_(pool, backend, memory_.state.pages) {
  if (const gguf::Tensor* table = checkpoint.file().find(model::kNgramTableName)) {
    checkpoint.file().expect_random_reads(table->view);
  }
  // The largest step makes the back end reserve its scratch memory now, not in the middle of a request.
  compile_chunk(limits.chunk);
  window_program(1);
}

size_t Sequence::size_bytes(const model::Geometry& geometry, const Backend& backend, SequenceLimits limits) {
  model::Allocator counter;
  const model::PagePool pool(geometry, limits.context, limits.cache_type, backend, counter);
  const Memory memory(geometry, pool, limits, counter);
  return counter.size_bytes();
}

void Sequence::keep_prefix_of(std::span<const int32_t> tokens) {
  const auto first_difference = std::ranges::mismatch(tokens_, tokens).in1;
  const bool can_resume = first_difference == tokens_.end() || memory_.state.recurrent.empty();
  if (is_intact_ && can_resume) {
    tokens_.erase(first_difference, tokens_.end());
    pages_.shrink(tokens_.size());
  } else {
    clear();
  }
}

void Sequence::clear() {
  if (tokens_.empty()) return;
  is_intact_ = false;
  for (const std::span<float> part : memory_.state.recurrent) backend_.zero(part.data(), part.size_bytes());
  tokens_.clear();
  pages_.shrink(0);
  is_intact_ = true;
}

void Sequence::start_reply(const SamplingRule& rule) {
  backend_.write(memory_.rule, std::as_bytes(std::span(&rule, 1)));
  backend_.zero(memory_.counts, geometry_.vocabulary_size * sizeof(int32_t));
}

void Sequence::decode(std::span<const int32_t> tokens) {
  Program& program = window_program(static_cast<int>(tokens.size()));
  run(program, append(tokens, Phase::kDecode));
}

void Sequence::read(std::span<const int32_t> tokens) {
  std::unique_ptr<Program> program = compile_chunk(static_cast<int>(tokens.size()));
  const std::span<const std::byte> inputs = append(tokens, Phase::kPrompt);
  // The host has prepared this chunk while the device read the last. It gets no further ahead, so that a cancelled
  // prompt stops soon.
  drawn_token();
  chunk_program_ = std::move(program);
  run(*chunk_program_, inputs);
}

void Sequence::draw_after_chunk() {
  const Step step{1, Phase::kDecode, input_at(InputLayout::kLastPosition)};
  head_program_ = backend_.compile(step, finish_with_draw(start_pass(), step, last_step_.num_tokens - 1));
  head_program_->run();
}

void Sequence::compute_chunk_logits(int first_token, int num_tokens) {
  model::ForwardPass pass = start_pass();
  pass.run_head(first_token, {memory_.logits});
  head_program_ = backend_.compile({num_tokens, Phase::kPrompt, input_at(InputLayout::kFirstPosition)}, pass.finish());
  head_program_->run();
}

int32_t Sequence::drawn_token() {
  int32_t token = 0;
  backend_.read(memory_.drawn_token, std::as_writable_bytes(std::span(&token, 1)));
  return token;
}

void Sequence::copy_logits(std::span<float> rows) { backend_.read(memory_.logits, std::as_writable_bytes(rows)); }

std::vector<StageProfile> Sequence::profile_last_step() {
  if (tokens_.empty()) fail("the sequence is empty, so there is no step to profile");
  model::ForwardPass pass = pass_through_layers(last_step_.num_tokens);
  const std::vector<Operation> operations =
      last_step_.phase == Phase::kDecode ? finish_with_draw(std::move(pass), last_step_, 0) : pass.finish();
  is_intact_ = false;
  std::vector<StageProfile> stages = profile(backend_, last_step_, operations);
  clear();
  return stages;
}

model::ForwardPass Sequence::pass_through_layers(int num_tokens) const {
  const std::byte* ngram_embeddings = memory_.inputs + InputLayout(geometry_, num_tokens).ngram_embeddings;
  model::ForwardPass pass = start_pass();
  pass.run_layers(input_at(InputLayout::kTokens), reinterpret_cast<const float*>(ngram_embeddings));
  return pass;
}

std::unique_ptr<Program> Sequence::compile_chunk(int num_tokens) {
  const Step step{num_tokens, Phase::kPrompt, input_at(InputLayout::kFirstPosition)};
  return backend_.compile(step, pass_through_layers(num_tokens).finish());
}

std::vector<Operation> Sequence::finish_with_draw(model::ForwardPass pass, const Step& step, int first_token) const {
  pass.run_head(first_token, {memory_.logits});
  std::vector<Operation> operations = pass.finish();
  operations.emplace_back(Sample{
      .logits = memory_.logits + static_cast<size_t>(step.num_tokens - 1) * geometry_.vocabulary_size,
      .vocabulary_size = geometry_.vocabulary_size,
      .rule = memory_.rule,
      .counts = memory_.counts,
      .token = memory_.drawn_token,
  });
  return operations;
}

Program& Sequence::window_program(int num_tokens) {
  std::unique_ptr<Program>& program = window_programs_.at(num_tokens);
  if (!program) {
    const Step step{num_tokens, Phase::kDecode, input_at(InputLayout::kFirstPosition)};
    program = backend_.compile(step, finish_with_draw(pass_through_layers(num_tokens), step, 0));
  }
  return *program;
}

std::span<const std::byte> Sequence::append(std::span<const int32_t> tokens, Phase phase) {
  pages_.reserve(tokens_.size() + tokens.size() + kMaxWindow);
  const InputLayout layout(geometry_, tokens.size());
  staging_.resize(std::max(staging_.size(), layout.size_bytes / sizeof(float)));
  const auto first_position = static_cast<int32_t>(tokens_.size());
  const auto last_position = static_cast<int32_t>(tokens_.size() + tokens.size() - 1);
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  last_step_ = {static_cast<int>(tokens.size()), phase, input_at(InputLayout::kFirstPosition)};
  is_intact_ = false;

  const std::span<std::byte> inputs = std::as_writable_bytes(std::span(staging_)).first(layout.size_bytes);
  std::memcpy(&inputs[InputLayout::kFirstPosition], &first_position, sizeof first_position);
  std::memcpy(&inputs[InputLayout::kLastPosition], &last_position, sizeof last_position);
  std::memcpy(&inputs[InputLayout::kTokens], tokens.data(), tokens.size_bytes());
  if (!geometry_.ngrams.heads.empty()) {
    float* embeddings = &staging_[layout.ngram_embeddings / sizeof(float)];
    model::read_ngram_embeddings(checkpoint_, tokens_, first_position, embeddings);
  }
  return inputs;
}

void Sequence::run(Program& program, std::span<const std::byte> inputs) {
  // The rows that the last step looked up in the file would, with a tied head, add up to a second resident copy.
  if (weights_.embedding->packed) checkpoint_.file().release_pages(weights_.embedding->source);
  backend_.write(memory_.inputs, inputs);
  program.run();
  is_intact_ = true;
}

}  // namespace basalt
