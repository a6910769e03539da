#pragma once

// The operations, as loops over the kernels.

#include "backends/cpu/context.h"
#include "ops/backend.h"

namespace basalt::cpu {

void execute(Context& context, const Step& step, const Embed& op);
void execute(Context& context, const Step& step, const Project& op);
void execute(Context& context, const Step& step, const Route& op);
void execute(Context& context, const Step& step, const FeedForward& op);
void execute(Context& context, const Step& step, const MixStreams& op);
void execute(Context& context, const Step& step, const AddNgrams& op);
void execute(Context& context, const Step& step, const DeltaRule& op);
void execute(Context& context, const Step& step, const SelectBlocks& op);
void execute(Context& context, const Step& step, const Attend& op);
void execute(Context& context, const Step& step, const DraftInput& op);
void execute(Context& context, const Step& step, const Sample& op);

}  // namespace basalt::cpu
