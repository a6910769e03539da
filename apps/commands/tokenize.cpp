#include "base/fail.h"
#include "commands.h"
#include "console.h"
#include "gguf/model.h"
#include "options.h"
#include "text/tokenizer.h"
#include "text_input.h"

namespace basalt::app {
namespace {

struct Arguments {
  ModelOptions model;
  TextOptions text;
  bool verbatim = false;
  bool no_bos = false;
  bool no_special = false;
  bool pieces = false;
  bool count = false;
};

void tokenize(const Arguments& arguments) {
  const Tokenizer tokenizer(gguf::Model::open(arguments.model.resolve()).metadata());
  const std::vector<int32_t> tokens = tokenizer.encode(arguments.text.read(arguments.verbatim ? read_bytes : read_text),
                                                       {!arguments.no_bos, !arguments.no_special});
  std::string out;
  if (arguments.count) {
    out = str("{}\n", tokens.size());
  } else if (arguments.pieces) {
    for (const int32_t token : tokens) out += str("{:7} {}\n", token, gguf::quote(tokenizer.piece(token)));
  } else {
    for (const int32_t token : tokens) out.append(out.empty() ? "" : " ").append(std::to_string(token));
    out += '\n';
  }
  print(out);
}

}  // namespace

void add_tokenize(Command parent) {
  const Command command = parent.add_command("tokenize", "Print the token ids of a text",
                                             "  basalt tokenize -m model.gguf -p 'Hello, world' --pieces\n"
                                             "  basalt tokenize -m model.gguf -f book.txt --count");
  Arguments& arguments = command.runs(tokenize);
  arguments.model.declare(command);
  arguments.text.declare(command, "The text");
  command.flag("--verbatim", arguments.verbatim, "Keep a file's byte-order mark, CRLF and invalid UTF-8");
  command.flag("--no-bos", arguments.no_bos, "Leave out the BOS token of a model that has one");
  command.flag("--no-parse-special", arguments.no_special, "Take spellings such as <|im_end|> as ordinary text");
  const Option pieces = command.flag("--pieces", arguments.pieces, "Print each token on a line, with its text");
  command.flag("--count", arguments.count, "Print only the number of tokens").excludes(pieces);
}

}  // namespace basalt::app
