#include "engine/sequence.h"

#include <algorithm>

#include "base/fail.h"
#include "model/ngrams.h"

namespace basalt {
namespace {

constexpr size_t kTokensPerRelease = 16;

int max_step_size(SequenceLimits limits) { return std::max(limits.chunk, kMaxWindow); }

}  // namespace

Sequence::Sequence(const model::Checkpoint& checkpoint, const model::Weights& weights, Backend& backend,
                   model::PagePool& pool, SequenceLimits limits)
    : checkpoint_(checkpoint),
      geometry_(checkpoint.geometry()),
      weights_(weights),
      backend_(backend),
      allocator_(backend),
      memory_(geometry_, pool, limits.context, max_step_size(limits), allocator_),
      pages_(pool, backend, memory_.state.pages),
      programs_(geometry_, weights, memory_, backend, limits.chunk) {
  if (const gguf::Tensor* table = checkpoint.file().find(model::kNgramTableName)) {
    checkpoint.file().expect_random_reads(table->view);
  }
}

size_t Sequence::size_bytes(const model::Geometry& geometry, const Backend& backend, SequenceLimits limits) {
  model::Allocator counter;
  const model::PagePool pool(geometry, limits.context, limits.cache_type, backend, counter);
  const SequenceMemory memory(geometry, pool, limits.context, max_step_size(limits), counter);
  return counter.size_bytes();
}

void Sequence::keep_prefix_of(std::span<const int32_t> tokens) {
  tokens_.resize(size_);
  const auto first_difference = std::ranges::mismatch(tokens_, tokens).in1;
  const bool can_resume = first_difference == tokens_.end() || memory_.state.recurrent.empty();
  if (!is_intact_ || !can_resume) {
    clear();
    return;
  }
  tokens_.erase(first_difference, tokens_.end());
  size_ = tokens_.size();
  pages_.shrink(size_);
}

void Sequence::clear() {
  if (tokens_.empty()) return;
  is_intact_ = false;
  for (const std::span<float> part : memory_.state.recurrent) backend_.zero(part.data(), part.size_bytes());
  tokens_.clear();
  size_ = 0;
  pages_.shrink(0);
  is_intact_ = true;
}

void Sequence::start_reply(const SamplingRule& rule) {
  backend_.write(memory_.rule, std::as_bytes(std::span(&rule, 1)));
  backend_.zero(memory_.counts, geometry_.vocabulary_size * sizeof(int32_t));
}

void Sequence::set_last_tokens(std::span<const uint8_t> is_last) {
  backend_.write(memory_.is_last, std::as_bytes(is_last));
}

void Sequence::read(std::span<const int32_t> tokens, Phase phase) {
  make_room(size_ + tokens.size());
  is_intact_ = false;
  last_window_ = {static_cast<int>(tokens.size())};
  last_phase_ = phase;
  last_position_ = size_;
  tokens_.resize(size_);
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  size_ = tokens_.size();
  fetch_ngram_embeddings(last_position_);
  // The host has prepared this chunk while the device read the last. It gets no further ahead, so that a cancelled
  // prompt stops soon. An abandoned window has also posted its draws by now.
  backend_.wait();
  write_inputs(last_position_, tokens);
  send_ngram_embeddings(tokens.size());
  programs_.read(last_window_.num_tokens, phase);
  release_embedding_pages();
  is_intact_ = true;
}

void Sequence::compute_logits(int first_token, int num_tokens) {
  programs_.compute_logits(first_token, num_tokens, last_phase_);
}

void Sequence::brief_draft_layer(std::span<const int32_t> followers) {
  if (!geometry_.draft || followers.empty()) return;
  backend_.write(memory_.followers, std::as_bytes(followers));
  programs_.brief_draft_layer(static_cast<int>(followers.size()));
}

// The last token read becomes a window of its own.
void Sequence::draw() {
  if (const size_t row = last_window_.num_tokens - 1; row > 0) {
    float* residual = memory_.activations.residual;
    const size_t width = geometry_.residual_width();
    backend_.copy(residual, residual + row * width, width * sizeof(float));
    write_inputs(size_ - 1, {});
  }
  num_awaited_ = 1;
  *programs_.drawn_mail() = Backend::kNoMail;
  programs_.draw();
  opened_ = {};
}

void Sequence::open(int num_guesses) {
  opened_ = {1 + num_guesses, num_guesses > 0};
  drafts_.clear();
  is_intact_ = false;
  if (num_guesses > 0) {
    std::fill_n(programs_.guess_mail(), num_guesses, Backend::kNoMail);
    programs_.guess(num_guesses);
  }
  programs_.open(opened_.num_tokens);
  is_intact_ = true;
}

void Sequence::open(std::span<const int32_t> drafts) {
  collect_guesses();  // Or they could be taken for later ones.
  opened_ = {1 + static_cast<int>(drafts.size())};
  drafts_.assign(drafts.begin(), drafts.end());
  is_intact_ = false;
  backend_.write(memory_.tokens() + 1, std::as_bytes(drafts));
  programs_.open(opened_.num_tokens);
  is_intact_ = true;
}

void Sequence::close() {
  make_room(size_);
  is_intact_ = false;
  if (memory_.ngram_embeddings != nullptr) {
    collect_guesses();
    tokens_.insert(tokens_.end(), drafts_.begin(), drafts_.end());
    fetch_ngram_embeddings(size_);
    tokens_.resize(size_ + 1);
    send_ngram_embeddings(opened_.num_tokens);
  }
  last_window_ = std::exchange(opened_, {});
  last_phase_ = Phase::kDecode;
  last_position_ = size_;
  num_awaited_ = last_window_.num_tokens;
  std::fill_n(programs_.drawn_mail(), num_awaited_, Backend::kNoMail);
  programs_.close(num_awaited_);
  release_embedding_pages();
  is_intact_ = true;
}

std::span<const int32_t> Sequence::await_draws() {
  const size_t first = tokens_.size();
  is_intact_ = false;
  for (int i = 0; i < num_awaited_; ++i) {
    const int32_t token = backend_.await_mail(programs_.drawn_mail() + i);
    if (token != Sample::kUnreached) tokens_.push_back(token);
  }
  size_ = tokens_.size() - 1;
  is_intact_ = tokens_.back() != Sample::kNotFinite;
  return std::span(tokens_).subspan(first);
}

void Sequence::take_back(size_t num_tokens) {
  size_ -= num_tokens;
  tokens_.resize(size_ + 1);
}

void Sequence::copy_logits(std::span<float> rows) { backend_.read(memory_.logits, std::as_writable_bytes(rows)); }

void Sequence::copy_guess_logits(std::span<float> row) {
  backend_.read(memory_.guess_logits, std::as_writable_bytes(row));
}

std::vector<StageProfile> Sequence::profile_last_step() {
  if (tokens_.empty()) fail("the sequence is empty, so there is no step to profile");
  is_intact_ = false;
  write_inputs(last_position_, {});
  std::vector<StageProfile> stages = programs_.profile(last_window_.num_tokens, last_phase_, last_window_.has_guesses);
  clear();
  return stages;
}

// For a window, and for the one that is opened after it.
void Sequence::make_room(size_t position) {
  const size_t end = std::min<size_t>(position + size_t{2} * kMaxTentative, memory_.state.pages.capacity());
  pages_.reserve(end);
  programs_.set_end(end);
}

void Sequence::write_inputs(size_t position, std::span<const int32_t> tokens) {
  std::vector<int32_t> inputs(SequenceMemory::kHeaderWords + tokens.size(), static_cast<int32_t>(position));
  std::ranges::copy(tokens, inputs.begin() + SequenceMemory::kHeaderWords);
  backend_.write(memory_.inputs, std::as_bytes(std::span(inputs)));
}

void Sequence::fetch_ngram_embeddings(size_t first) {
  if (memory_.ngram_embeddings == nullptr) return;
  ngram_embeddings_.resize(std::max(ngram_embeddings_.size(), (tokens_.size() - first) * geometry_.ngrams.width()));
  model::read_ngram_embeddings(checkpoint_, tokens_, first, ngram_embeddings_.data());
}

void Sequence::send_ngram_embeddings(size_t num_tokens) {
  if (memory_.ngram_embeddings == nullptr) return;
  const std::span rows(ngram_embeddings_.data(), num_tokens * geometry_.ngrams.width());
  backend_.write(memory_.ngram_embeddings, std::as_bytes(rows));
}

// A guess from logits that are not finite stands for token 0.
void Sequence::collect_guesses() {
  if (!opened_.has_guesses || memory_.ngram_embeddings == nullptr) return;
  for (int i = 0; i + 1 < opened_.num_tokens; ++i) {
    drafts_.push_back(std::max(backend_.await_mail(programs_.guess_mail() + i), 0));
  }
}

// The rows that are looked up in the file would, with a tied head, add up to a second resident copy.
void Sequence::release_embedding_pages() {
  num_unreleased_ += last_window_.num_tokens;
  if (num_unreleased_ < kTokensPerRelease || !weights_.embedding->packed) return;
  num_unreleased_ = 0;
  checkpoint_.file().release_pages(weights_.embedding->source);
}

}  // namespace basalt
