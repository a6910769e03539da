#include <filesystem>

#include "base/fail.h"
#include "commands.h"
#include "console.h"
#include "formats/tensor.h"
#include "options.h"

namespace basalt::app {
namespace {

struct Arguments {
  std::optional<std::string> folder;
  std::optional<std::string> repository;
  std::string output_path;
  std::string type = "Q8_0";
};

void convert(const Arguments& arguments) {
  if (!arguments.folder && !arguments.repository) fail("name a checkpoint folder, or a repository with -hf");
  const std::string folder =
      arguments.folder
          ? *arguments.folder
          : hub::fetch_checkpoint(*arguments.repository, hub::Settings::from_environment(), show_hub_progress);
  const InterruptFlag interrupt;  // So that Ctrl-C removes the unfinished file.
  hub::convert(folder, arguments.output_path, *type_from_name(arguments.type), [&](const hub::Progress& progress) {
    if (interrupt.raised()) throw Interrupted();
    show_hub_progress(progress);
  });
  note(str("Wrote {} ({})", arguments.output_path, format_bytes(std::filesystem::file_size(arguments.output_path))));
}

}  // namespace

void add_convert(Command parent) {
  const Command command =
      parent.add_command("convert", "Convert a safetensors checkpoint to a GGUF file",
                         "  basalt convert ./checkpoint -o model.gguf\n"
                         "  basalt convert -hf HuggingFaceTB/SmolLM2-135M-Instruct -o smol.gguf --type F16");
  Arguments& arguments = command.runs(convert);
  const Option folder =
      command.option("-m,--model,folder", "PATH", arguments.folder, "A folder with config.json and safetensors files");
  command.option("--hf-repo", "REPO", arguments.repository, "A Hugging Face repository").excludes(folder);
  command.option("-o,--out,--outfile", "FILE", arguments.output_path, "The file to write").required();
  command.option("--type,--outtype", "TYPE", arguments.type, "The format of the matrices")
      .one_of({"Q8_0", "F16", "BF16", "F32"});
}

}  // namespace basalt::app
