#include "backends/cuda/prompt/tiled.cuh"

namespace basalt::cuda::prompt {

__global__ void __launch_bounds__(kPortable.threads(), 1) portable_kernel(const __grid_constant__ Product product) {
  run_block<kPortable>(product);
}

ProductKernel portable_product() { return portable_kernel; }

}  // namespace basalt::cuda::prompt
