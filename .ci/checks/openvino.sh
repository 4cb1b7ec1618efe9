#!/usr/bin/env bash
# Inlined portable models give the native kernels' results in OpenVINO, in an environment that has nothing else.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

uv venv --quiet --python "$(command -v python)" "$work/env"
# Its one other requirement reports on its use.
uv pip install --quiet --python "$work/env/bin/python" --no-deps openvino numpy
python -m tests.runtimes.cases "$work" --inline
"$work/env/bin/python" tests/runtimes/run_openvino.py "$work"
