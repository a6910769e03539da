#include <exception>
#include <new>

#include "commands.h"
#include "console.h"

namespace basalt::app {
namespace {

void add_commands(Command root) {
  add_run(root);
  add_convert(root);
  add_inspect(root);
  add_tokenize(root);
  add_perplexity(root);
  add_logits(root);
  add_synth(root);
  const Command bench = root.add_command("bench", "Time a model or the kernels");
  add_bench_model(bench);
  add_bench_kernels(bench);
}

}  // namespace
}  // namespace basalt::app

int main(int argc, char** argv) {
  namespace app = basalt::app;
  try {
    app::run_command_line({argv + 1, argv + argc}, BASALT_VERSION, app::add_commands);
    return 0;
  } catch (const app::Interrupted&) {
    app::hide_progress();
    return app::Interrupted::kExitStatus;
  } catch (const std::bad_alloc&) {
    app::report_error("out of memory");
  } catch (const std::exception& error) {
    app::report_error(error.what());
  }
  return 1;
}
