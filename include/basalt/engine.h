#pragma once

// Running a model:
//
//     const basalt::Model model = basalt::Model::open("model.gguf");
//     basalt::Engine engine(model);
//     const std::vector<basalt::ChatMessage> chat = {{"user", "Why is basalt dark?"}};
//     engine.generate(model.tokenize_chat(chat), {.on_token = [](int32_t, std::string_view text) { show(text); }});
//
// Bad input and a failing device throw basalt::Error.

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "basalt/chat.h"
#include "basalt/error.h"
#include "basalt/synth.h"
#include "basalt/type.h"

namespace basalt {

struct ModelInfo {
  struct Format {
    std::string_view name;
    int num_tensors = 0;
    size_t size_bytes = 0;
  };

  std::string name;  // May be empty.
  std::string architecture;
  int num_layers = 0;  // Without an MTP layer.
  int num_attention_layers = 0;
  int width = 0;
  int vocabulary_size = 0;
  int trained_context = 0;
  int num_experts = 0;  // 0 for a dense model.
  int experts_per_token = 0;
  int64_t num_parameters = 0;
  size_t size_bytes = 0;        // Of all the tensors.
  size_t bytes_per_token = 0;   // The weights that decoding one token reads.
  std::vector<Format> formats;  // The largest first.
  bool has_chat_template = false;
  bool has_draft_layer = false;  // An MTP layer, in the file or from a side file.
};

struct Sampling {
  float temperature = 0.8F;  // 0 takes the most likely token.
  int top_k = 40;            // 0 keeps all.
  float top_p = 0.95F;
  float min_p = 0;
  // The penalties count the tokens of the reply so far.
  float repeat_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  std::optional<uint64_t> seed = {};  // Without one, each reply draws its own.
};

// Speculation: each step verifies some drafts of the next tokens. It changes the speed, and never a token.
struct Drafting {
  static constexpr int kMaxDrafts = 15;

  int max_drafts = kMaxDrafts;  // In one step. 0 turns speculation off.
  bool adaptive = true;         // Take as many as pay, by measured acceptance and cost. Otherwise all that can be had.
  bool lookup = true;           // Draft from earlier text, as well as with the model's MTP layer.
  // Replaces the look-up, for a caller who expects a certain reply. It gets the prompt and the reply so far, and
  // returns drafts of the next tokens, or none.
  std::function<std::vector<int32_t>(std::span<const int32_t> tokens)> predict = {};
};

// A model's file, checked and mapped, with its tokenizer. No weights are read. It is immutable and cheap to copy.
class Model {
 public:
  // Takes a GGUF file, or any part of a split one. `draft_path` names a side file with its MTP layer, which is refused
  // if it does not fit. Without it, a model that could have such a layer takes one that lies beside it and fits.
  static Model open(const std::string& path, const std::string& draft_path = {});
  // Made in memory. It has no tokenizer.
  static Model synthesize(const SynthOptions& options);

  // Writes one GGUF file, which appears only when it is complete.
  void save(const std::string& path) const;

  const ModelInfo& info() const;
  // The file's general.sampling.* keys over the defaults above.
  Sampling default_sampling() const;

  // Adds the BOS token if the model wants one. With `parse_special`, spellings such as <|im_end|> become their tokens.
  // Like `tokenize_chat`, it throws the reason if the model has no usable tokenizer.
  std::vector<int32_t> tokenize(std::string_view text, bool parse_special = false) const;
  // Renders the file's chat template. The text of a message never becomes a special token.
  std::vector<int32_t> tokenize_chat(std::span<const ChatMessage> messages, const ChatOptions& options = {}) const;

 private:
  friend class Engine;
  struct Parts;

  explicit Model(std::shared_ptr<const Parts> parts);

