"""No error costs finished work, no run harms another, and nothing is more public than the result."""

import errno
import os
import stat

import numpy as np
import pytest

import onnxdrop
from onnxdrop.errors import InputError, OutputError
from onnxdrop.predict.journal import Journal
from tests.predict.models import linear, read_rows

OPTIONS = ("--seed", 1, "--samples", 3, "--batch-size", 1000)


def table(folder, last="7,8,9"):
    lines = [",".join(map(str, row)) for row in np.random.default_rng(0).normal(size=(20_000, 3)).round(3)]
    (folder / "x.csv").write_text("\n".join([*lines, last]) + "\n")
    return folder / "x.csv"


@pytest.mark.parametrize("suffix", [".npz", ".csv", ".jsonl"])
def test_after_a_bad_last_row_a_resume_can_skip_it(suffix, cli, tmp_path):
    run = ("mc-infer", linear(tmp_path, 2), table(tmp_path, "7,oops,9"), *OPTIONS, "-o")
    assert cli(*run, tmp_path / f"r{suffix}").status == 1
    resumed = cli(*run, tmp_path / f"r{suffix}", "--resume", "--on-error", "skip")
    assert "resumed after" in resumed.err
    assert cli(*run, tmp_path / f"whole{suffix}", "--on-error", "skip").status == 0
    assert (tmp_path / f"r{suffix}").read_bytes() == (tmp_path / f"whole{suffix}").read_bytes()
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("failing", ["journal", "result"])
def test_a_full_disk_costs_no_finished_work(failing, cli, tmp_path, monkeypatch):
    run, write = ("mc-infer", linear(tmp_path, 2), table(tmp_path), *OPTIONS, "-o"), Journal._write

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def filling(self, data):
        write(self, data[: len(data) // 2] if (is_full := self.path.stat().st_size > 200_000) else data)
        if is_full:
            full()

    with monkeypatch.context() as patch:
        patch.setattr(*((Journal, "_write", filling) if failing == "journal" else (os, "replace", full)))
        stopped = cli(*run, tmp_path / "r.npz")
    assert (stopped.status, "No space left" in stopped.err) == (1, True)
    assert "resumed after" in cli(*run, tmp_path / "r.npz", "--resume").err
    assert cli(*run, tmp_path / "whole.npz").status == 0
    assert (tmp_path / "r.npz").read_bytes() == (tmp_path / "whole.npz").read_bytes()


def test_a_run_that_fails_at_once_leaves_a_stopped_one_as_it_was(cli, tmp_path):
    model, rows = linear(tmp_path, 2), table(tmp_path, "7,oops,9")
    cli("mc-infer", model, rows, *OPTIONS, "-o", tmp_path / "r.npz")
    before = (tmp_path / ".r.npz.resume").read_bytes()
    (tmp_path / "bad.csv").write_text("1,2\n")
    assert cli("mc-infer", model, tmp_path / "bad.csv", "-o", tmp_path / "r.npz").status == 1
    assert (tmp_path / ".r.npz.resume").read_bytes() == before


@pytest.mark.parametrize("resume", [False, True])
def test_a_second_run_leaves_a_live_one_alone(resume, tmp_path):
    model, rows, refused = linear(tmp_path, 2), table(tmp_path), []

    def intrude(_):
        with pytest.raises(OutputError, match="another run is writing"):
            onnxdrop.infer(model, rows, output=tmp_path / "r.csv", resume=resume)
        refused.append(True)

    onnxdrop.infer(model, rows, output=tmp_path / "r.csv", batch_size=5000, progress=intrude)
    assert refused
    assert len(read_rows(tmp_path / "r.csv")) == 20_001


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
def test_temporary_files_are_as_private_as_the_result(tmp_path, monkeypatch):
    model, rows, modes = linear(tmp_path, 2), table(tmp_path), set()
    (folder := tmp_path / "out").mkdir()
    (folder / "r.npz").touch(0o600)

    def look(*_):
        modes.update((path.suffix, stat.S_IMODE(path.stat().st_mode)) for path in folder.iterdir())

    monkeypatch.setattr(os, "replace", lambda *paths, replace=os.replace: look() or replace(*paths))
    onnxdrop.infer(model, rows, output=folder / "r.npz", batch_size=1000, progress=look)
    assert len(modes) > 2
    assert {mode for _, mode in modes} == {0o600}


@pytest.mark.parametrize("name", ["x.csv", "x.npy"])
def test_an_input_that_changes_during_a_run_is_an_error(name, tmp_path):
    model, path = linear(tmp_path, 2), tmp_path / name
    np.save(tmp_path / "x.npy", np.loadtxt(table(tmp_path), delimiter=","))

    def change(_):
        with path.open("ab") as file:
            file.write(b"1,2,3\n")

    with pytest.raises(InputError, match="changed"):
        onnxdrop.infer(model, path, output=tmp_path / "r.csv", batch_size=1000, progress=change)
    assert not (tmp_path / "r.csv").exists()
