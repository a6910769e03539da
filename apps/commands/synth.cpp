#include "base/fail.h"
#include "commands.h"
#include "console.h"
#include "options.h"

namespace basalt::app {
namespace {

struct Arguments {
  std::string preset;
  std::string output_path;
  bool draft_layer = false;
  PresetOptions changes;
};

void synth(const Arguments& arguments) {
  const Model model = arguments.changes.synthesize(arguments.preset, arguments.draft_layer);
  model.save(arguments.output_path);
  note(str("Wrote {} ({} of random weights)", arguments.output_path, format_bytes(model.info().size_bytes)));
}

}  // namespace

void add_synth(Command parent) {
  const Command command = parent.add_command("synth", "Write a model with real geometry and random weights, for timing",
                                             "  basalt synth 35b-a3b-q4_k -o small.gguf --layers 8 --experts 64");
  Arguments& arguments = command.runs(synth);
  command.option("preset", "NAME", arguments.preset, "The model to imitate").one_of(preset_names()).required();
  command.option("-o,--out", "FILE", arguments.output_path, "The GGUF file to write").required();
  arguments.changes.declare(command);
  command.flag("--mtp", arguments.draft_layer, "Add the MTP layer");
}

}  // namespace basalt::app
