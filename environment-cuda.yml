# The CUDA compiler. `./dev` installs it in .env/cuda on a machine that has an NVIDIA GPU and no CUDA 13.
name: basalt-cuda
channels: [conda-forge]
dependencies:
  - cuda-version=13.0
  - cuda-nvcc-impl=13.0.88
  - cuda-cudart-dev=13.0.96
  - cuda-cudart-static=13.0.96
