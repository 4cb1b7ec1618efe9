import pytest

import onnxdrop
from tests import surface


@pytest.mark.parametrize("part", [surface.base, pytest.param(surface.extras, marks=pytest.mark.real)])
def test_the_public_surface_is_the_pinned_one(part):
    pinned, found = surface.pinned(part), set(surface.shown(part))
    assert not pinned - found, "programs written against a release use these"
    assert not found - pinned, "if these are meant to be public for good, run `python -m tests.surface`"


def test_pinning_only_appends_what_the_manual_shows(tmp_path):
    def part():
        return ["strip()", "enable()", "enable(0: model)", "enable(keyword: never_shown=)"]

    (tmp_path / "part.txt").write_text("enable()\nenable(0: source)\n")
    for _ in range(2):
        assert surface.pin(part, tmp_path) == ["enable(0: source)"]
        assert (tmp_path / "part.txt").read_text() == "enable()\nenable(0: source)\nstrip()\nenable(0: model)\n"


def test_attributes_that_only_an_instance_shows():
    path = surface.DIGITS
    mc = onnxdrop.MonteCarlo(path)
    assert (mc.outputs, mc.tasks, mc.couples_rows) == (("logits",), {"logits": "classification"}, False)
    source = onnxdrop.data.Source(path.with_suffix(".csv"), mc.inputs)
    assert (source.total, list(source.notices)) == (360, [])
    assert len(onnxdrop.strip(path).report.removed) == 2
