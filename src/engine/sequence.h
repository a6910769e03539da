#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "basalt/engine.h"
#include "model/checkpoint.h"
#include "model/forward.h"

namespace basalt {

struct SequenceLimits {
  int context = 0;
  int chunk = 0;  // The most tokens in one step of a prompt.
  Type cache_type = Type::kF16;
};

// The tokens that a model has read, its state after them, and the programs that read more. The caller keeps to the
// limits and to the vocabulary.
class Sequence {
 public:
  // The first four outlive the sequence.
  Sequence(const model::Checkpoint& checkpoint, const model::Weights& weights, Backend& backend, model::PagePool& pool,
           SequenceLimits limits);

  // What one takes of the back end's memory, with a pool that it can fill.
  static size_t size_bytes(const model::Geometry& geometry, const Backend& backend, SequenceLimits limits);

  size_t size() const { return tokens_.size(); }

  // Keeps as much of what the sequence shares with the start of `tokens` as the state allows, perhaps nothing.
  void keep_prefix_of(std::span<const int32_t> tokens);
  void clear();

  // Sets the rule of later draws, and forgets the tokens that its penalties count.
  void start_reply(const SamplingRule& rule);

  // Reads up to kMaxWindow tokens, computes the logits of each, and draws the next token.
  void decode(std::span<const int32_t> tokens);
  // Reads a chunk of a prompt, and computes no logits. Either of the next two may follow.
  void read(std::span<const int32_t> tokens);
  // Draws the token that follows the chunk.
  void draw_after_chunk();
  // Computes the logits of up to kMaxWindow tokens of the chunk.
  void compute_chunk_logits(int first_token, int num_tokens);

  // These wait for the results of the calls above. The token may be Sample::kNotFinite.
  int32_t drawn_token();
  void copy_logits(std::span<float> rows);

  // Clears the sequence too. Throws if it is empty.
  std::vector<StageProfile> profile_last_step();

 private:
  // In the back end's memory.
  struct Memory {
    Memory(const model::Geometry& geometry, const model::PagePool& pool, SequenceLimits limits,
           model::Allocator& allocator);

    model::State state;
    model::Activations activations;
    std::byte* inputs;
    float* logits;
    SamplingRule* rule;
    int32_t* counts;
    int32_t* drawn_token;
  };

  model::ForwardPass start_pass() const { return {geometry_, weights_, memory_.state, memory_.activations}; }
  model::ForwardPass pass_through_layers(int num_tokens) const;
  const int32_t* input_at(size_t offset) const { return reinterpret_cast<const int32_t*>(memory_.inputs + offset); }
  std::unique_ptr<Program> compile_chunk(int num_tokens);
  std::vector<Operation> finish_with_draw(model::ForwardPass pass, const Step& step, int first_token) const;
  Program& window_program(int num_tokens);
  // Returns the inputs of the step that must follow.
  std::span<const std::byte> append(std::span<const int32_t> tokens, Phase phase);
  void run(Program& program, std::span<const std::byte> inputs);

  const model::Checkpoint& checkpoint_;
  const model::Geometry& geometry_;
  const model::Weights& weights_;
  Backend& backend_;
  model::Allocator allocator_;
  Memory memory_;
  model::PageTable pages_;

  std::vector<int32_t> tokens_;
  Step last_step_;
  bool is_intact_ = true;       // False if a step failed half way.
  std::vector<float> staging_;  // The host's copy of the inputs.
  std::array<std::unique_ptr<Program>, kMaxWindow + 1> window_programs_;
  // They are kept until the next of their kind, since the back end may still be running them.
  std::unique_ptr<Program> chunk_program_;
  std::unique_ptr<Program> head_program_;
};

}  // namespace basalt
