#include <unistd.h>

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "hub/import/config.h"
#include "hub/strings.h"
#include "text/pre_tokenizer.h"

namespace basalt::hub {
namespace {

constexpr int64_t kMaxTokens = 1 << 21;
constexpr size_t kMaxListedTokens = 256;

enum TokenType : uint8_t { kNormal = 1, kControl = 3, kUserDefined = 4, kUnused = 5 };

// GGUF has only a name for the way that text is cut into words. These are the steps that each name stands for.
struct Splitting {
  std::string_view name;
  std::string_view steps;
};

constexpr std::array<Splitting, 5> kSplittings = {{
    {"qwen35", R"(Isolated (?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N})"
               R"(| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+; bytes; )"},
    {"qwen2", R"(Isolated (?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
              R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+; bytes; )"},
    {"llama-bpe", R"(Isolated (?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3})"
                  R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+; bytes; )"},
    {"smollm", "single digits; words and bytes; "},
    {"gpt-2", "words and bytes; "},
}};

std::string describe_step(const Json& step) {
  const std::string_view type = step["type"].string("none");
  if (type == "Sequence") {
    std::string steps;
    for (const Json& inner : step["pretokenizers"].children()) steps += describe_step(inner);
    return steps;
  }
  if (type == "Split") return str("{} {}; ", step["behavior"].string(), step["pattern"]["Regex"].string(""));
  if (type == "Digits" && step["individual_digits"].flag(false)) return "single digits; ";
  if (type == "ByteLevel" && !step["add_prefix_space"].flag(true)) {
    return step["use_regex"].flag(true) ? "words and bytes; " : "bytes; ";
  }
  return str("{}; ", type);
}

std::string_view find_family(const Json& tokenizer) {
  const Json model = tokenizer["model"];
  if (model["type"].string("BPE") != "BPE") model["type"].reject("only byte-level BPE is supported");
  if (model["byte_fallback"].flag(false)) model["byte_fallback"].reject("SentencePiece tokenizers are not supported");
  const std::string steps = describe_step(tokenizer["pre_tokenizer"]);
  for (const Splitting& splitting : kSplittings) {
    if (splitting.steps != steps) continue;
    const Json normalizer = tokenizer["normalizer"];
    if (normalizer && !(normalizer["type"].string() == "NFC" && tokenizer_family(splitting.name).normalizes)) {
      normalizer["type"].reject("that normalizer is not supported");
    }
    return splitting.name;
  }
  tokenizer["pre_tokenizer"].reject(str("its steps are not supported: {}", gguf::quote(steps)));
}

// One token for each row of the embedding, which may have more rows than the tokenizer has tokens.
class Vocabulary {
 public:
  Vocabulary(const Json& size, const Json& tokenizer, const Json& settings) : size_(size) {
    if (size.natural() > kMaxTokens) size.reject("that is too large");
    tokens_.resize(size.natural());
    types_.resize(tokens_.size(), kUnused);
    for (const Json& entry : tokenizer["model"]["vocab"].children()) put(entry.natural(), entry.key(), kNormal);
    for (const Json& token : tokenizer["added_tokens"].children()) put_added(token["id"].natural(), token);
    for (const Json& token : settings["added_tokens_decoder"].children()) {
      put_added(Json::parse(token.key(), "an id in tokenizer_config.json").natural(), token);
    }
    for (size_t id = 0; id < tokens_.size(); ++id) {
      if (types_[id] == kUnused) tokens_[id] = str("[PAD{}]", id);
    }
  }

  void store(gguf::Metadata& metadata) const {
    metadata.set("tokenizer.ggml.tokens", tokens_);
    metadata.set("tokenizer.ggml.token_type", types_);
  }

  // Appends the new ones among the tokens that a setting gives: by spelling or by id, one or a list.
  void find(const Json& setting, std::vector<uint32_t>& ids) const {
    if (!setting) return;
    const std::vector<Json> tokens = setting.is_list() ? setting.children() : std::vector{setting};
    if (tokens.size() > kMaxListedTokens) setting.reject("it lists too many tokens");
    for (const Json& token : tokens) {
      const int64_t id = find(token["content"].otherwise(token));
      if (std::ranges::find(ids, id) == ids.end() && id >= 0) ids.push_back(id);
    }
  }

 private:
  // Negative for a token outside the vocabulary, which is how some files say that there is none.
  int64_t find(const Json& token) const {
    if (!token.is_string()) return token.real() >= 0 && token.natural() < std::ssize(tokens_) ? token.natural() : -1;
    const auto found = std::ranges::find(tokens_, token.string());
    return found == tokens_.end() ? -1 : found - tokens_.begin();
  }

