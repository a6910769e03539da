# The toolchain of `./dev test-arm`: conda-forge's cross-compiler, with programs run under qemu. The emulated
# processor has the dot products and nothing newer, so a kernel that needs more stops its test.

cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH root)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER ${root}/.env/arm/bin/aarch64-conda-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER ${root}/.env/arm/bin/aarch64-conda-linux-gnu-g++)
set(CMAKE_CROSSCOMPILING_EMULATOR
  ${root}/.env/arm/bin/qemu-execve-aarch64 -cpu neoverse-n1 -L ${root}/.env/arm/aarch64-conda-linux-gnu/sysroot)

set(CMAKE_FIND_ROOT_PATH ${root}/.env/arm-libraries)
set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM NEVER)
foreach(kind INCLUDE LIBRARY PACKAGE)
  set(CMAKE_FIND_ROOT_PATH_MODE_${kind} ONLY)
endforeach()
