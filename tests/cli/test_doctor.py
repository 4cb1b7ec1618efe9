import json
import os
import subprocess
import sys

import onnxruntime
import pytest

from onnxdrop.reference import dropout as reference
from onnxdrop.runtime import library, providers


def problems(text):
    return {check["name"]: check for check in json.loads(text)["checks"] if check["status"] == "problem"}


def only_problem(outcome, name):
    assert outcome.status == 1
    assert json.loads(outcome.out)["ok"] is False
    assert list(problems(outcome.out)) == [name]
    return problems(outcome.out)[name]


def test_a_healthy_installation(cli):
    outcome = cli("doctor")
    assert outcome.status == 0
    for text in (onnxruntime.__version__, library.get_library_path("cpu"), "Dropout matches its definition"):
        assert text in outcome.out
    report = json.loads(cli("doctor", "--json", "--device", "cpu").out)
    found = {check["name"]: check["found"] for check in report["checks"]}
    assert report["ok"]
    assert found["instruction set"].startswith(("avx512", "avx2", "portable"))
    assert "cuda" not in found


def test_cuda_is_a_problem_only_when_asked_for(cli, monkeypatch):
    monkeypatch.setattr(providers, "cuda_problem", lambda index: "no driver. Install one.")
    outcome = cli("doctor")
    assert (outcome.status, outcome.out.splitlines()[-1]) == (0, "cuda: Install one.")
    assert only_problem(cli("doctor", "--device", "cuda", "--json"), "cuda")["found"] == "no driver"
    assert cli("doctor", "--device", "tpu").status == 2


def test_two_runtimes_in_one_folder(cli, tmp_path, monkeypatch):
    for name, file in (("onnxruntime_other", "onnxruntime"), ("onnxruntime_addon", "onnxruntime_addon")):
        folder = tmp_path / f"{name}-1.0.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
        (folder / "RECORD").write_text(f"{file}/__init__.py,,\n")
        (tmp_path / file).mkdir()
        (tmp_path / file / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    fix = only_problem(cli("doctor", "--json"), "onnxruntime")["fix"]
    assert "onnxruntime-other`, then `pip install" in fix
    assert "addon" not in fix


@pytest.mark.parametrize(
    ("name", "version"),
    [("onnxruntime", "1.9.0"), ("onnxruntime", "1.20.1"), ("onnx", "1.21.0rc1"), ("onnx_graphsurgeon", "0.6.0")],
)
def test_an_old_package(cli, monkeypatch, name, version):
    monkeypatch.setattr(f"{name}.__version__", version)
    assert "--upgrade" in only_problem(cli("doctor", "--json"), name)["fix"]


@pytest.mark.parametrize(("exists", "found"), [(False, "not built"), (True, "cannot be loaded")])
def test_a_missing_or_damaged_library(cli, tmp_path, monkeypatch, exists, found):
    (tmp_path / "library").write_text("not a library")
    monkeypatch.setattr(library, "find_library", {"cpu": tmp_path / "library" if exists else None}.get)
    assert found in only_problem(cli("doctor", "--json"), "cpu library")["found"]


def test_a_kernel_that_differs_from_the_definition(cli, monkeypatch):
    monkeypatch.setattr(reference, "threshold", lambda ratio: 0)
    assert "differs" in only_problem(cli("doctor", "--json", "--device", "cpu"), "cpu")["found"]


def test_it_runs_with_a_runtime_that_cannot_be_imported_and_a_bad_instruction_set(tmp_path):
    (tmp_path / "onnxruntime.py").write_text("raise AttributeError('half removed')")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path), "ONNXDROP_ISA": "mmx"}
    command = [sys.executable, "-m", "onnxdrop.cli", "doctor", "--json"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "")
    assert "half removed" in problems(result.stdout)["onnxruntime"]["found"]
    assert "'mmx'" in problems(result.stdout)["instruction set"]["found"]
