#!/usr/bin/env bash
# The installed binary passes the operator suite on the oldest onnxruntime that the package allows.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

pip install --quiet --no-deps --no-compile --target "$work" 'onnxruntime==1.20.*'
export PYTHONPATH=$work
python -c 'import onnxruntime; assert onnxruntime.__version__.startswith("1.20."), onnxruntime.__version__'
ONNXDROP_TEST_LIBRARY=$(python -c 'import onnxdrop; print(onnxdrop.get_library_path())') \
    python -m pytest -q -p no:cacheprovider tests/native tests/runtime
