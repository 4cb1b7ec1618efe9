#!/usr/bin/env bash
# On a machine with an NVIDIA driver and no CUDA toolkit, a plain `pip install` builds the CUDA library.
set -euo pipefail
# The toolkit is hidden by mounts that only this script sees.
[ "${1:-}" = unshared ] || exec unshare --map-root-user --mount bash "$0" unshared
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
fail() {
    echo "$1" >&2
    exit 1
}

# From the source distribution, which must hold the build backend.
python -m build --sdist --installer uv --outdir "$work" . > "$work/log" 2>&1 || fail "$(cat "$work/log")"
cd "$work"
mkdir source driver
tar --extract --file onnxdrop-*.tar.gz --directory source --strip-components 1

# The nvcc on PATH may be a script that starts the real one, so each is asked where its toolkit lies.
for nvcc in $(type -ap nvcc) {"${CUDA_PATH:-}","${CUDA_HOME:-}",/usr/local/cuda}/bin/nvcc; do
    [ -x "$nvcc" ] || continue
    toolkit=$("$nvcc" --dryrun -c empty.cu 2>&1 | sed -n 's/^#\$ TOP=//p' || true)
    mount --bind /dev/null "$nvcc"
    [ -z "$toolkit" ] || mount --types tmpfs --read-only hidden "$(realpath "$toolkit")"
done
unset CUDACXX CUDA_PATH CUDA_HOME ONNXDROP_CUDA
if nvcc --version &> /dev/null || c++ -E -x c++ - <<< '#include <cuda_runtime.h>' &> /dev/null ||
    [ -e "$(c++ -print-file-name=libcudart_static.a)" ]; then
    fail "The machine's CUDA toolkit is still in reach."
fi

# Argument: the newest CUDA that the driver runs, as it reports it.
install_with_driver() {
    c++ -shared -fPIC -o driver/libcuda.so.1 -x c++ - <<< \
        "extern \"C\" int cuDriverGetVersion(int* version) { *version = $1; return 0; }"
    LD_LIBRARY_PATH=$work/driver CUDAARCHS=75 SKBUILD_BUILD_DIR=build/pypi \
        pip install --verbose --no-deps --no-compile --target installed ./source > log 2>&1
}

if ONNXDROP_CUDA=ON install_with_driver 12080; then
    fail "ONNXDROP_CUDA=ON must fail with a driver that cannot run the library."
fi
grep "Update the driver" log || fail "$(cat log)"

install_with_driver 13000 || fail "$(cat log)"
grep "Building onnxdrop's CUDA library .* with .*/pip-build-env-.*/nvidia/cu13/bin/nvcc" log || fail "$(cat log)"

# pip has removed the toolkit that it fetched, and the library must do without it.
library=$work/installed/onnxdrop/lib/libonnxdrop_cuda.so
readelf --sections --wide "$library" | grep '\.nv_fatbin' > /dev/null
python -c 'import sys, onnxruntime; onnxruntime.SessionOptions().register_custom_ops_library(sys.argv[1])' "$library"
