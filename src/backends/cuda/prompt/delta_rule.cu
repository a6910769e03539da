#include "backends/cuda/prompt/delta_prepare.cuh"
#include "backends/cuda/prompt/delta_walk.cuh"

namespace basalt::cuda::prompt {

void delta_rule(Queue& queue, int num_tokens, const DeltaRule& op) {
  using namespace delta;
  dispatch_head_width(op, [&](auto width) {
    constexpr int kWidth = width();
    const int num_chunks = ceil_div(num_tokens, kChunk);
    const size_t value_chunks = static_cast<size_t>(op.num_value_heads) * num_chunks;
    constexpr int kStageBytes = sizeof(Stage<kWidth>);
    constexpr int kBarrierBytes = offsetof(WalkShared<kWidth>, stages);
    const int num_stages =
        std::min(kMaxStages, (queue.device().shared_bytes_per_block() - kBarrierBytes) / kStageBytes);
    const Chunks<kWidth> job{op,
                             num_tokens,
                             num_chunks,
                             num_stages,
                             queue.device().modern(),
                             queue.scratch<KeyChunk<kWidth>>(static_cast<size_t>(op.num_key_heads) * num_chunks),
                             queue.scratch<ValueChunk<kWidth>>(value_chunks),
                             queue.scratch<float>(value_chunks * kWidth)};
    queue.launch(prepare_kernel<kWidth>,
                 {dim3(op.num_key_heads, num_chunks), kPrepareWarps * kWarpSize, sizeof(PrepareShared<kWidth>)}, job);
    queue.launch(queue.device().has_wgmma() ? walk_kernel<kWidth, kWidth == 128> : walk_kernel<kWidth, false>,
                 {op.num_value_heads, 2 * kWidth + kFinishers, kBarrierBytes + num_stages * kStageBytes}, job);
  });
}

}  // namespace basalt::cuda::prompt
