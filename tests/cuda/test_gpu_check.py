"""gpu-check's own code, as far as it runs with no GPU."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.gpu_check import __main__ as gpu_check
from benchmarks.gpu_check import dropout, speed
from benchmarks.gpu_check.compare import Case, MismatchError, require_equal
from onnxdrop import get_library_path
from tests.cuda.emulation import EmulatedProvider, EmulatedTorch, HostMemory


def test_without_a_gpu_it_says_so_and_fails():
    # Neither onnx nor onnxruntime is needed to get as far as asking CuPy and PyTorch.
    code = (
        "import runpy, sys; sys.modules.update(onnx=None, onnxruntime=None, torch=None, cupy=None);"
        "runpy.run_module('benchmarks.gpu_check', run_name='__main__')"
    )
    command = [sys.executable, "-c", code, "--library", get_library_path()]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("error: no GPU can be reached")
    assert all(f"- {route}: " in result.stderr for route in ("onnxruntime", "CuPy", "PyTorch"))


def test_a_missing_library_is_an_error(tmp_path, capsys):
    assert gpu_check.main(["--library", str(tmp_path / "absent.so")]) == 1
    assert "there is no CUDA library" in capsys.readouterr().err


def test_equality_is_of_bits_but_for_nan():
    require_equal(np.float32([np.nan, 1]), np.float32([-np.nan, 1]))
    require_equal(np.float32([1.001, 100]), np.float32([1, 100]), tolerance=1e-4)
    for actual, tolerance in ((-0.0, 0), (np.nan, 0), (np.nan, 1e-3), (0.2, 1e-3)):
        with pytest.raises(MismatchError, match="1 of 2 elements differ; element 1"):
            require_equal(np.float32([100, actual]), np.float32([100, 0]), tolerance)


def test_a_wrong_result_is_counted_and_named(capsys):
    good = next(dropout.cases())
    bad = Case(good.node, good.inputs, [np.array(123, np.float32)])
    device = HostMemory(get_library_path("cpu"))
    assert gpu_check.count_failures(device, [("good", good.check), ("bad", bad.check)]) == 1
    assert capsys.readouterr().out.startswith("FAILED bad: 1 of 1 elements differ")


def test_a_write_outside_the_output_is_found():
    class Overrunning(HostMemory):
        def bind(self, node, inputs, outputs):
            return lambda: self.write(outputs[0].view(np.uint8, [1], outputs[0].nbytes), np.zeros(1, np.uint8))

    with pytest.raises(MismatchError, match="wrote outside"):
        next(dropout.cases()).check(Overrunning(None))


def fixed_race(runs):
    for run in runs.values():
        run()
    return {name: 2e-3 if name == "DropoutApply" else 1e-3 for name in runs}


def test_the_whole_command_through_onnxruntime(shim, monkeypatch, capsys):
    monkeypatch.setitem(gpu_check.ROUTES, "onnxruntime", EmulatedProvider)
    # test_through_pytorch runs them all.
    monkeypatch.setattr(gpu_check, "checks", lambda every=gpu_check.checks: list(every())[::-3])
    monkeypatch.setattr(dropout.check_long_tensor, "__defaults__", (3,))
    monkeypatch.setattr(speed, "race", fixed_race)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert gpu_check.main(["--library", str(shim.path), "--megabytes", "1"]) == 0
    out = capsys.readouterr().out
    assert " 0 failed" in out
    assert "| hidden states | float32 | 2 | 100% | 100% | 50% | 1.000 | not measured |" in out
    assert "24 of 36 reach the target of 90%" in out
    assert "| logits of a 21-class map | float32 | 1 | 1.000 | 1.000 | 1.000 |" in out


def test_too_little_memory_for_the_timings_is_an_error(monkeypatch, capsys):
    class Full(HostMemory):
        def allocate(self, size):
            raise MemoryError

    monkeypatch.setitem(gpu_check.ROUTES, "onnxruntime", Full)
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(gpu_check, "checks", list)
    assert gpu_check.main(["--library", get_library_path(), "--megabytes", "1"]) == 1
    out, err = capsys.readouterr()
    assert "SKIPPED more than 2^32 elements" in out
    assert "Lower --megabytes" in err


@pytest.mark.real
def test_through_pytorch(shim, monkeypatch):
    import torch

    monkeypatch.setattr(speed, "race", fixed_race)
    device = EmulatedTorch(shim.path)
    assert gpu_check.count_failures(device, gpu_check.checks()) == 0
    timings = list(speed.measure(device, 1 << 20, torch))
    assert all(timing.seconds.keys() > {"copy", "PyTorch", *speed.OPERATORS} for timing in timings)
    assert len(timings) == 12
