PYTHON ?= python3
BIN := .venv/bin
INSTALL ?= $(BIN)/pip install --quiet --no-compile
NATIVE := $(shell find custom_ops -type f)
export ORT_DISABLE_TELEMETRY ?= 1

.PHONY: demo test test-real lint gpu-check

demo: .venv/installed
	$(BIN)/onnxdrop mc-infer models/digits.onnx models/digits.csv --samples 30 --seed 0

test: .venv/with-test
	$(BIN)/pytest -n 2 --dist worksteal

test-real: .venv/with-test .venv/with-real
	$(BIN)/pytest -n 2 --dist worksteal -m real

lint: .venv/with-lint .venv/with-real
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	.ci/typecheck
	git ls-files '*.h' '*.cc' '*.cu' '*.cuh' | xargs $(BIN)/clang-format --dry-run --Werror

gpu-check: .venv/with-cuda .venv/with-real
	$(BIN)/python -m benchmarks.gpu_check

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml $(NATIVE) | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable . --config-settings build-dir=build/editable
	touch $@

# Installs the packages of one extra without building the libraries again.
.venv/with-%: .venv/installed
	$(BIN)/python .ci/extra.py $* > $@.txt
	$(INSTALL) --requirement $@.txt
	touch $@
