#include "engine/decoder.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"
#include "base/timing.h"

namespace basalt {
namespace {

static_assert(Drafting::kMaxDrafts + 1 == kMaxTentative && Shortlist::kPageSize % Backend::kRowGranule == 0);

double head_share(const model::Checkpoint& checkpoint) {
  const std::string_view head = checkpoint.geometry().tied_head ? model::kEmbeddingName : model::kHeadName;
  return static_cast<double>(checkpoint.file().tensor(head).view.size_bytes()) /
         static_cast<double>(checkpoint.bytes_per_token());
}

}  // namespace

// The steps of one reply.
class Decoder::Run {
 public:
  Run(Decoder& decoder, const GenerateOptions& options, ReplyWriter& writer, Reply& reply)
      : decoder_(decoder),
        sequence_(decoder.sequence_),
        options_(options),
        drafting_(options.drafting),
        writer_(writer),
        reply_(reply),
        end_(std::min<int64_t>(decoder.context_,
                               static_cast<int64_t>(sequence_.size()) + options.max_tokens.value_or(INT32_MAX) - 1)) {}

  FinishReason run() {
    std::optional<FinishReason> reason = hand_over(sequence_.tokens().last(1));
    if (reason) return *reason;
    decoder_.shortlist_.observe(sequence_.tokens());
    if (drafting_.lookup && drafting_.max_drafts > 0 && !drafting_.predict) lookup_.emplace(sequence_.tokens());
    while (!reason) reason = step();
    return *reason;
  }

 private:
  // The caller's callback waits until a device that works on its own has a whole step to do.
  std::optional<FinishReason> step() {
    if (!decoder_.runs_ahead_ && !goes_on()) return FinishReason::kCancelled;
    const int num_compiled = sequence_.num_compiled();
    const DraftPlan plan = open();
    sequence_.close();
    if (decoder_.runs_ahead_ && !goes_on()) return FinishReason::kCancelled;
    if (may_open_after(plan)) opened_ = open_with_guesses(choose({}, room_after(1 + plan.count)));

    const std::span<const int32_t> drawn = sequence_.await_draws();
    const int num_accepted = static_cast<int>(drawn.size()) - 1;
    const double seconds = stopwatch_.lap_seconds();
    const bool is_timed = reply_.num_decode_steps > 0 && num_compiled == sequence_.num_compiled();
    decoder_.policy_.record(plan, num_accepted, is_timed ? std::optional(seconds) : std::nullopt);
    ++reply_.num_decode_steps;
    reply_.num_drafts += plan.count;
    reply_.num_accepted_drafts += num_accepted;

    const std::optional<FinishReason> reason = hand_over(drawn);
    if (reason) return reason;
    decoder_.shortlist_.observe(drawn);
    for (size_t i = 0; lookup_ && i < drawn.size(); ++i) lookup_->push(drawn[i]);
    return std::nullopt;
  }

  // Makes the open window the best one that can still be had.
  DraftPlan open() {
    const std::optional<DraftPlan> opened = std::exchange(opened_, std::nullopt);
    const int room = room_after(0);
    const Lookup::Drafts drafts = drafting_.predict ? predict(room) : lookup_ ? lookup_->draft(room) : Lookup::Drafts();
    const DraftPlan plan = choose(drafts, room);
    if (plan.source == DraftPlan::kLayer) return opened ? *opened : open_with_guesses(plan);
    sequence_.open(std::span(drafts.tokens).first(plan.count));
    return plan;
  }

  DraftPlan open_with_guesses(DraftPlan plan) {
    Shortlist& shortlist = decoder_.shortlist_;
    if (plan.count > 0 && shortlist.revise(decoder_.policy_.acceptance())) sequence_.set_shortlist(shortlist.ranges());
    sequence_.open(plan.count);
    return plan;
  }

