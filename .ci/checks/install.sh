#!/usr/bin/env bash
# A wheel made from the source distribution, and an install from a git URL, each run the demo outside the checkout.
set -euo pipefail
root=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# As on a machine that has only a C++ compiler.
export ONNXDROP_CUDA=OFF
cp models/digits.onnx models/digits.csv "$work"
demo() { "$1" mc-infer digits.onnx digits.csv --samples 30 --seed 0; }

pip install --quiet build
python -m build --outdir "$work/dist" . > "$work/log" 2>&1 || { cat "$work/log"; exit 1; }
cd "$work"
demo "$root/.venv/bin/onnxdrop" > expected.txt
grep -q entropy expected.txt

python -m venv clean
for source in dist/onnxdrop-*-py3-none-*.whl "git+file://$root"; do
    clean/bin/pip install --quiet --no-compile "$source"
    clean/bin/python -c 'import onnxdrop, sys; assert str(onnxdrop.get_library_path()).startswith(sys.prefix)'
    demo clean/bin/onnxdrop | diff expected.txt -
    clean/bin/pip uninstall --quiet --yes onnxdrop
done
