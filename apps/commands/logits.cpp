#include <charconv>

#include "base/fail.h"
#include "base/portable.h"
#include "commands.h"
#include "console.h"
#include "gguf/files.h"
#include "gguf/metadata.h"
#include "ops/operands.h"
#include "options.h"
#include "text_input.h"

namespace basalt::app {
namespace {

struct Arguments {
  ModelOptions model;
  std::string tokens_path;
  std::string output_path;
  int window = 0;
  DeviceOptions device;
};

std::vector<int32_t> read_tokens(const std::string& path) {
  constexpr std::string_view kSpace = " \t\r\n";
  const std::string text = read_text(path);
  std::vector<int32_t> tokens;
  for (size_t start = text.find_first_not_of(kSpace); start != std::string::npos;) {
    const size_t end = text.find_first_of(kSpace, start);
    const std::string_view word = std::string_view(text).substr(start, end - start);
    const auto [rest, error] = std::from_chars(word.begin(), word.end(), tokens.emplace_back());
    if (error != std::errc() || rest != word.end()) fail("{} holds {}, which is no token id", path, gguf::quote(word));
    start = text.find_first_not_of(kSpace, end);
  }
  if (tokens.empty()) fail("{} holds no token ids", path);
  return tokens;
}

// Version 1 of NumPy's format: a magic string, a 16-bit length, and a dictionary padded so that the data is aligned.
std::string npy_header(size_t rows, int columns) {
  constexpr size_t kPrefixBytes = 10;
  std::string fields = str("{{'descr': '<f4', 'fortran_order': False, 'shape': ({}, {}), }}", rows, columns);
  fields.resize(round_up(kPrefixBytes + fields.size() + 1, 64) - kPrefixBytes - 1, ' ');
  return str("\x93NUMPY\x01{}{}{}{}\n", '\0', static_cast<char>(fields.size() + 1), '\0', fields);
}

void logits(const Arguments& arguments) {
  const std::vector<int32_t> tokens = read_tokens(arguments.tokens_path);
  const Model model = arguments.model.open();
  gguf::PendingFile file(arguments.output_path);
  file.write(npy_header(tokens.size(), model.info().vocabulary_size));
  Engine engine = arguments.device.load(model, static_cast<int>(tokens.size()));
  engine.compute_logits(tokens, {.window = arguments.window}, [&](int position, std::span<const float> row) {
    file.write(std::as_bytes(row));
    show_progress("Tokens", position + 1, tokens.size(), format_count);
  });
  file.commit();
}

}  // namespace

void add_logits(Command parent) {
  const Command command = parent.add_command("logits", "Save the logits of every position as a NumPy array",
                                             "  basalt tokenize -m model.gguf -f text.txt > ids.txt\n"
                                             "  basalt logits -m model.gguf --tokens ids.txt --out logits.npy");
  Arguments& arguments = command.runs(logits);
  arguments.model.declare(command);
  command.option("--tokens", "FILE", arguments.tokens_path, "Token ids separated by white space; - for standard input")
      .required();
  command.option("-o,--out", "FILE", arguments.output_path, "The .npy file: float32, tokens x vocabulary").required();
  command.option("--window", "N", arguments.window, "Decode this many tokens a step, instead of reading one prompt")
      .between(1, kMaxWindow);
  arguments.device.declare_for_engine(command);
}

}  // namespace basalt::app
