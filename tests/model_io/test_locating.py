"""MODEL as a file, a folder or a Hugging Face name. tests/real/test_hub.py has those that are fetched."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnxdrop
from onnxdrop import model_io
from onnxdrop.errors import ModelError
from onnxdrop.model_io.choosing import plain_file
from tests.predict.models import DIGIT_LABELS, DIGIT_ROWS, DIGITS

VARIANTS = ["_quantized", "_fp16", "_q4f16", "_O3", "_qint8_avx512_vnni", ".stripped", "-int8", ".opt"]


@given(
    st.sampled_from(["model", "net", "yolo11n-seg", "onnx/encoder_model"]),
    st.sets(st.sampled_from(VARIANTS)),
    st.data(),
)
def test_the_plain_file_is_taken_among_any_variants(name, variants, data):
    files = data.draw(st.permutations(["README.md", *(f"{name}{end}.onnx" for end in ("", *variants))]))
    assert plain_file(files, "folder", "/") == f"{name}.onnx"


@pytest.mark.parametrize(
    "files", [["yolo11n.onnx", "yolo11n-seg.onnx"], ["model_fp16.onnx", "model_int8.onnx"], ["a.onnx", "onnx/a.onnx"]]
)
def test_files_of_which_none_is_the_plain_one_are_listed(files):
    with pytest.raises(ModelError, match="several ONNX files") as caught:
        plain_file(files, "folder", "/")
    assert all(name in str(caught.value) for name in files)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("published/onnx").mkdir(parents=True)
    shutil.copy(DIGITS, "published/onnx/model.onnx")
    Path("published/onnx/model_quantized.onnx").write_text("not read")
    return "published"


def test_every_command_takes_a_folder(folder, cli):
    labelled = [DIGIT_ROWS, "--labels", DIGIT_LABELS, "--samples", 4]
    for command, *rest in (
        ["inspect"],
        ["strip"],
        ["enable", "-o", "enabled.onnx"],
        ["mc-export", "-o", "mc.onnx"],
        ["mc-infer", DIGIT_ROWS],
        ["select", DIGIT_ROWS, "-n", 2],
        ["calibrate", *labelled, "-o", "c.json"],
        ["evaluate", *labelled],
        ["drift", DIGIT_ROWS, "--calibration", "c.json"],
    ):
        outcome = cli(command, folder, *rest)
        assert outcome.status == 0, outcome.err
    assert Path("published/onnx/model.stripped.onnx").exists()
    assert onnxdrop.MonteCarlo(Path(folder)).model_hash == onnxdrop.MonteCarlo(DIGITS).model_hash


def test_nothing_is_written_into_the_hubs_cache_by_default(tmp_path, cli, monkeypatch):
    snapshot = tmp_path / "hub/models--some--net/snapshots/abc"
    snapshot.mkdir(parents=True)
    shutil.copy(DIGITS, snapshot / "model.onnx")
    monkeypatch.chdir(tmp_path)
    assert json.loads(cli("strip", snapshot, "--json").out)["output"] == "net.stripped.onnx"
    assert [path.name for path in snapshot.iterdir()] == ["model.onnx"]


@pytest.mark.parametrize(
    "name",
    ["modle", "published/modle", "pubished/model.onnx", "pubished/model.onx", "./a1/b", "a1/b/c", Path("some/net")],
)
def test_a_mistyped_path_is_not_looked_for_on_the_hub(name, folder, monkeypatch):
    monkeypatch.setattr(model_io.hub, "fetch", lambda *_: pytest.fail("it asked the hub"))
    with pytest.raises(ModelError, match="does not exist"):
        model_io.load(name)


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("timm/resnet18.a1_in1k", ("timm/resnet18.a1_in1k", None)),
        ("my/net-1.5:onnx/a.onnx", ("my/net-1.5", "onnx/a.onnx")),
    ],
)
def test_a_name_that_is_no_path_is_the_hubs(name, wanted, monkeypatch):
    monkeypatch.setattr(model_io.hub, "fetch", lambda *given: DIGITS if given == wanted else None)
    assert model_io.load(name).neighbours.repository == wanted[0]
