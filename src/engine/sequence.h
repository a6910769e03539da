#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/programs.h"
#include "model/checkpoint.h"

namespace basalt {

struct SequenceLimits {
  int context = 0;
  int chunk = 0;  // The most tokens in one step of a prompt.
  Type cache_type = Type::kF16;
};

// The tokens that a model has read, and its state after them. The caller keeps to the limits and to the vocabulary.
//
// A reply starts with `read` and `draw`. Each later step is a window of the last token drawn and any drafts: `open`,
// `close`, `await_draws`. The device carries the position and the token from one window to the next, so a window can be
// opened as soon as the one before is closed. Until it is awaited, a window has changed nothing and may be abandoned.
class Sequence {
 public:
  // The first four outlive the sequence.
  Sequence(const model::Checkpoint& checkpoint, const model::Weights& weights, Backend& backend, model::PagePool& pool,
           SequenceLimits limits);

  // What one takes of the back end's memory, with a pool that it can fill.
  static size_t size_bytes(const model::Geometry& geometry, const Backend& backend, SequenceLimits limits);

  size_t size() const { return size_; }
  // Those that have been read, and then the last one drawn.
  std::span<const int32_t> tokens() const { return tokens_; }
  int num_compiled() const { return programs_.num_compiled(); }

  // Keeps as much of what the sequence shares with the start of `tokens` as the state allows, perhaps nothing.
  void keep_prefix_of(std::span<const int32_t> tokens);
  void clear();

  // Sets the rule of later draws, and forgets the tokens that its penalties count.
  void start_reply(const SamplingRule& rule);
  // For each token of the vocabulary, whether a window's draws end with it. A reply that stops there leaves it unread.
  void set_last_tokens(std::span<const uint8_t> is_last);
  void set_shortlist(std::span<const TokenRange> ranges) { programs_.set_shortlist(ranges); }

  // Reads a chunk of a prompt, or a window, and computes no logits. One of the next two may follow.
  void read(std::span<const int32_t> tokens, Phase phase);
  // Of up to kMaxWindow of those tokens; in a window, from the first.
  void compute_logits(int first_token, int num_tokens);
  // Gives the MTP layer, if there is one, the token after each of those. `draw` gives it the last of a prompt.
  void brief_draft_layer(std::span<const int32_t> followers);
  void draw();

  // With the MTP layer's guesses. It may directly follow `draw` or `close`, and only once.
  void open(int num_guesses);
  // With the host's drafts, in place of any open window. The last draws must have been awaited, here and in `close`.
  void open(std::span<const int32_t> drafts);
  void close();
  // The drafts that were right, and one more token, which may be Sample::kNotFinite.
  std::span<const int32_t> await_draws();
  // Unreads some of the drafts just accepted. No window may have been opened since.
  void take_back(size_t num_tokens);

  // They wait for the results of `compute_logits`, and of the last guess.
  void copy_logits(std::span<float> rows);
  void copy_guess_logits(std::span<float> row);

  // Clears the sequence too. Throws if it is empty.
  std::vector<StageProfile> profile_last_step();

 private:
  struct Window {
    int num_tokens = 0;
    bool has_guesses = false;
  };

  void make_room(size_t position);
  void write_inputs(size_t position, std::span<const int32_t> tokens);
  void fetch_ngram_embeddings(size_t first);
  void send_ngram_embeddings(size_t num_tokens);
  void collect_guesses();
  void release_embedding_pages();

  const model::Checkpoint& checkpoint_;
  const model::Geometry& geometry_;
  const model::Weights& weights_;
  Backend& backend_;
  model::Allocator allocator_;
  SequenceMemory memory_;
  model::PageTable pages_;
  Programs programs_;

  std::vector<int32_t> tokens_;
  size_t size_ = 0;
  bool is_intact_ = true;  // False if a step failed half way.

  Window opened_;
  std::vector<int32_t> drafts_;  // Of that window. Guesses come to the host only for their rows of the n-gram table.
  int num_awaited_ = 0;
  Window last_window_;
  Phase last_phase_ = Phase::kDecode;
  size_t last_position_ = 0;

  std::vector<float> ngram_embeddings_;
  size_t num_unreleased_ = 0;
};

}  // namespace basalt
