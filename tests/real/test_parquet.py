import json
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq
import pytest

from onnxdrop.errors import InputError
from tests.data.specs import open_source, put, values
from tests.predict.models import DIGIT_ROWS, DIGITS, read_lines, tagger

ROWS = [[1.5, 2, 3], [4, 5, -6]]


def parquet(folder, **columns):
    pq.write_table(pa.table(columns), folder / "a.parquet", row_group_size=1)
    return folder / "a.parquet"


@pytest.mark.parametrize(
    "columns",
    [
        {"a": [Decimal("1.5"), Decimal(4)], "b": pa.array([2, 5], pa.int8()), "c": ["3", "-6"]},
        {"x": ROWS, "other": [None, 1]},
        {"features": pa.array(ROWS, pa.list_(pa.float32(), 3))},
        {"a": [1.5, 4], "b": [2, 5], "c": [3, -6], "__index_level_0__": [7, 9]},
    ],
)
def test_columns_of_any_type(tmp_path, columns):
    source = open_source(parquet(tmp_path, name=[10, 11], **columns), id_column="NAME")
    assert (values(source), next(source.batches(2)).ids) == (ROWS, ["10", "11"])


def test_faults(tmp_path):
    with pytest.raises(InputError, match=r"row 2, column 2 \('b'\) is empty"):
        list(open_source(parquet(tmp_path, a=[1, 2], b=[1, None], c=[1, 2])))
    with pytest.raises(InputError, match=r"row 2, column 1 \('x'\) holds a null"):
        list(open_source(parquet(tmp_path, x=[[1, 2, 3], [1, None, 3]])))
    with pytest.raises(InputError, match="as Parquet"):
        open_source(put(tmp_path, "cut.parquet", (tmp_path / "a.parquet").read_bytes()[:-9]))


def test_results_agree_across_formats_in_arrows_readers(cli, tmp_path):
    readers = {"a.parquet": pq.read_table, "a.csv": pyarrow.csv.read_csv, "a.jsonl": pyarrow.json.read_json}
    for name in ("a.npz", *readers):
        assert cli("mc-infer", DIGITS, DIGIT_ROWS, "--seed", 3, "-o", tmp_path / name).status == 0
    with np.load(tmp_path / "a.npz") as stored:
        for name, read in readers.items():
            np.testing.assert_allclose(read(tmp_path / name)["logits.entropy"], stored["logits.entropy"], rtol=1e-8)
        table = pq.read_table(tmp_path / "a.parquet")
        assert table["logits.probs"].to_pylist() == stored["logits.probs"].tolist()
        assert table.schema.metadata[b"onnxdrop"].decode() == stored["metadata"]


def test_rows_of_different_lengths_in_and_out(cli, tmp_path):
    run = ("mc-infer", tagger(tmp_path), parquet(tmp_path, input_ids=[[1, 2], [3], [4, 5]]), "--seed", 3)
    for name in ("out.parquet", "out.jsonl"):
        assert cli(*run, "--keep-samples", "--class-names", "O,B,I", "-o", tmp_path / name).status == 0
    lines, table = read_lines(tmp_path / "out.jsonl"), pq.read_table(tmp_path / "out.parquet")
    assert json.loads(table.schema.metadata[b"onnxdrop"]) == lines[0].pop("metadata")
    assert table.to_pylist() == lines
