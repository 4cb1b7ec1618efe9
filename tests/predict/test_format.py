"""Version 1 of the result files. Programs read these names, so a change here needs a new version."""

import json

import numpy as np
import pytest

from tests.data.specs import put
from tests.predict.models import linear, read_csv, read_lines

METADATA = ["format", "version", "onnxdrop", "model", "model_hash", "seed", "samples", "tasks", "settings"]
METADATA += ["notices", "notice_codes"]
RUN = ["report", "output", "row_count", "samples_used", "abstained", "overlays", "skipped"]
RUN += ["ranked_by", "rows"]
STATISTICS = {"mean": "f8 5,2", "variance": "f8 5,2", "std": "f8 5,2", "stderr": "f8 5,2", "samples_used": "i8 5"}
CLASSIFIER = {
    "prediction": "i8 5",
    "confidence": "f8 5",
    "label": "U1 5",
    **STATISTICS,
    "probs": "f8 5,2",
    "entropy": "f8 5",
    "mutual_information": "f8 5",
}


@pytest.fixture
def run(infer, tmp_path):
    rows = put(tmp_path, "rows.csv", "name,a,b,c\n" + "".join(f"r{at},{at},-1,2\n" for at in range(5)))
    return lambda *options: infer(linear(tmp_path, 2, "y"), rows, "--id-column", "name", *options)


@pytest.mark.parametrize(
    ("options", "fields", "columns"),
    [
        (
            ("--task", "classification", "--class-names", "a,b"),
            CLASSIFIER,
            "prediction label confidence entropy mutual_information samples_used probs.a probs.b mean.a mean.b "
            "std.a std.b stderr.a stderr.b",
        ),
        (
            ("--task", "regression"),
            STATISTICS,
            "mean.0 mean.1 std.0 std.1 mean_std max_std samples_used stderr.0 stderr.1",
        ),
        (
            ("--task", "embedding"),
            STATISTICS | {"angular_spread": "f8 5"},
            "angular_spread mean.0 mean.1 std.0 std.1 mean_std max_std samples_used stderr.0 stderr.1",
        ),
    ],
)
def test_names_types_and_shapes(run, tmp_path, options, fields, columns):
    for suffix in ("csv", "npz", "jsonl", "json"):
        run(*options, "-o", tmp_path / f"a.{suffix}")
    table, lines = read_csv(tmp_path / "a.csv"), read_lines(tmp_path / "a.jsonl")
    whole, arrays = json.loads((tmp_path / "a.json").read_text()), dict(np.load(tmp_path / "a.npz"))

    metadata = lines[0].pop("metadata")
    assert (list(metadata), metadata["format"], metadata["version"]) == (METADATA, "onnxdrop.results", 1)
    assert json.loads(table[0]["metadata"]) == json.loads(str(arrays.pop("metadata"))) == metadata
    assert whole == metadata | {"rows": lines}

    assert list(table[0]) == ["row", "id", *(f"y.{name}" for name in columns.split()), "metadata"]
    assert list(lines[0]) == list(arrays)
    assert {name: f"{values.dtype.str[1:]} {','.join(map(str, values.shape))}" for name, values in arrays.items()} == {
        "row": "i8 5",
        "id": "U2 5",
        **{f"y.{name}": layout for name, layout in fields.items()},
    }


def test_printed_json_adds_the_totals(run):
    printed = run("--json", "--rate", 0.5, "--batch-size", 2)
    assert sorted(printed) == sorted(METADATA + RUN)
    assert printed["settings"] == {"rate": 0.5, "task": "auto", "device": "cpu", "batch_size": 2, "id_column": "name"}