  void put(int64_t id, std::string_view spelling, TokenType type) {
    if (id >= std::ssize(tokens_)) size_.reject(str("the tokenizer has a token with the id {}", id));
    tokens_[id] = spelling;
    types_[id] = type;
  }

  // As llama.cpp does, this takes all tokens that look like <|this|> for control tokens.
  void put_added(int64_t id, const Json& token) {
    const std::string_view spelling = token["content"].string();
    const bool is_control = token["special"].flag(false) || (spelling.starts_with("<|") && spelling.ends_with("|>"));
    put(id, spelling, is_control ? kControl : kUserDefined);
  }

  Json size_;
  std::vector<std::string> tokens_;
  std::vector<int32_t> types_;
};

std::vector<std::string> read_merges(const Json& tokenizer) {
  std::vector<std::string> merges;
  for (const Json& merge : tokenizer["model"]["merges"].children()) {
    if (merge.is_string()) {
      merges.emplace_back(merge.string());
    } else {
      const std::vector<Json> pair = merge.children();
      if (pair.size() != 2) merge.reject("each merge should be a pair");
      merges.push_back(str("{} {}", pair[0].string(), pair[1].string()));
    }
  }
  return merges;
}

bool adds_bos(const Json& processor) {
  const std::vector<Json> steps = processor["processors"].children();
  const std::vector<Json> pieces = processor["single"].children();
  return std::ranges::any_of(steps, adds_bos) || (!pieces.empty() && pieces.front()["SpecialToken"]);
}

std::string read_chat_template(const std::filesystem::path& folder, const Json& settings) {
  const std::string own_file = folder / "chat_template.jinja";
  if (access(own_file.c_str(), F_OK) == 0) return read_text_file(own_file);
  const Json given =
      settings["chat_template"].otherwise(Json::read_if_present(folder / "chat_template.json")["chat_template"]);
  if (given.is_string()) return std::string(given.string());
  for (const Json& variant : given.children()) {
    if (variant["name"].string() == "default") return std::string(variant["template"].string());
  }
  return {};
}

void add_sampling(const Json& generation, gguf::Metadata& metadata) {
  for (const auto& [key, setting] : {std::pair{"temp", "temperature"},
                                     {"top_p", "top_p"},
                                     {"min_p", "min_p"},
                                     {"penalty_repeat", "repetition_penalty"}}) {
    if (generation[setting])
      metadata.set(str("general.sampling.{}", key), static_cast<float>(generation[setting].real()));
  }
  if (const Json top_k = generation["top_k"]) {  // Some files switch it off with -1.
    metadata.set("general.sampling.top_k", static_cast<int32_t>(std::clamp<double>(top_k.real(), 0, kMaxTokens)));
  }
}

}  // namespace

void add_tokenizer(const std::filesystem::path& folder, const Config& config, gguf::Metadata& metadata) {
  const Json tokenizer = Json::read(folder / "tokenizer.json");
  const Json settings = Json::read_if_present(folder / "tokenizer_config.json");
  const Json generation = Json::read_if_present(folder / "generation_config.json");
  metadata.set("tokenizer.ggml.model", "gpt2");
  metadata.set("tokenizer.ggml.pre", find_family(tokenizer));
  const Vocabulary vocabulary(config["vocab_size"], tokenizer, settings);
  vocabulary.store(metadata);
  metadata.set("tokenizer.ggml.merges", read_merges(tokenizer));
  metadata.set("tokenizer.ggml.add_bos_token", adds_bos(tokenizer["post_processor"]));

  // GGUF has room for three tokens that end a reply.
  const auto add_special = [&](const std::string& setting, std::initializer_list<std::string_view> roles) {
    std::vector<uint32_t> ids;
    for (const Json& source : {settings[setting], generation[setting + "_id"], config[setting + "_id"]}) {
      vocabulary.find(source, ids);
    }
    for (size_t i = 0; i < std::min(ids.size(), roles.size()); ++i) {
      metadata.set(str("tokenizer.ggml.{}_token_id", std::data(roles)[i]), ids[i]);
    }
  };
  add_special("bos_token", {"bos"});
  add_special("pad_token", {"padding"});
  add_special("eos_token", {"eos", "eot", "eom"});

  if (const std::string text = read_chat_template(folder, settings); !text.empty()) {
    metadata.set("tokenizer.chat_template", text);
  }
  add_sampling(generation, metadata);
}

}  // namespace basalt::hub
