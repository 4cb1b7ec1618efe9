"""Files that others exported, run with the commands of docs/gallery.md."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxdrop
from onnxdrop.cli.app import main
from tests import gallery

pytestmark = pytest.mark.real

PAGE = (Path(__file__).parents[2] / "docs" / "gallery.md").read_text()
# The file, its first output's task, whether the usual rate stays, and the command's flags.
TABLE = re.findall(
    r"^\| `(\S+)`[^|]*\|[^|]*\| (\w+)[^|]*\| (\S+) \| `onnxdrop mc-infer \1 in.npz ?(.*)` \|$", PAGE, re.M
)


def test_the_manual_lists_each_file():
    assert sorted(name for name, *_ in TABLE) == sorted(gallery.PACKAGES)
    assert len({onnx.load(gallery.fetch(name)).producer_name for name in gallery.PACKAGES} - {""}) >= 4


@pytest.mark.parametrize(("name", "task", "usual", "flags"), TABLE, ids=[row[0] for row in TABLE])
def test_a_published_file(name, task, usual, flags, tmp_path, capsys):
    path, feeds = gallery.fetch(name), gallery.inputs(name)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    output, plain = session.get_outputs()[0].name, session.run(None, feeds)[0]
    told = {"task": "classification"} if "--task classification" in flags else {}
    if task == "boxes":
        # tests/real/test_detectors.py checks its objects, and this its raw values.
        assert onnxdrop.MonteCarlo(path).tasks == {output: task}
        told, task = {"task": "regression"}, "regression"
    still = onnxdrop.MonteCarlo(path, 2, rate=0, **told).run(feeds)[output]
    np.testing.assert_allclose(still.mean, plain, atol=1e-4, rtol=1e-4)
    assert still.task == task

    mc = onnxdrop.MonteCarlo(path, 10, row_keys="position", **told)
    estimate = mc.run(feeds)[output]
    rate = mc.predictor.decided.rate
    assert (rate is None) == (usual == "0.1"), rate
    assert kept(still, estimate) > 0.85
    onnxdrop.mc_export(path, samples=10, rate=rate, **told).save(tmp_path / "e.onnx")
    (exported,) = onnxdrop.InferenceSession(tmp_path / "e.onnx").run([f"{output}.mean"], feeds)
    np.testing.assert_allclose(exported, estimate.mean, atol=1e-3, rtol=1e-3)

    np.savez(tmp_path / "in.npz", **feeds)
    words = [
        "mc-infer",
        path,
        tmp_path / "in.npz",
        *flags.split(),
        "--samples",
        10,
        "--seed",
        0,
        "-o",
        tmp_path / "r.npz",
    ]
    with pytest.raises(SystemExit, match=r"^0$"):
        main(list(map(str, words)))
    assert ("chose " in capsys.readouterr().err) == (usual != "0.1")


def kept(plain, sampled):
    """The share of the plain pass's sure answers that the samples keep; for plain values, their correlation."""
    if plain.probs is None:
        return np.corrcoef(plain.mean.ravel(), sampled.mean.ravel())[0, 1]
    sure = plain.probs > 0.9 if (plain.probs > 0.9).any() else plain.probs < 0.1
    return np.mean((sampled.probs[sure] > 0.5) == (plain.probs[sure] > 0.5))
