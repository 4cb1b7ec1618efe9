#!/usr/bin/env bash
# The operator suite under AddressSanitizer and UndefinedBehaviorSanitizer: on the emulated CUDA kernels, for each
# launch shape, and on the CPU's. Then again with faults planted in a copy of the kernels, which must be found.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
for tool in cmake ninja; do command -v $tool > /dev/null || pip install --quiet $tool; done
cp -r custom_ops "$work/source"
# This is also the default build on a machine with no nvcc.
CUDACXX=$work/absent cmake -S "$work/source" -B "$work" -G Ninja -DONNXDROP_CUDA=AUTO -DCMAKE_BUILD_TYPE=Sanitized \
    -DCMAKE_CXX_FLAGS_SANITIZED="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all" > /dev/null
ninja -C "$work" all onnxdrop_shim | sed '/^\[/d'
cmake --install "$work" --prefix "$work/installed" > /dev/null
[[ $(ls "$work/installed/onnxdrop/lib") == libonnxdrop_cpu.so ]]

# Python is built without the sanitizers, so their runtime is loaded first. It frees little at exit.
sanitized_pytest() {
    LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
        python -m pytest -q --capture=sys -p no:cacheprovider "$@"
}
emulated() { ONNXDROP_TEST_DEVICE=emulated ONNXDROP_TEST_LIBRARY=$work/cuda/shim/libonnxdrop_shim.so sanitized_pytest "$@"; }
on_cpu() { ONNXDROP_TEST_DEVICE=cpu ONNXDROP_TEST_LIBRARY=$work/libonnxdrop_cpu.so sanitized_pytest "$@"; }

{
    emulated -p tests.cuda.launch_shapes tests/native
    # On such a processor the best instruction set, which runs below, is a wider one.
    if grep -qw avx512_vbmi2 /proc/cpuinfo; then ONNXDROP_ISA=avx2 on_cpu tests/native; fi
} &
suite=$!
emulated -m 'real or not real' tests/cuda/test_emulated*.py tests/cuda/test_gpu_check.py
on_cpu tests/native
ONNXDROP_ISA=portable on_cpu tests/native
wait $suite

plant() {
    grep -qF "$2" "$work/source/cuda/$1" || { echo "$1 no longer holds '$2'." >&2; exit 1; }
    local text
    text=$(< "$work/source/cuda/$1")
    echo "${text/"$2"/"$3"}" > "$work/source/cuda/$1"
}
must_fail_with() {
    if emulated -x "${@:2}" > "$work/log" 2>&1 || ! grep -m1 "$1" "$work/log"; then
        cat "$work/log"
        echo "A planted fault did not end in '$1'." >&2
        exit 1
    fi
}
# A tile that starts inside a segment skips it, and a stored mask is read one byte too far.
plant tile.cuh 'segments.holding(first) + threadIdx.x' 'segments.holding(first + kWordBits - 1) + threadIdx.x'
plant masks.cuh '8 * i < skipped + segment.length' '8 * i <= skipped + segment.length'
ninja -C "$work" onnxdrop_shim | sed '/^\[/d'
must_fail_with 'Mismatched elements' tests/native/test_dropout.py
must_fail_with 'AddressSanitizer: heap-buffer-overflow' tests/cuda/test_emulated.py -k 'failed_launch and DropoutApply'
echo "Both planted faults were found."
