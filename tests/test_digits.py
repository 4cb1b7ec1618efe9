import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

MODELS = Path(__file__).parents[1] / "models"


def accuracy(folder):
    x = np.loadtxt(folder / "digits.csv", np.float32, delimiter=",")
    (logits,) = ReferenceEvaluator(onnx.load(folder / "digits.onnx")).run(["logits"], {"x": x})
    return np.mean(logits.argmax(axis=1) == np.loadtxt(folder / "digits-labels.csv"))


def test_the_model_scores_what_its_page_says():
    assert f"gets {round(accuracy(MODELS) * 360)} of the 360" in (MODELS / "README.md").read_text()


@pytest.mark.real
def test_the_script_rebuilds_the_files(tmp_path):
    runpy.run_path(str(MODELS / "build_digits.py"))["main"](tmp_path)
    for name in ("digits.csv", "digits-labels.csv"):
        assert (tmp_path / name).read_bytes() == (MODELS / name).read_bytes()
    # The weights' last bits depend on the BLAS.
    assert accuracy(tmp_path) == pytest.approx(accuracy(MODELS), abs=0.01)
