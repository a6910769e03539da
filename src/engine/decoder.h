#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "engine/draft_policy.h"
#include "engine/lookup.h"
#include "engine/reply_writer.h"
#include "engine/sequence.h"

namespace basalt {

// The loop of decoding. Every step verifies some drafts, perhaps none, and gives the tokens that decoding them one at a
// time would. What it learns of acceptance and cost lasts from reply to reply.
class Decoder {
 public:
  // With `runs_ahead`, each window is opened before the last one's draws are known. Then a device that works apart
  // from the host never waits for it, but an opening is wasted when the host turns out to have better drafts.
  Decoder(Sequence& sequence, const model::Checkpoint& checkpoint, int context, bool runs_ahead);

  // The sequence has read the prompt and awaited the first token. Counts the steps and the drafts in `reply`.
  FinishReason write_reply(const GenerateOptions& options, ReplyWriter& writer, Reply& reply);

 private:
  class Run;

  Sequence& sequence_;
  const model::Geometry& geometry_;
  int context_;
  bool runs_ahead_;
  DraftPolicy policy_;
  Shortlist shortlist_;
};

// Throws, naming the setting that is out of range.
void check_drafting(const Drafting& drafting);

// Throws for the first that is outside the vocabulary, calling it by `noun`.
void check_tokens(std::span<const int32_t> tokens, int vocabulary_size, std::string_view noun);

// For Sample::kNotFinite.
[[noreturn]] void fail_on_logits(size_t position);

}  // namespace basalt
