#!/usr/bin/env bash
# The manual's C program builds and runs by the page's own commands, prints what the page shows, and is C++ too.
set -euo pipefail
root=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

block() { sed -n "/^\`\`\`$1\$/,/^\`\`\`\$/{/^\`\`\`/!p}" "$root/docs/c.md"; }
micromamba create --yes --quiet --prefix "$work/ort" --channel conda-forge 'onnxruntime-cpp=1.24.2=*cpu'
export ORT_INCLUDE=$work/ort/include/onnxruntime/core/session ORT_LIB=$work/ort/lib
cp -r "$root/models" .
block c > digit.c
bash -euo pipefail <(block sh) > printed.txt
tail -n 1 printed.txt | diff <(block text) -
c++ -x c++ -fsyntax-only -Wall -Wextra -Werror -isystem "$ORT_INCLUDE" digit.c
