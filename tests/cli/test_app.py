"""What the command does about its surroundings. These need a process of their own."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

MODELS = Path(__file__).parents[2] / "models"
SAMPLE = [sys.executable, "-m", "onnxdrop.cli", "mc-infer", MODELS / "digits.onnx", MODELS / "digits.csv"]


def test_text_that_the_terminal_cannot_show_is_spelled_out(tmp_path):
    names = tmp_path / "names.txt"
    names.write_text("\n".join("零一二三四五六七八九"), encoding="utf-8")
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    done = subprocess.run([*SAMPLE, "--class-names", names], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "\\u4e03" in done.stdout


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_being_terminated_leaves_no_file(tmp_path):
    arguments = [*SAMPLE, "--samples", "1000000", "--batch-size", "1", "-o", tmp_path / "result.csv"]
    with subprocess.Popen(arguments, stderr=subprocess.DEVNULL) as process:
        while not any(tmp_path.iterdir()) and process.poll() is None:
            time.sleep(0.02)
        time.sleep(0.1)
        process.terminate()
    assert process.returncode == 143
    assert not any(tmp_path.iterdir())


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_behind_stdout_is_an_error():
    with open("/dev/full", "w") as full:
        done = subprocess.run([*SAMPLE, "--json"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode
    assert "error: " in done.stderr
    assert "No space left" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(("given", "expected"), [(None, "1"), ("0", "0")])
def test_the_runtimes_telemetry_is_off_unless_asked_for(given, expected):
    script = """
import os, sys
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
os.environ.update({"ORT_DISABLE_TELEMETRY": value for value in sys.argv[1:]})
from onnxdrop.cli.app import main
try:
    main(["--version"])
finally:
    print(os.environ["ORT_DISABLE_TELEMETRY"], "onnxruntime" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script, *filter(None, [given])], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == f"{expected} False"
