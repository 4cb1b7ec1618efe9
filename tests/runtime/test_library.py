import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import onnxdrop
from onnxdrop import ops
from onnxdrop.errors import OptionError, SetupError
from onnxdrop.runtime import library
from tests.native.backends import make_model

MODEL = make_model([ops.seed("value")], {}, {"value": np.int64}).SerializeToString()


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Makes the package seem to hold the libraries of the given devices, as empty files."""
    name = Path(onnxdrop.get_library_path("cpu")).name

    def install(*devices):
        (tmp_path / "lib").mkdir(exist_ok=True)
        for device in devices:
            (tmp_path / "lib" / name.replace("cpu", device)).touch()
        monkeypatch.setattr(onnxdrop, "__path__", [str(tmp_path)])

    return install


def test_the_default_is_the_library_that_holds_most(installed):
    installed()
    with pytest.raises(SetupError, match="no CPU operator library"):
        onnxdrop.get_library_path()
    installed("cpu")
    assert onnxdrop.get_library_path() == onnxdrop.get_library_path("cpu")
    with pytest.raises(SetupError, match="ONNXDROP_CUDA=ON"):
        onnxdrop.get_library_path("cuda")
    installed("cuda")
    assert onnxdrop.get_library_path() == onnxdrop.get_library_path("cuda") != onnxdrop.get_library_path("cpu")
    with pytest.raises(OptionError, match="'gpu'"):
        onnxdrop.get_library_path("gpu")


def test_a_damaged_library_is_named(installed):
    installed("cpu")
    with pytest.raises(SetupError, match=r"(?s)cannot load .*onnxdrop_cpu.*onnxdrop doctor"):
        library.register(onnxruntime.SessionOptions())


def test_registering_again_changes_nothing(tmp_path):
    options = onnxruntime.SessionOptions()
    path = onnxdrop.get_library_path("cpu")
    for each in (path, path, shutil.copy(path, tmp_path)):
        options.register_custom_ops_library(each)
    for _ in range(2):
        assert onnxdrop.InferenceSession(MODEL, options).run(None, {})[0].dtype == np.int64


def test_a_session_is_onnxruntimes_own(tmp_path):
    (tmp_path / "model.onnx").write_bytes(MODEL)
    session = onnxdrop.InferenceSession(tmp_path / "model.onnx", disabled_optimizers=["EliminateDropout"])
    assert isinstance(session, onnxruntime.InferenceSession)
    assert session.get_providers() == ["CPUExecutionProvider"]
    session.set_providers(["CPUExecutionProvider"])
    assert session.run(None, {}) != session.run(None, {})


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_forked_processes_draw_different_seeds():
    script = """
import os, sys, onnxruntime, onnxdrop
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxdrop.InferenceSession(sys.stdin.buffer.read(), options)
session.run(None, {})
if os.fork():
    os.wait()
print(session.run(None, {})[0], flush=True)
os._exit(0)
"""
    result = subprocess.run([sys.executable, "-c", script], input=MODEL, capture_output=True, check=True)
    assert len(set(result.stdout.split())) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads an ELF file")
def test_the_library_exports_its_entry_points_and_links_no_framework():
    path = onnxdrop.get_library_path("cpu")
    symbols = subprocess.check_output(["nm", "--dynamic", "--defined-only", path], text=True)
    assert {line.split()[-1] for line in symbols.splitlines()} == {
        "RegisterCustomOps",
        "OnnxdropInstructionSet",
        "OnnxdropLastError",
        "OnnxdropDropout",
        "OnnxdropWindowSparse",
        "OnnxdropWindowSparseGrad",
        "OnnxdropWindowSparseAccumulate",
    }
    linked = subprocess.check_output(["readelf", "--dynamic", path], text=True)
    assert not [name for name in ("libonnxruntime", "libtorch", "libc10", "libgomp") if name in linked]
