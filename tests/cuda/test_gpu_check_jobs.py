"""gpu-check's whole jobs, with the CPU in the GPU's place."""

import sys
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.gpu_check import __main__ as gpu_check
from benchmarks.gpu_check import jobs
from benchmarks.gpu_check.compare import MismatchError
from benchmarks.gpu_check.placement import Placement, profiled
from onnxdrop import MonteCarlo
from onnxdrop.engine.resident import ResidentExecutor
from onnxdrop.runtime.providers import CPU, CUDA
from tests.mc.graphs import classifier, normal


@pytest.fixture
def untimed(monkeypatch):
    monkeypatch.setattr(jobs, "_seconds", lambda run: 1e-3)
    monkeypatch.setattr(jobs, "TILES", (15,))


@pytest.mark.real
@pytest.mark.parametrize("name", gpu_check.JOBS)
def test_a_job_is_checked_beside_its_peers(untimed, capsys, name):
    assert gpu_check.main(["--device", "cpu", "--jobs", name]) == 0
    out = capsys.readouterr().out
    assert "No figure below is a GPU's" in out
    assert "SKIPPED" not in out
    assert out.count("| 0 | the step is replayed as a CUDA graph |") == 3
    assert out.count("tiles of 15 | 1.00 |") == 2


@pytest.mark.real
def test_other_masks_fail_in_every_precision(untimed, capsys, monkeypatch):
    share = ResidentExecutor.share
    monkeypatch.setattr(ResidentExecutor, "share", lambda machine, feeds, ids: share(machine, feeds, ids + 1))
    assert gpu_check.main(["--device", "cpu", "--jobs", "u-net"]) == 1
    out = capsys.readouterr().out
    assert all(f"FAILED u-net in {precision}: its mean is" in out for precision in jobs.LIMITS)


@pytest.mark.real
def test_a_missing_package_is_named(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert jobs.count_failures(["distilbert"], "cpu") == 0
    assert "SKIPPED distilbert: it needs transformers" in capsys.readouterr().out


def test_nan_is_a_wrong_result():
    [good] = MonteCarlo(classifier()).run({"x": normal(2, 6)}).values()
    assert jobs.error_of(good, good, [0, 1], 0.01) == 0
    with pytest.raises(MismatchError, match="its entropy is nan"):
        jobs.error_of(replace(good, entropy=good.entropy * np.nan), good, [0, 1], 0.01)


def test_nodes_on_another_provider_are_named(tmp_path):
    with jobs._standing_in(), profiled(tmp_path) as placement:
        MonteCarlo(classifier(), device="cuda").run({"x": normal(2, 6)})
    placement.require(CPU)
    with pytest.raises(MismatchError, match=f"Accumulate on {CPU}, Add on {CPU}, Dropout on {CPU}"):
        placement.require(CUDA)
    with pytest.raises(MismatchError, match="the profile shows no"):
        Placement().require(CUDA)
