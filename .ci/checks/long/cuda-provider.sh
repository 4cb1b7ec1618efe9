#!/usr/bin/env bash
# The GPU path on onnxruntime's real CUDA provider, with stand-ins for NVIDIA's libraries: on the newest onnxruntime, on
# 1.30, whose replays are unsafe, and on the oldest that pyproject.toml allows.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
for tool in cmake ninja uv; do command -v $tool > /dev/null || pip install --quiet $tool; done
files=(tests/cuda/test_provider*.py tests/cuda/test_placement.py)

# Arguments: a folder, then packages. On PYTHONPATH, they hide this environment's own.
fetch() { uv pip install --quiet --python "$(command -v python)" --no-deps --target "$work/$1" "${@:2}"; }

# Arguments: which tests, then options for the build. The versions share all that takes long to compile.
check() {
    python -c 'import onnxruntime; print("onnxruntime", onnxruntime.__version__)'
    python -m tests.cuda.standin.build "$work/standin" "${@:2}"
    python -m tests.cuda.standin "$work/standin" \
        python -m pytest -q -p no:cacheprovider --disable-warnings --junitxml "$work/report.xml" -m "$1" "${files[@]}"
    # In the report, only a test that passed is an empty element.
    for file in "${files[@]}"; do
        if ! grep -q "<testcase classname=\"tests.cuda.$(basename "$file" .py)\"[^>]*/>" "$work/report.xml"; then
            echo "Every test of $file was skipped." >&2
            exit 1
        fi
    done
}

check 'real or not real'

fetch 1.30 'onnxruntime-gpu==1.30.*'
PYTHONPATH=$work/1.30 check 'not real'

# This one was built for CUDA 12.
fetch oldest "$(python .ci/floors.py | grep '^onnxruntime-gpu')"
fetch cuda12 nvidia-cuda-runtime-cu12 nvidia-cuda-nvcc-cu12
PYTHONPATH=$work/oldest check 'not real' --headers "$work"/cuda12/nvidia/cuda_{runtime,nvcc}/include
