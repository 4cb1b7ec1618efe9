#!/usr/bin/env bash
# The library builds for Arm. Under QEMU, the dropout kernels give the same bits on Arm and on older x86-64 processors,
# and the reducer is right on each.
set -euo pipefail

if ! hash aarch64-linux-gnu-g++ qemu-aarch64 cmake ninja 2> /dev/null; then
    apt-get update -qq
    apt-get install -y -qq --no-install-recommends g++-aarch64-linux-gnu qemu-user cmake ninja-build > /dev/null
fi

# Arguments: a folder, the targets, then CMake's options.
build() {
    cmake -S custom_ops -B "build/$1" -G Ninja -DONNXDROP_CUDA=OFF -DONNXDROP_WERROR=ON "${@:3}" > /dev/null
    # shellcheck disable=SC2086
    ninja -C "build/$1" $2 | sed '/^\[/d; /^ninja: Entering/d'
}
build arm "onnxdrop_cpu kernel_check" -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
    -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
build x86 kernel_check

here=$(build/x86/kernel_check)
arm=$(qemu-aarch64 -L /usr/aarch64-linux-gnu build/arm/kernel_check)
old=$(qemu-x86_64 -cpu qemu64 build/x86/kernel_check)
avx2=$(qemu-x86_64 -cpu Haswell build/x86/kernel_check 2> /dev/null)
printf 'this processor: %s\nArm: %s\nx86-64 with no AVX: %s\nHaswell: %s\n' "$here" "$arm" "$old" "$avx2"
[ "$arm" = "portable ${here#* }" ]
[ "$old" = "$arm" ]
[ "$avx2" = "avx2 ${here#* }" ]
