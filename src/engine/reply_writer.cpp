#include "engine/reply_writer.h"

#include <algorithm>

#include "base/fail.h"
#include "text/utf8.h"

namespace basalt {
namespace {

constexpr size_t kMaxStopStrings = 64;
constexpr size_t kMaxStopBytes = 1024;
constexpr int32_t kNoToken = -1;

}  // namespace

ReplyWriter::ReplyWriter(const Tokenizer* tokenizer, const GenerateOptions& options, Reply& reply)
    : tokenizer_(tokenizer), options_(options), reply_(reply) {
  if (tokenizer != nullptr) decoder_.emplace(*tokenizer);
  if (options.stop_strings.size() > kMaxStopStrings) {
    fail("there are {} stop strings, and the limit is {}", options.stop_strings.size(), kMaxStopStrings);
  }
  for (const std::string& stop : options.stop_strings) {
    if (tokenizer == nullptr) fail("stop strings need a model with a tokenizer");
    if (stop.empty() || stop.size() > kMaxStopBytes || valid_prefix_size(stop) != stop.size()) {
      fail("a stop string must be 1 to {} bytes of UTF-8", kMaxStopBytes);
    }
  }
}

std::optional<FinishReason> ReplyWriter::push(int32_t token) {
  if (options_.max_tokens == 0) return FinishReason::kMaxTokens;
  if (!options_.ignore_stop && is_spelled(token) && tokenizer_->is_stop(token)) return FinishReason::kStop;
  reply_.tokens.push_back(token);
  if (add_text(token, decoder_ && is_spelled(token) ? decoder_->push(token) : std::string())) {
    decoder_.reset();
    return FinishReason::kStop;
  }
  if (options_.max_tokens == std::ssize(reply_.tokens)) return FinishReason::kMaxTokens;
  return std::nullopt;
}

void ReplyWriter::flush() {
  for (const auto& [token, text] : unsent_) options_.on_token(token, text);
  unsent_.clear();
}

void ReplyWriter::finish() {
  if (decoder_) held_ += decoder_->finish();
  if (!held_.empty()) release(kNoToken, held_.size());
  flush();
}

bool ReplyWriter::add_text(int32_t token, const std::string& text) {
  held_ += text;
  size_t end = std::string::npos;
  for (const std::string& stop : options_.stop_strings) end = std::min(end, held_.find(stop));
  if (end == std::string::npos) {
    release(token, held_.size() - undecided_size());
    return false;
  }
  held_.resize(end);
  release(token, end);
  return true;
}

size_t ReplyWriter::undecided_size() const {
  std::string_view tail = held_;
  const auto starts_stop = [&](const std::string& stop) { return stop.starts_with(tail); };
  while (!tail.empty() && std::ranges::none_of(options_.stop_strings, starts_stop)) tail.remove_prefix(1);
  return tail.size();
}

void ReplyWriter::release(int32_t token, size_t size) {
  reply_.text.append(held_, 0, size);
  if (options_.on_token) unsent_.emplace_back(token, held_.substr(0, size));
  held_.erase(0, size);
}

}  // namespace basalt
