#include <algorithm>

#include "base/fail.h"
#include "commands.h"
#include "console.h"
#include "gguf/model.h"
#include "options.h"

namespace basalt::app {
namespace {

struct Arguments {
  ModelOptions model;
  bool metadata = false;
  bool tensors = false;
};

// A name from a file, which must not be able to break lines or drive the terminal.
std::string printable(const std::string& name) {
  return std::ranges::all_of(name, [](char c) { return c >= ' ' && c <= '~'; }) ? name : gguf::quote(name);
}

void print_summary(const std::string& path) {
  const Model model = Model::open(path);
  const ModelInfo& info = model.info();
  const Sampling sampling = model.default_sampling();
  const auto row = [](std::string_view label, const std::string& value) { print(str("{:15}{}\n", label, value)); };
  row("file", path);
  if (!info.name.empty()) row("name", printable(info.name));
  row("architecture", info.architecture);
  row("parameters", format_count(info.num_parameters));
  row("layers", str("{}, {} with attention", info.num_layers, info.num_attention_layers));
  if (info.has_draft_layer) row("MTP layer", "yes");
  row("width", format_count(info.width));
  if (info.num_experts > 0) row("experts", str("{} of {} for each token", info.experts_per_token, info.num_experts));
  row("vocabulary", format_count(info.vocabulary_size));
  row("context", format_count(info.trained_context));
  row("chat template", info.has_chat_template ? "yes" : "no");
  row("sampling", str("--temp {} --top-k {} --top-p {} --min-p {}", sampling.temperature, sampling.top_k,
                      sampling.top_p, sampling.min_p));
  row("weights",
      str("{}, of which a token reads {}", format_bytes(info.size_bytes), format_bytes(info.bytes_per_token)));
  for (const auto& [name, num_tensors, size_bytes] : info.formats) {
    row(str("  {}", name), str("{:>7} in {} tensors", format_bytes(size_bytes), num_tensors));
  }
}

void print_tensors(const gguf::Model& file) {
  for (const auto& [name, shape, view] : file.tensors()) {
    std::string dimensions;
    for (const int64_t size : shape) dimensions += str("{}{}", dimensions.empty() ? "" : " x ", size);
    print(str("{:44} {:8} {:22} {:>8}\n", printable(name), type_info(view.type).name, dimensions,
              format_bytes(view.size_bytes())));
  }
}

void inspect(const Arguments& arguments) {
  const std::string path = arguments.model.resolve();
  if (!arguments.metadata && !arguments.tensors) {
    print_summary(path);
    return;
  }
  const gguf::Model file = gguf::Model::open(path);
  if (arguments.metadata) {
    for (const auto& [key, value] : file.metadata().entries())
      print(str("{:44} {}\n", printable(key), value.summary()));
  }
  if (arguments.tensors) print_tensors(file);
}

}  // namespace

void add_inspect(Command parent) {
  const Command command = parent.add_command("inspect", "Describe a model without loading it",
                                             "  basalt inspect model.gguf\n"
                                             "  basalt inspect model.gguf --tensors | grep blk.0");
  Arguments& arguments = command.runs(inspect);
  arguments.model.declare(command);
  command.flag("--metadata", arguments.metadata, "List the keys and values instead, for any architecture");
  command.flag("--tensors", arguments.tensors, "List the tensors instead, for any architecture");
}

}  // namespace basalt::app
