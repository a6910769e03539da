#pragma once

// Each adds a command, with its options and help, to `parent`.

#include "command_line.h"

namespace basalt::app {

void add_run(Command parent);
void add_convert(Command parent);
void add_inspect(Command parent);
void add_tokenize(Command parent);
void add_perplexity(Command parent);
void add_logits(Command parent);
void add_synth(Command parent);
void add_bench_model(Command parent);
void add_bench_kernels(Command parent);

}  // namespace basalt::app
