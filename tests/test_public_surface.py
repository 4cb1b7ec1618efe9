import pytest

import onnxdrop
from tests import surface


@pytest.mark.parametrize("part", [surface.base, pytest.param(surface.extras, marks=pytest.mark.real)])
def test_the_public_surface_is_the_pinned_one(part):
    pinned, found = set((surface.PINNED / f"{part.__name__}.txt").read_text().splitlines()), set(part())
    assert not pinned - found, "programs written against a release use these"
    assert not found - pinned, "if these are meant to be public for good, run `python -m tests.surface`"


def test_attributes_that_only_an_instance_shows():
    path = surface.PINNED.parents[1] / "models" / "digits.onnx"
    mc = onnxdrop.MonteCarlo(path)
    assert (mc.outputs, mc.tasks, mc.couples_rows) == (("logits",), {"logits": "classification"}, False)
    source = onnxdrop.data.Source(path.with_suffix(".csv"), mc.inputs)
    assert (source.total, list(source.notices)) == (360, [])
    assert len(onnxdrop.strip(path).report.removed) == 2
