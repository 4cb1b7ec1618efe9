#!/usr/bin/env bash
# The library's own declarations of onnxruntime's C API agree with the official header.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

micromamba create --yes --quiet --no-deps --prefix "$work/official" --channel conda-forge 'onnxruntime-cpp=1.24.2=*cpu'
compile() {
    c++ -std=c++17 -fsyntax-only -Wno-ignored-attributes "$@" -I custom_ops \
        -isystem "$work/official/include/onnxruntime/core/session" tests/native/c_api_check.cc
}
compile

# A wrong position, a wrong parameter and a wrong member must each be found.
mkdir "$work/ort"
for fault in 's/F(62, /F(63, /' 's/OrtValue\*, void\*\*)/OrtValue*, void*)/' 's/int (\*GetEndVersion)/long (*GetEndVersion)/'; do
    sed "$fault" custom_ops/ort/c_api.h > "$work/ort/c_api.h"
    if compile -I "$work" 2> /dev/null; then
        echo "The check missed the planted fault $fault." >&2
        exit 1
    fi
done
