# The cross-compiler and the emulator for `./dev test-arm`, which installs them in .env/arm.
name: basalt-arm
channels: [conda-forge]
dependencies:
  - gxx_impl_linux-aarch64=15.2.0
  - sysroot_linux-aarch64=2.34
  - qemu-execve-aarch64=10.2.2