  std::shared_ptr<const Parts> parts_;
};

enum class Device : uint8_t {
  kAuto,  // The GPU if there is one and the model fits it, else the CPU.
  kCpu,
  kCuda,
  kReference,  // Plain float32, slow: for checking the others.
};

struct LoadOptions {
  Device device = Device::kAuto;
  int num_threads = 0;  // 0 takes one for each core.
  int context = 0;      // In tokens. 0 takes the trained context, reduced to 32,768 and to what fits in memory.
  Type cache_type = Type::kF16;  // Of keys and values. Q8_0 takes 53% of the memory, and rounds them more.
  std::function<void(std::string_view line)> on_notice = {};
  std::function<void(size_t loaded_bytes, size_t total_bytes)> on_progress = {};
  bool draft_layer = true;  // Load the model's MTP layer, if it has one and memory allows.
};

struct GenerateOptions {
  std::optional<int> max_tokens = {};     // Without it, until the context is full.
  std::optional<Sampling> sampling = {};  // Without it, the model's defaults.
  bool ignore_stop = false;               // Go on past the tokens that end a reply.
  // Read between prompt chunks and between steps. A signal handler or another thread may set it.
  const std::atomic<bool>* cancel = nullptr;
  // Called for each token of the reply, with the characters that it completes: valid UTF-8, perhaps empty, and always
  // empty without a tokenizer. Text that may begin a stop string is held back. A last call with the token -1 brings any
  // that is left, and U+FFFD if the reply ends inside a character.
  std::function<void(int32_t token, std::string_view text)> on_token = {};
  std::vector<std::string> stop_strings = {};  // The text ends before the first of these.
  Drafting drafting = {};
};

enum class FinishReason : uint8_t { kStop, kMaxTokens, kContextFull, kCancelled };

struct Reply {
  std::string text;
  std::vector<int32_t> tokens;  // Without a stop token, but with the one that completed a stop string.
  FinishReason finish_reason = FinishReason::kStop;

  int num_cached_tokens = 0;  // The start of the prompt, which the engine had already read.
  int num_prompt_tokens = 0;  // The rest, read in `prompt_seconds`, which ends with the first token drawn.
  int num_decode_steps = 0;  // Each draws one later token, and one for each draft that it accepts, in `decode_seconds`.
  int num_drafts = 0;
  int num_accepted_drafts = 0;
  double prompt_seconds = 0;
  double decode_seconds = 0;
};

struct LogitsOptions {
  int window = 0;          // Decode this many tokens a step, up to 64. 0 reads them as a prompt.
  int first_position = 0;  // Earlier positions are only read.
};

// All the stages of one kind in a step.
struct StageProfile {
  std::string name;  // "experts", "project 2560x10240+6144".
  int count = 0;
  double seconds = 0;
  size_t size_bytes = 0;  // The least that they move: weights at their size in the file, state, and activations.
  double num_flops = 0;
};

// A model loaded on one device, and one sequence of tokens. One thread at a time may use it.
class Engine {
 public:
  // Plans memory before it loads anything: once it returns, a prompt that fills the context fits.
  explicit Engine(const Model& model, const LoadOptions& options = {});
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  ~Engine();

  Device device() const;                   // Never kAuto.
  std::string device_description() const;  // "NVIDIA H100 80GB HBM3", "CPU, AVX2, 8 threads".
  int context() const;
  bool has_draft_layer() const;

  // `prompt` is the whole sequence: in a chat, every turn so far. What it shares with the last call is not read again,
  // where the model allows. After an error, or an exception from the callback, the engine is still usable.
  Reply generate(std::span<const int32_t> prompt, const GenerateOptions& options = {});

  // Passes the logits that follow each token to `on_logits`, in order. It forgets the sequence, before and after.
  void compute_logits(std::span<const int32_t> tokens, const LogitsOptions& options,
                      const std::function<void(int position, std::span<const float> logits)>& on_logits);

  // Repeats the last step, a decoded window or a chunk of a prompt, to time each kind of its stages on its own. Then it
  // forgets the sequence.
  std::vector<StageProfile> profile_last_step();

  // Forgets the sequence, so that the next prompt is read from its start.
  void reset();

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace basalt
