find_package(hwy CONFIG REQUIRED)
find_package(Threads REQUIRED)

basalt_library(cpu
  SOURCES
    attention.cpp cpu_backend.cpp delta_rule.cpp draft.cpp feed_forward.cpp instruction_set.cpp layout.cpp linear.cpp pool.cpp
    sample.cpp select_blocks.cpp streams.cpp
    levels.cpp kernels/activations.cpp kernels/amx_product.cpp kernels/float_product.cpp kernels/quantized_product.cpp
    kernels/ranking.cpp kernels/recurrence.cpp kernels/softmax_lanes.cpp kernels/softmax_rows.cpp kernels/vectors.cpp
  PUBLIC basalt_ops
  PRIVATE basalt_host hwy::hwy Threads::Threads)

# The instruction sets that the kernels are compiled for. Each architecture has its baseline, and the sets that add
# byte dot products.
target_compile_definitions(basalt_cpu PRIVATE HWY_BROKEN_EMU128=0
  "HWY_DISABLED_TARGETS=~(HWY_AVX3_DL|HWY_AVX2|HWY_SSE2|HWY_NEON_BF16|HWY_NEON_WITHOUT_AES|HWY_EMU128)")
