// What the code that this GPU runs was compiled for. A GPU may run code built for an older one.

#include "backends/cuda/device.h"

namespace basalt::cuda {
namespace {

// A kernel's bound on its threads can be read without running it.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__global__ void __launch_bounds__(64) marker() {}
#else
__global__ void __launch_bounds__(32) marker() {}
#endif

}  // namespace

KernelFeatures kernel_features() {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, marker), "run this build's kernels here");
  return {.modern = attributes.ptxVersion >= 90, .has_wgmma = attributes.maxThreadsPerBlock == 64};
}

int count_clusters(int size, int shared_bytes) {
  check(cudaFuncSetAttribute(marker, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes), "query the GPU");
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(size), 1, 1};
  const cudaLaunchConfig_t config{dim3(size), dim3(32), static_cast<size_t>(shared_bytes), nullptr, &cluster, 1};
  int count = 0;
  check(cudaOccupancyMaxActiveClusters(&count, marker, &config), "query the GPU");
  return count;
}

}  // namespace basalt::cuda
