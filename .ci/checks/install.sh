#!/usr/bin/env bash
# A wheel made from the source distribution, and an install from a git URL, each run the demo outside the checkout.
set -euo pipefail
source .ci/environments.sh
# As on a machine that has only a C++ compiler.
export ONNXDROP_CUDA=OFF SKBUILD_BUILD_DIR=build/git
cp "$root"/models/digits.{onnx,csv} .
demo() { "$1" mc-infer digits.onnx digits.csv --samples 30 --seed 0; }

demo "$root/.venv/bin/onnxdrop" > expected.txt
grep -q entropy expected.txt

# uv brings the requirements quickly. The package itself goes in with pip, as the README has it.
install_in clean "$wheel" pip
for source in "$wheel" "git+file://$root"; do
    clean/bin/pip uninstall --quiet --yes onnxdrop
    clean/bin/pip install --quiet --no-compile "$source"
    clean/bin/python -c 'import onnxdrop, sys; assert str(onnxdrop.get_library_path()).startswith(sys.prefix)'
    demo clean/bin/onnxdrop | diff expected.txt -
done
