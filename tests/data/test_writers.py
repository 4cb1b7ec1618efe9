import csv
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from onnxdrop.cells import objects
from onnxdrop.data import write_results
from onnxdrop.errors import OnnxdropError, OptionError, OutputError
from onnxdrop.writers.digits import spelled
from tests.predict.models import read_rows

METADATA = {"format": "onnxdrop.results", "version": 1, "seed": 7}
FIRST = {"row": np.arange(2), "id": np.array(["a", 'b,"c"'], object), "y.mean": np.array([[0.1, 2], [np.nan, -4]])}
SECOND = {"row": np.array([2]), "id": np.array(["é\nlonger"], object), "y.mean": np.array([[1e-30, 1 / 3]])}
THING = np.dtype([("label", object), ("start", np.int64), ("score", np.float64), ("box", np.float64, (2,))])
THINGS = [
    [],
    [],
    [
        {"label": '=é,"', "start": 3, "score": 0.5, "box": [1, 2]},
        {"label": "007", "start": 0, "score": 1, "box": [3, 4]},
    ],
    [],
    [{"label": "longer text", "start": 9, "score": 0.25, "box": [5, 6]}],
]
FOUND = objects([np.array([tuple(thing.values()) for thing in row], THING) for row in THINGS])


def written(path, *blocks, row_axes=None):
    with write_results(path, {"seed": 7}, row_axes) as write:
        for block in blocks:
            write(block)
    return path


def test_csv_is_a_stored_format(tmp_path):
    assert written(tmp_path / "a.csv", FIRST, SECOND).read_text("utf-8") == (
        "row,id,y.mean.0,y.mean.1,metadata\n"
        '0,"a",0.1,2,"{""format"": ""onnxdrop.results"", ""version"": 1, ""seed"": 7}"\n'
        '1,"b,""c""",nan,-4,\n'
        '2,"é\nlonger",1e-30,0.333333333,\n'
    )


def test_json_formats_are_stored_formats(tmp_path):
    rows = [
        {"row": 0, "id": "a", "y.mean": [0.1, 2]},
        {"row": 1, "id": 'b,"c"', "y.mean": [None, -4]},
        {"row": 2, "id": "é\nlonger", "y.mean": [1e-30, 1 / 3]},
    ]
    assert json.loads(written(tmp_path / "a.json", FIRST, SECOND).read_text()) == METADATA | {"rows": rows}
    lines = written(tmp_path / "a.jsonl", FIRST, SECOND).read_text().splitlines()
    assert list(map(json.loads, lines)) == [rows[0] | {"metadata": METADATA}, *rows[1:]]


def test_npz_is_a_stored_format(tmp_path):
    with np.load(written(tmp_path / "a.npz", FIRST, SECOND), allow_pickle=False) as stored:
        assert list(stored) == ["row", "id", "y.mean", "metadata"]
        assert json.loads(str(stored["metadata"])) == METADATA
        for name in FIRST:
            np.testing.assert_array_equal(stored[name], np.concatenate([FIRST[name], SECOND[name]]))
    assert [path.name for path in tmp_path.iterdir()] == ["a.npz"]


@pytest.mark.parametrize(
    "suffix", [".csv", ".tsv", ".json", ".jsonl", ".npz", pytest.param(".parquet", marks=pytest.mark.real)]
)
def test_lists_of_records_of_any_length(tmp_path, suffix):
    path = written(tmp_path / f"a{suffix}", {"things": FOUND[:2]}, {"things": FOUND[2:]})
    if suffix == ".npz":
        with np.load(path, allow_pickle=False) as stored:
            flat = zip(*(stored[f"things.{name}"].tolist() for name in THING.names), strict=True)
            found = [
                [dict(zip(THING.names, next(flat), strict=True)) for _ in range(n)] for n in stored["things.count"]
            ]
    else:
        found = [row["things"] for row in read_rows(path)]
    assert (list(map(json.loads, found)) if suffix.endswith("sv") else found) == THINGS


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_npz_pads_rows_and_restores_their_axis(tmp_path, axis):
    short, long = np.arange(12.0).reshape(2, 3, 2), np.arange(12.0).reshape(1, 3, 4)
    path = written(tmp_path / "a.npz", {"y": short}, {"y": long}, row_axes={"y": axis})
    expected = np.concatenate([np.pad(short, ((0, 0), (0, 0), (0, 2)), constant_values=np.nan), long])
    with np.load(path) as stored:
        np.testing.assert_array_equal(stored["y"], np.moveaxis(expected, 0, axis))
        assert stored["y.shape"].tolist() == [[3, 2], [3, 2], [3, 4]]


@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
def test_formulas_stay_text(tmp_path, suffix):
    formulas = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", "\r=1", "  =1", "\uff1d1", "-1+1"]
    harmless = ["-5", "+1.5", "a=b", "x;=1"]
    path = written(tmp_path / f"a{suffix}", {"=name": np.array(formulas + harmless, object)})
    with path.open(newline="", encoding="utf-8") as file:
        cells = [row[0] for row in csv.reader(file, delimiter="," if suffix == ".csv" else "\t")]
    assert cells == [f"'{text}" for text in ["=name", *formulas]] + harmless
    assert '"x;=1"' in path.read_text("utf-8")


@pytest.mark.parametrize("suffix", [".csv", ".npz", ".json", ".jsonl"])
def test_an_interrupted_run_leaves_the_old_file_and_nothing_else(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    path.write_text("old")

    def interrupted():
        with write_results(path, {}) as write:
            write(FIRST)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_what_cannot_be_written(tmp_path):
    with pytest.raises(OptionError, match="cannot tell the format"):
        written(tmp_path / "a.xlsx", FIRST)
    with pytest.raises(OutputError, match="differ in their columns"):
        written(tmp_path / "a.csv", {"y": np.ones((1, 2))}, {"y": np.ones((1, 3))})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ([], "no rows"),
        ([{"y": np.ones((0, 2))}], "no rows"),
        ([{"row": [0, 1], "y.samples": np.ones((30, 2))}], "rows first"),
        ([{"y": 1.0}], "rows first"),
        ([{"y": [1]}, {"z": [1]}], "columns of the first"),
        ([{"y": [1]}, {"y": [[1]]}], "same ranks"),
        ([{"metadata": [1]}], "belongs to the file format"),
    ],
)
def test_columns_that_would_make_a_misleading_file(tmp_path, blocks, message):
    with pytest.raises(OnnxdropError, match=message):
        written(tmp_path / "a.npz", *blocks)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("metadata", [{"version": 2}, {"rows": 3}, {"seed": np.int64(7)}])
def test_metadata_that_cannot_be_stored(tmp_path, metadata):
    with pytest.raises(OptionError, match="metadata"), write_results(tmp_path / "a.json", metadata):
        pass


@given(arrays(np.float64, array_shapes(min_dims=2, max_dims=2), elements=st.floats() | st.floats(-10, 10, width=32)))
def test_floats_are_spelled_with_nine_digits(table):
    cells = [line.split("\t") for line in spelled(table, "\t")]
    np.testing.assert_allclose(np.array(cells, float), np.char.mod("%.9g", table).astype(float), rtol=1.1e-8)
    for cell in (cell for row in cells for cell in row):
        assert len(cell.partition("e")[0].replace(".", "").strip("-0")) <= 9
        assert not cell.endswith(".0")


def test_every_float32_comes_back_from_its_digits():
    values = np.random.default_rng(0).integers(0, 0x7F800000, (400, 50), np.uint32).view(np.float32)
    np.testing.assert_array_equal(np.loadtxt(spelled(np.float64(values), ","), np.float32, delimiter=","), values)
