#pragma once

// The instructions that CUDA C++ has no word for. Those of sm_90 do nothing, or have a fallback, before it.

#include "backends/cuda/ptx/barriers.cuh"
#include "backends/cuda/ptx/bits.cuh"
#include "backends/cuda/ptx/copies.cuh"
#include "backends/cuda/ptx/mma.cuh"
#include "backends/cuda/ptx/threads.cuh"
