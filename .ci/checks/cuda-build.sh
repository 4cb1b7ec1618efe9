#!/usr/bin/env bash
# What nvcc made of the installed CUDA library, and that the package is configured without it where nvcc is of no use.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
for tool in cmake ninja; do command -v $tool > /dev/null || pip install --quiet $tool; done

uv pip install --quiet --target "$work/tools" 'nvidia-cuda-cuobjdump>=13,<14' 'nvidia-cuda-nvdisasm>=13,<14'
PATH=$work/tools/nvidia/cu13/bin:$PATH
library=$(python -c 'import onnxdrop; print(onnxdrop.get_library_path("cuda"))')
python -m tests.cuda.machine_code "$library"

if readelf --dynamic "$library" | grep 'NEEDED.*\(libcu\|libnv\|libonnxruntime\)'; then
    echo "The CUDA library must load on a machine that has none of these." >&2
    exit 1
fi

# One that is missing, one that is too old, and one that answers but cannot compile.
printf '#!/bin/sh\necho "Cuda compilation tools, release 11.5, V11.5.119"\n' > "$work/old"
printf '#!/bin/sh\necho "Cuda compilation tools, release 13.0, V13.0.88"\nexit 1\n' > "$work/broken"
chmod +x "$work/old" "$work/broken"
configure() { CUDACXX=$work/$1 ONNXDROP_CUDA=$2 cmake -S custom_ops -B "$work/build" -G Ninja > "$work/log" 2>&1; }
for nvcc in missing old broken; do
    configure $nvcc AUTO
    grep "Not building onnxdrop's CUDA library" "$work/log"
    ninja -C "$work/build" -t query onnxdrop_cpu > /dev/null
done
if configure missing ON; then
    echo "ONNXDROP_CUDA=ON must fail without nvcc." >&2
    exit 1
fi
grep -q "ONNXDROP_CUDA is ON" "$work/log"

# The default, with an nvcc that works. The installed library came from ONNXDROP_CUDA=ON, which skips the trial build.
ONNXDROP_CUDA='' cmake -S custom_ops -B "$work/build" -G Ninja | grep "Building onnxdrop's CUDA library"
ninja -C "$work/build" -t query onnxdrop_cuda > /dev/null
