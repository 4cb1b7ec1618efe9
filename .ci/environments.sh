# Sourced by the checks that install the wheel. They go on in an empty folder, outside the checkout.
root=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# .ci/run builds once for all of them.
if [ -z "${ONNXDROP_DIST:-}" ]; then
    ONNXDROP_DIST=$work/dist
    .ci/wheel "$ONNXDROP_DIST"
fi
wheel=$(ls "$ONNXDROP_DIST"/onnxdrop-*-py3-none-*.whl)
cd "$work"
# uv compiles nothing, so every process would compile all that it imports.
unset PYTHONDONTWRITEBYTECODE

# Arguments: a folder for the environment, made on first use, then what to install there.
install_in() {
    [ -d "$1" ] || uv venv --quiet --python "$(command -v python)" "$1"
    uv pip install --quiet --python "$1/bin/python" "${@:2}"
}

# Arguments: an environment, then an extra.
main_job() {
    (cd "$root" && python -c "from tests import real_models as m; m.distilbert(); m.resnet50()")
    local photos
    photos=$(python -c 'import importlib.util as u; print(u.find_spec("sklearn").submodule_search_locations[0])')
    "$1/bin/python" "$root/.ci/main_job.py" "$2" "$photos/datasets/images/china.jpg"
}

# Arguments: an environment, then pytest's. The package's sources stay behind, so the tests import the wheel.
run_tests() {
    if [ ! -d suite ]; then
        mkdir suite
        cp -r "$root"/{CHANGELOG.md,README.md,benchmarks,custom_ops,docs,models,pyproject.toml,tests} suite
    fi
    (cd suite && "../$1/bin/python" -m pytest -q -rfE --disable-warnings "${@:2}")
}
