#!/usr/bin/env bash
# Portable models give the native kernels' results in onnxruntime-web.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

if ! command -v npm > /dev/null; then
    micromamba create --yes --quiet --prefix "$work/node" --channel conda-forge nodejs
    PATH=$work/node/bin:$PATH
fi
npm install --prefix "$work" --ignore-scripts --no-audit --no-fund --loglevel error onnxruntime-web@1.31
python -m tests.runtimes.cases "$work"
# Optimising the runtime's WebAssembly takes longer than these models do.
node --no-wasm-tier-up --no-wasm-dynamic-tiering tests/runtimes/web.mjs "$work"
