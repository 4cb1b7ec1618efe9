import functools
import gc
import os
import random
import secrets
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import typer.main
from hypothesis import settings

from onnxdrop.cli.app import main

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# Without this, Ray swaps a loopback address for the machine's own. It reads it once, in whichever test imports it.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

# A run without a seed draws one. Here each test and fixture draws the same ones every time, so none fails by chance.
SEEDS = random.Random()
secrets.randbits = SEEDS.getrandbits

# Typer would build every command's options anew for each of some thousand calls.
typer.main.get_command = functools.cache(typer.main.get_command)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

REAL = Path(__file__).parent / "real"


def pytest_configure(config):
    """Each of xdist's workers keeps to its own cores, since threads that spin would hold up the others."""
    if hasattr(config, "workerinput") and hasattr(os, "sched_setaffinity"):
        worker, count = int(config.workerinput["workerid"][2:]), config.workerinput["workercount"]
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[worker::count] or cores)


def pytest_collection_finish():
    """Modules and test cases last for the whole run, so the garbage collector need not go through them again."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_ignore_collect(collection_path, config):
    """tests/real imports packages that `make test` does not install."""
    return True if collection_path == REAL and config.option.markexpr == "not real" else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(REAL):
            item.add_marker(pytest.mark.real)


def seed_for(name):
    """What a test draws must not depend on which tests its worker ran before it."""
    SEEDS.seed(name)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef):
    seed_for(fixturedef.argname)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    seed_for(item.name)


@dataclass(frozen=True)
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capfd):
    """Run the command line in this process. Output that native code writes is captured too."""

    def run(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code or 0, *capfd.readouterr())

    return run