  DraftPlan choose(const Lookup::Drafts& drafts, int room) const {
    const int max_guesses = decoder_.geometry_.draft ? room : 0;
    const bool takes_all = !drafting_.adaptive || drafting_.predict;
    if (takes_all && !drafts.tokens.empty()) return {DraftPlan::kHost, static_cast<int>(drafts.tokens.size())};
    if (!drafting_.adaptive) return {DraftPlan::kLayer, max_guesses};
    return decoder_.policy_.choose(drafts.chances, max_guesses);
  }

  Lookup::Drafts predict(int room) const {
    std::vector<int32_t> tokens = drafting_.predict(sequence_.tokens());
    tokens.resize(std::min<size_t>(tokens.size(), room));
    check_tokens(tokens, decoder_.geometry_.vocabulary_size, "predicted token");
    return {std::move(tokens), {}};
  }

  // The drafts that a window may have once so many more tokens are read. Negative if there may be no such window.
  int room_after(int num_tokens) const {
    const int64_t room = end_ - static_cast<int64_t>(sequence_.size()) - num_tokens - 1;
    return static_cast<int>(std::min<int64_t>(room, drafting_.max_drafts));
  }

  // Opening a window makes the draws before it final. That is safe for stop tokens, which the device knows, but not for
  // stop strings. And after drafts from the host, more are likely.
  bool may_open_after(DraftPlan plan) const {
    return decoder_.runs_ahead_ && plan.source == DraftPlan::kLayer && room_after(1 + plan.count) >= 0 &&
           (plan.count == 0 || options_.stop_strings.empty());
  }

  std::optional<FinishReason> hand_over(std::span<const int32_t> drawn) {
    for (size_t i = 0; i < drawn.size(); ++i) {
      if (drawn[i] == Sample::kNotFinite) {
        writer_.flush();
        fail_on_logits(sequence_.size() - 1);
      }
      if (const std::optional<FinishReason> reason = writer_.push(drawn[i])) {
        sequence_.take_back(drawn.size() - 1 - i);
        return reason;
      }
    }
    return std::cmp_equal(sequence_.size(), decoder_.context_) ? std::optional(FinishReason::kContextFull)
                                                               : std::nullopt;
  }

  bool goes_on() {
    writer_.flush();
    return options_.cancel == nullptr || !options_.cancel->load();
  }

  Decoder& decoder_;
  Sequence& sequence_;
  const GenerateOptions& options_;
  const Drafting& drafting_;
  ReplyWriter& writer_;
  Reply& reply_;
  int64_t end_;  // The most tokens that the sequence will have read.
  std::optional<Lookup> lookup_;
  std::optional<DraftPlan> opened_;
  Stopwatch stopwatch_;
};

Decoder::Decoder(Sequence& sequence, const model::Checkpoint& checkpoint, int context, bool runs_ahead)
    : sequence_(sequence),
      geometry_(checkpoint.geometry()),
      context_(context),
      runs_ahead_(runs_ahead),
      shortlist_(geometry_.vocabulary_size, head_share(checkpoint)) {
  if (geometry_.draft) sequence.set_shortlist(shortlist_.ranges());
}

FinishReason Decoder::write_reply(const GenerateOptions& options, ReplyWriter& writer, Reply& reply) {
  return Run(*this, options, writer, reply).run();
}

void check_drafting(const Drafting& drafting) {
  if (drafting.max_drafts < 0 || drafting.max_drafts > Drafting::kMaxDrafts) {
    fail("the number of drafts is {}, but must be 0 to {}", drafting.max_drafts, Drafting::kMaxDrafts);
  }
}

void check_tokens(std::span<const int32_t> tokens, int vocabulary_size, std::string_view noun) {
  for (const int32_t token : tokens) {
    if (token < 0 || token >= vocabulary_size) {
      fail("the {} id {} is outside the model's vocabulary of {}", noun, token, vocabulary_size);
    }
  }
}

void fail_on_logits(size_t position) {
  fail("the logits at position {} are NaN or infinite; the model's weights may be damaged", position);
}

}  // namespace basalt
