"""A run that is killed goes on with --resume, and gives the file of one whole run."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.predict.models import linear, read_rows
from tests.predict.test_bad_rows import FORMATS, table

# One process for all the kills: each is a fork that dies as it is about to start a batch.
KILLED = """
import json, os, signal, sys
from onnxdrop.cli.app import main
from onnxdrop.predict.loop import Loop
import onnxdrop.predict.job

run = Loop.run
def dying(self, batch, *more):
    if batch.rows[-1] >= row:
        os.kill(os.getpid(), number)
    return run(self, batch, *more)
Loop.run = dying
for row, number, arguments in json.loads(sys.argv[1]):
    if not os.fork():
        main(arguments)
    print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def kill(*runs):
    plan = json.dumps([(row, number, ["mc-infer", *map(str, arguments)]) for row, number, arguments in runs])
    done = subprocess.run([sys.executable, "-c", KILLED, plan], capture_output=True, text=True, check=True)
    assert [int(status) for status in done.stdout.split()] == [
        -number if number == signal.SIGKILL else 128 + number for _, number, _ in runs
    ], done.stderr


@pytest.mark.parametrize("suffix", [*FORMATS, ".tsv"])
def test_a_resumed_run_gives_the_same_file(tmp_path, cli, suffix):
    options = ("--id-column", "name", "--keep-columns", "note", "--on-error", "skip", "--samples", 4, "--seed", 1)
    command = (linear(tmp_path, 4), table(tmp_path, 9000, [0, 5, 4000, 8999]), *options, "--top", 5, "--resume", "-o")
    whole = cli("mc-infer", *command, tmp_path / f"whole{suffix}")
    points = {"a": [1], "b": [100], "c": [8998], "d": [300, 5000, 8998]} if suffix == ".npz" else {"d": [300, 8998]}
    kill(*((row, signal.SIGKILL, (*command, tmp_path / (name + suffix))) for name in points for row in points[name]))
    for name in points:
        assert not (tmp_path / (name + suffix)).exists()
        done = cli("mc-infer", *command, tmp_path / (name + suffix))
        assert (tmp_path / (name + suffix)).read_bytes() == (tmp_path / f"whole{suffix}").read_bytes()
        assert done.out.replace(name + suffix, f"whole{suffix}") == whole.out
        assert ("resumed after 4,352 rows" in done.err) == (name in "cd")
    assert not list(tmp_path.glob(".*"))


@pytest.fixture
def stopped(tmp_path):
    """The command of a run with a drawn seed, which was stopped after some rows."""
    np.save(tmp_path / "x.npy", np.random.default_rng(0).standard_normal((700, 3)).astype(np.float32))
    command = (linear(tmp_path, 4), tmp_path / "x.npy", "--batch-size", 100, "-o", tmp_path / "r.json")
    kill((650, signal.SIGTERM, command))
    return ("mc-infer", *command, "--resume")


def test_a_drawn_seed_lasts_and_a_torn_entry_is_dropped(tmp_path, cli, stopped):
    (journal,) = tmp_path.glob(".*")
    journal.write_bytes(journal.read_bytes()[:-7])
    assert "resumed after 400 rows" in cli(*stopped).err
    resumed = read_rows(tmp_path / "r.json")
    assert cli(*stopped[:-1], "--seed", json.loads((tmp_path / "r.json").read_text())["seed"]).status == 0
    assert read_rows(tmp_path / "r.json") == resumed


def test_any_change_is_refused_and_loses_nothing(tmp_path, cli, stopped):
    for option in (("--samples", 5), ("--seed", 4), ("--rate", 0.2), ("--class-names", "a,b,c,d"), ("--keep-samples",)):
        assert "a setting changed" in cli(*stopped, *option).err
    for name, what, change in (("x.npy", "an input", lambda path: np.save(path, np.load(path)[::-1])),
                               ("model.onnx", "the model", lambda path: linear(path.parent, 5))):  # fmt: skip
        before = (tmp_path / name).read_bytes()
        change(tmp_path / name)
        done = cli(*stopped)
        assert (done.status, f"{what} changed" in done.err) == (1, True)
        (tmp_path / name).write_bytes(before)
    assert "resumed after 500 rows" in cli(*stopped).err
