#pragma once

// The operations of src/ops as kernels. Each function adds its operation's kernels to a queue.

#include "backends/cuda/queue.h"
#include "ops/backend.h"

namespace basalt::cuda {

void enqueue(Queue& queue, const Step& step, const Embed& op);
void enqueue(Queue& queue, const Step& step, const Project& op);
void enqueue(Queue& queue, const Step& step, const Route& op);
void enqueue(Queue& queue, const Step& step, const FeedForward& op);
void enqueue(Queue& queue, const Step& step, const MixStreams& op);
void enqueue(Queue& queue, const Step& step, const AddNgrams& op);
void enqueue(Queue& queue, const Step& step, const DeltaRule& op);
void enqueue(Queue& queue, const Step& step, const SelectBlocks& op);
void enqueue(Queue& queue, const Step& step, const Attend& op);
void enqueue(Queue& queue, const Step& step, const DraftInput& op);
void enqueue(Queue& queue, const Step& step, const Sample& op);

// A window's Attend with an output. `indexer` is null, or selects nothing and has its keys kept by the same kernel.
void attend_window(Queue& queue, const Step& step, const Attend& op, const SelectBlocks* indexer);

// All of them in order, fused where neighbours allow it.
void enqueue(Queue& queue, const Step& step, std::span<const Operation> operations);

}  // namespace basalt::cuda
