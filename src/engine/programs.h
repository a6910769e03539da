#pragma once

#include <deque>
#include <map>
#include <memory>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "basalt/engine.h"
#include "engine/shortlist.h"
#include "model/forward.h"

namespace basalt {

// What the programs of one sequence read and write, in the back end's memory.
struct SequenceMemory {
  static constexpr int kHeaderWords = 4;

  SequenceMemory(const model::Geometry& geometry, const model::PagePool& pool, int context, int max_tokens,
                 model::Allocator& allocator);

  int32_t* position() const { return inputs; }
  int32_t* tokens() const { return inputs + kHeaderWords; }

  model::State state;
  model::Activations activations;
  int32_t* inputs;  // The step's position and tokens, together so that they take one copy.
  float* ngram_embeddings;
  float* logits;
  SamplingRule* rule;
  int32_t* counts;
  uint8_t* is_last;
  Sample::Verdict* verdict;
  int32_t* followers;  // The token after each of a chunk's, for the MTP layer.
  float* guess_logits;
};

// The pieces of work that make up a sequence's steps. Each call starts one, on the inputs in the sequence's memory.
// Windows are compiled when they are first used, and kept.
class Programs {
 public:
  // The arguments outlive the programs.
  Programs(const model::Geometry& geometry, const model::Weights& weights, const SequenceMemory& memory,
           Backend& backend, int largest_chunk);

  // Where draws and guesses are posted. Each has kMaxTentative words.
  int32_t* drawn_mail() const { return reinterpret_cast<int32_t*>(mailbox_.get()); }
  int32_t* guess_mail() const { return drawn_mail() + kMaxTentative; }
  int num_compiled() const { return num_compiled_; }

  // Later programs reach no position from this one on. Within the indexer's budget, they need not select blocks.
  void set_end(size_t position) { is_near_ = std::cmp_less_equal(position, near_state_.pages.capacity()); }

  // All the layers, without the head.
  void read(int num_tokens, Phase phase);
  void compute_logits(int first_token, int num_tokens, Phase phase);
  // Gives the MTP layer the first tokens of what was read. That overwrites their residual.
  void brief_draft_layer(int num_tokens);
  // Ends a step whose first row of the residual is ready, as `close` does.
  void draw();

  // Fills the window's drafts with the MTP layer's guesses.
  void guess(int count);
  // The first layers of a window, which need nothing from the host.
  void open(int num_tokens);
  // The other layers, the draws, and the MTP layer's entries for the window. It leaves the next window's position and
  // first token.
  void close(int num_tokens);

  void set_shortlist(std::span<const TokenRange> ranges);

  // It spoils the state.
  std::vector<StageProfile> profile(int num_tokens, Phase phase, bool with_guess);

 private:
  enum class Kind : uint8_t { kLayers, kHead, kDraw, kGuesses, kOpening, kClosing, kBriefing };
  using Operations = std::vector<Operation>;

  model::ForwardPass start_pass() const {
    return {geometry_, weights_, is_near_ ? near_state_ : memory_.state, memory_.activations};
  }
  Step step_of(Kind kind, int size) const;
  Operations operations_of(Kind kind, int size) const;
  Operations layers() const;
  Operations head(int first_token) const;
  Operations chunk_briefing() const;
  Sample window_draws() const;
  void add_guess(model::ForwardPass& pass, int index) const;
  Program& window(Kind kind, int size);
  void brief_after_draws(int num_tokens);
  void run_prompt(int num_tokens, Operations operations);

  const model::Geometry& geometry_;
  const model::Weights& weights_;
  const SequenceMemory& memory_;
  Backend& backend_;
  Buffer mailbox_;
  size_t num_opening_layers_;
  model::State near_state_;  // With only the pages within that budget, or those of a short context.
  bool is_near_ = false;

  std::deque<Matrix> head_parts_;
  std::vector<Project::Target> shortlist_;
  std::map<std::tuple<Kind, int, bool>, std::unique_ptr<Program>> windows_;
  int num_compiled_ = 0;
};

}  // namespace basalt
