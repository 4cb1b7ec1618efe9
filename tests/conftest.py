import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from onnxdrop.cli.app import main

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

REAL = Path(__file__).parent / "real"


def pytest_ignore_collect(collection_path, config):
    """tests/real imports packages that `make test` does not install."""
    return True if collection_path == REAL and config.option.markexpr == "not real" else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(REAL):
            item.add_marker(pytest.mark.real)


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
