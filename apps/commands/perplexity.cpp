#include <algorithm>
#include <cmath>

#include "base/fail.h"
#include "commands.h"
#include "console.h"
#include "options.h"
#include "text_input.h"

namespace basalt::app {
namespace {

struct Arguments {
  ModelOptions model;
  TextOptions text;
  int chunk_size = 512;
  int max_chunks = 0;
  DeviceOptions device;
};

// The negative logarithm of the token's probability.
double surprise(std::span<const float> logits, int32_t token) {
  const float best = std::ranges::max(logits);
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - best);
  return std::log(sum) + best - logits[token];
}

// The method is llama.cpp's, so that figures compare: separate chunks, each scored on its second half.
void perplexity(const Arguments& arguments) {
  const Model model = arguments.model.open();
  const std::vector<int32_t> tokens = model.tokenize(arguments.text.read());
  const std::vector<int32_t> bos = model.tokenize("");
  const int size = arguments.chunk_size;
  const int first_scored = size / 2;
  size_t num_chunks = tokens.size() / size;
  if (num_chunks == 0) fail("the text has {} tokens, and one chunk needs {}; -c sets its size", tokens.size(), size);
  if (arguments.max_chunks > 0) num_chunks = std::min<size_t>(num_chunks, arguments.max_chunks);

  Engine engine = arguments.device.load(model, size);
  double sum = 0;
  double sum_of_squares = 0;
  for (size_t index = 0; index < num_chunks; ++index) {
    show_progress("Chunks", index, num_chunks, format_count);
    const auto chunk = std::span(tokens).subspan(index * size, size);
    std::vector<int32_t> input(chunk.begin(), chunk.end() - 1);
    std::ranges::copy(bos, input.begin());
    engine.compute_logits(input, {.first_position = first_scored}, [&](int position, std::span<const float> logits) {
      const double value = surprise(logits, chunk[position + 1]);
      if (!std::isfinite(value)) fail("the logits of token {} are not finite", index * size + position);
      sum += value;
      sum_of_squares += value * value;
    });
  }
  const auto count = static_cast<double>(num_chunks * (size - 1 - first_scored));
  const double mean = sum / count;
  const double standard_error = std::sqrt(std::max(0.0, sum_of_squares / count - mean * mean) / (count - 1));
  print(str("perplexity {:.4f} +/- {:.4f} over {:.0f} tokens in {} chunks of {}\n", std::exp(mean),
            std::exp(mean) * standard_error, count, num_chunks, size));
}

}  // namespace

void add_perplexity(Command parent) {
  const Command command = parent.add_command("perplexity", "Measure how well a model predicts a text",
                                             "  basalt perplexity -m model.gguf -f wiki.test.raw --chunks 20");
  Arguments& arguments = command.runs(perplexity);
  arguments.model.declare(command);
  arguments.text.declare(command, "The text");
  command.option("-c,--ctx-size", "N", arguments.chunk_size, "Tokens in a chunk, whose second half is scored")
      .between(8, kMaxTokens);
  command.option("--chunks", "N", arguments.max_chunks, "Stop after this many chunks").between(1, kMaxTokens);
  arguments.device.declare_for_engine(command);
}

}  // namespace basalt::app
