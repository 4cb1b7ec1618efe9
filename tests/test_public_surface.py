import hashlib

import pytest

import onnxdrop
from tests import surface

# The SHA-256 of each released file. A release adds entries, and none is ever changed.
RELEASED = {
    "f1d8852/base.txt": "97f68831621b4fce25ea67e80a1aa56841759815eef62da9510d9edb0772642a",
    "f1d8852/extras.txt": "9ec01551b9e14c0c871db75f66fef81ea75db9ac4e0ddff9c25cc440005d6d46",
}


@pytest.mark.parametrize("part", [surface.base, pytest.param(surface.extras, marks=pytest.mark.real)])
def test_the_public_surface_is_the_pinned_one(part):
    pinned, found = surface.pinned(part), set(part())
    assert not pinned - found, "programs written against a release use these"
    assert not found - pinned, "if these are meant to be public for good, run `python -m tests.surface`"


def test_the_pins_of_releases_are_as_they_were_released():
    released = (path for path in surface.PINNED.glob("*/*.txt") if path.parent.name != "added")
    assert {
        f"{path.parent.name}/{path.name}": hashlib.sha256(path.read_text().encode()).hexdigest() for path in released
    } == RELEASED, "restore the files from git"


def test_pinning_only_appends(tmp_path):
    def part():
        return ["new()", "kept()", "changed(0: b)", "recent()"]

    before = {"release": "kept()\nlost()\nchanged(0: a)\n", "added": "recent()\nlost_too()\n"}
    for name, text in before.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "part.txt").write_text(text)
    for _ in range(2):
        assert surface.pin(part, tmp_path) == ["changed(0: a)", "lost()", "lost_too()"]
        assert (tmp_path / "release" / "part.txt").read_text() == before["release"]
        assert (tmp_path / "added" / "part.txt").read_text() == before["added"] + "new()\nchanged(0: b)\n"


def test_attributes_that_only_an_instance_shows():
    path = surface.DIGITS
    mc = onnxdrop.MonteCarlo(path)
    assert (mc.outputs, mc.tasks, mc.couples_rows) == (("logits",), {"logits": "classification"}, False)
    source = onnxdrop.data.Source(path.with_suffix(".csv"), mc.inputs)
    assert (source.total, list(source.notices)) == (360, [])
    assert len(onnxdrop.strip(path).report.removed) == 2
