#include "engine/programs.h"

#include <algorithm>

#include "engine/profile.h"

namespace basalt {
namespace {

// They keep a GPU busy while the host reads the last draws and starts the rest of the step.
constexpr ptrdiff_t kOpeningLayers = 2;
constexpr int kNearPositions = 2048;  // Without an indexer. Back ends plan otherwise for so short a context.
constexpr float kUnlistedLogit = -1e9F;

size_t count_opening_layers(const model::Geometry& geometry) {
  const auto needs_host = std::ranges::find_if(geometry.layers, &model::LayerGeometry::adds_ngrams);
  return std::min(kOpeningLayers, needs_host - geometry.layers.begin());
}

}  // namespace

SequenceMemory::SequenceMemory(const model::Geometry& geometry, const model::PagePool& pool, int context,
                               int max_tokens, model::Allocator& allocator)
    : state(geometry, context, pool, allocator),
      activations(geometry, max_tokens, allocator),
      inputs(allocator.take<int32_t>(kHeaderWords + max_tokens)),
      ngram_embeddings(allocator.take<float>(static_cast<size_t>(max_tokens) * geometry.ngrams.width())),
      logits(allocator.take<float>(static_cast<size_t>(kMaxWindow) * geometry.vocabulary_size)),
      rule(allocator.take<SamplingRule>(1)),
      counts(allocator.take<int32_t>(geometry.vocabulary_size)),
      is_last(allocator.take<uint8_t>(geometry.vocabulary_size)),
      verdict(allocator.take<Sample::Verdict>(1)),
      followers(allocator.take<int32_t>(geometry.draft ? max_tokens : 0)),
      guess_logits(allocator.take<float>(geometry.draft ? geometry.vocabulary_size : 0)) {}

Programs::Programs(const model::Geometry& geometry, const model::Weights& weights, const SequenceMemory& memory,
                   Backend& backend, int largest_chunk)
    : geometry_(geometry),
      weights_(weights),
      memory_(memory),
      backend_(backend),
      mailbox_(backend.allocate_mailbox(sizeof(int32_t) * 2 * kMaxTentative)),
      num_opening_layers_(count_opening_layers(geometry)),
      near_state_(memory.state) {
  const int near_end = geometry.indexer_budget > 0 ? geometry.indexer_budget : kNearPositions;
  near_state_.pages.count = std::min(near_state_.pages.count, near_end / kPageSize);
  // The largest steps make the back end reserve its scratch memory now, not in the middle of a request.
  const Step chunk{largest_chunk, Phase::kPrompt, memory.position()};
  backend.compile(chunk, layers());
  if (geometry.draft) {
    backend.compile(chunk, chunk_briefing());
    set_shortlist({{{0, geometry.vocabulary_size}}});
  }
  set_end(kMaxWindow);
  for (const Kind kind : {Kind::kDraw, Kind::kOpening, Kind::kClosing}) window(kind, 1);
}

void Programs::read(int num_tokens, Phase phase) {
  if (phase == Phase::kDecode) {
    window(Kind::kLayers, num_tokens).run();
  } else {
    run_prompt(num_tokens, layers());
  }
}

void Programs::compute_logits(int first_token, int num_tokens, Phase phase) {
  if (phase == Phase::kDecode) {
    window(Kind::kHead, num_tokens).run();
  } else {
    run_prompt(num_tokens, head(first_token));
  }
}

void Programs::brief_draft_layer(int num_tokens) { run_prompt(num_tokens, chunk_briefing()); }

void Programs::draw() {
  window(Kind::kDraw, 1).run();
  brief_after_draws(1);
}

void Programs::guess(int count) { window(Kind::kGuesses, count).run(); }

void Programs::open(int num_tokens) { window(Kind::kOpening, num_tokens).run(); }

void Programs::close(int num_tokens) {
  window(Kind::kClosing, num_tokens).run();
  brief_after_draws(num_tokens);
}

void Programs::set_shortlist(std::span<const TokenRange> ranges) {
  std::erase_if(windows_, [](const auto& entry) { return std::get<Kind>(entry.first) == Kind::kGuesses; });
  head_parts_.clear();
  shortlist_.clear();
  for (const auto& [first, count] : ranges) {
    const Matrix& part = head_parts_.emplace_back(backend_.rows_of(*weights_.draft.head, first, count));
    shortlist_.push_back({&part, {memory_.guess_logits + first}});
  }
  const std::vector<float> unlisted(geometry_.vocabulary_size, kUnlistedLogit);
  backend_.write(memory_.guess_logits, std::as_bytes(std::span(unlisted)));
}

// The stages repeat, so their draws must not move the position.
std::vector<StageProfile> Programs::profile(int num_tokens, Phase phase, bool with_guess) {
  const auto stages_of = [&](const Step& step, Operations operations) {
    if (auto* sample = std::get_if<Sample>(&operations.back())) sample->next_position = memory_.inputs + 1;
    return basalt::profile(backend_, step, operations);
  };
  Operations operations = layers();
  if (phase == Phase::kDecode)
    std::ranges::copy(operations_of(Kind::kDraw, num_tokens), std::back_inserter(operations));
  std::vector<StageProfile> stages = stages_of({num_tokens, phase, memory_.position()}, operations);
  if (!with_guess) return stages;
  for (StageProfile& stage : stages_of(step_of(Kind::kGuesses, 1), operations_of(Kind::kGuesses, 1))) {
    stage.name.insert(0, "one draft: ");
    stages.push_back(stage);
  }
  return stages;
}

Step Programs::step_of(Kind kind, int size) const {
  if (kind == Kind::kGuesses) return {1, Phase::kDecode, &memory_.verdict->last_position};
  return {size, Phase::kDecode, kind == Kind::kBriefing ? &memory_.verdict->first_position : memory_.position()};
}

Programs::Operations Programs::operations_of(Kind kind, int size) const {
  model::ForwardPass pass = start_pass();
  switch (kind) {
    case Kind::kLayers:
      return layers();
    case Kind::kOpening:
      pass.embed(memory_.tokens());
      pass.run_layers(0, num_opening_layers_, nullptr);
      break;
    case Kind::kClosing:
      pass.run_layers(num_opening_layers_, geometry_.layers.size(), memory_.ngram_embeddings);
      [[fallthrough]];
    case Kind::kDraw:
      pass.run_head(0, {memory_.logits});
      pass.add(window_draws());
      break;
    case Kind::kHead:
      return head(0);
    case Kind::kBriefing:
      pass.brief_draft_layer(memory_.verdict->followers.data(), memory_.activations.draft_residual);
      break;
    case Kind::kGuesses:
      for (int i = 0; i < size; ++i) add_guess(pass, i);
      break;
  }
  return pass.finish();
}

Programs::Operations Programs::layers() const {
  model::ForwardPass pass = start_pass();
  pass.embed(memory_.tokens());
  pass.run_layers(0, geometry_.layers.size(), memory_.ngram_embeddings);
  return pass.finish();
}

Programs::Operations Programs::head(int first_token) const {
  model::ForwardPass pass = start_pass();
  pass.run_head(first_token, {memory_.logits});
  return pass.finish();
}

Programs::Operations Programs::chunk_briefing() const {
  model::ForwardPass pass = start_pass();
  pass.brief_draft_layer(memory_.followers, memory_.activations.residual);
  return pass.finish();
}

Sample Programs::window_draws() const {
  return {
      .logits = memory_.logits,
      .vocabulary_size = geometry_.vocabulary_size,
      .rule = memory_.rule,
      .counts = memory_.counts,
      .drafts = memory_.tokens() + 1,
      .is_last = memory_.is_last,
      .drawn = drawn_mail(),
      .next_token = memory_.tokens(),
      .next_position = memory_.position(),
      .verdict = memory_.verdict,
  };
}

// The first guess starts from the last token that was kept, and each later one from the guess before.
void Programs::add_guess(model::ForwardPass& pass, int index) const {
  pass.run_draft_layer(memory_.tokens() + index, index == 0 ? &memory_.verdict->last_index : nullptr);
  pass.run_draft_head(shortlist_);
  pass.add(Sample{
      .logits = memory_.guess_logits,
      .vocabulary_size = geometry_.vocabulary_size,
      .rule = memory_.rule,
      .counts = memory_.counts,
      .is_guess = true,
      .drawn = guess_mail() + index,
      .next_token = memory_.tokens() + index + 1,
      .next_position = &memory_.verdict->last_position,
  });
}

Program& Programs::window(Kind kind, int size) {
  std::unique_ptr<Program>& program = windows_[{kind, size, is_near_}];
  if (!program) {
    program = backend_.compile(step_of(kind, size), operations_of(kind, size));
    ++num_compiled_;
  }
  return *program;
}

void Programs::brief_after_draws(int num_tokens) {
  if (geometry_.draft) window(Kind::kBriefing, num_tokens).run();
}

void Programs::run_prompt(int num_tokens, Operations operations) {
  backend_.compile({num_tokens, Phase::kPrompt, memory_.position()}, std::move(operations))->run();
}

}  // namespace basalt
