"""Data frames of pandas, polars and Arrow as input, and the types of cells in workbooks and Parquet files."""

import datetime

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from onnx import numpy_helper, parser

import onnxdrop
from onnxdrop.errors import InputError
from tests.data.specs import open_source, spec, values

GENERATOR = np.random.default_rng(0)
X = GENERATOR.normal(size=(300, 4)).astype(np.float32)
WEIGHTS = GENERATOR.normal(size=(4, 3)).astype(np.float32)
Y = (X @ WEIGHTS + GENERATOR.gumbel(size=(300, 3)) / 3).argmax(1)
MODEL = parser.parse_model(
    '<ir_version: 8, opset_import: ["": 15]> g (float[n,4] x) => (float[n,3] logits) '
    "{ p = Constant<value = float {0.05}>() d = Dropout(x, p) logits = MatMul(d, w) }"
)
MODEL.graph.initializer.append(numpy_helper.from_array(WEIGHTS, "w"))
FRAME = pd.DataFrame(X, columns=list("abcd"), index=pd.Index([f"k{at}" for at in range(300)], name="key"))
COLUMNS = dict(zip("abcd", X.T, strict=True))
KINDS = {
    "pandas": (FRAME, pd.Series(Y, FRAME.index)),
    "pandas, numbered": (pd.DataFrame(X), pd.DataFrame(Y)),
    "pandas, nullable": (FRAME.astype("Float32"), pd.Series(Y, dtype="Int8")),
    "pandas, of two types": (FRAME.astype({"a": "float64"}), pd.Series(Y, dtype="category")),
    "polars": (pl.DataFrame(COLUMNS), pl.Series(Y)),
    "polars, lazy": (pl.LazyFrame(COLUMNS), pl.DataFrame({"label": Y})),
    "arrow": (pa.table(COLUMNS), pa.chunked_array([Y[:7], Y[7:]])),
    "arrow, a batch": (pa.record_batch(COLUMNS), pa.array(Y)),
}
DOUBLES = [spec("n", 2, dtype="float64")]


@pytest.mark.parametrize("kind", KINDS)
def test_every_function_takes_a_frame_as_it_takes_arrays(kind, tmp_path):
    def answers(inputs, labels):
        calibration = onnxdrop.calibrate(MODEL, inputs, labels, seed=0)
        sampler = onnxdrop.MonteCarlo(MODEL, seed=0)
        onnxdrop.infer(MODEL, inputs, seed=0, output=tmp_path / "r.npz")
        return (
            onnxdrop.infer(MODEL, inputs, calibration=calibration).rows,
            onnxdrop.select(sampler, inputs, 5).rows,
            np.load(tmp_path / "r.npz")["logits.entropy"].tolist(),
            sampler.run(inputs)["logits"].entropy.tolist(),
            sampler.run_plain(inputs)["logits"].tolist(),
            onnxdrop.evaluate(MODEL, inputs, labels, seed=0, ood=inputs).metrics["accuracy"],
        )

    assert answers(*KINDS[kind]) == answers({"x": X}, Y)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_frames_columns_are_found_by_name(convert):
    calibration = onnxdrop.calibrate(MODEL, convert(COLUMNS | {"truth": Y}), "truth", seed=0)
    later = convert({name: COLUMNS[name][::-1] + 3 * (name == "c") for name in "dcba"})
    assert list(onnxdrop.drift(MODEL, later, calibration).columns) == ["c"]


def test_results_come_back_with_the_frames_index():
    found = onnxdrop.infer(MODEL, FRAME, seed=0).to_pandas()
    pd.testing.assert_index_equal(found.index, FRAME.index)
    assert (found["logits.prediction"] == (X @ WEIGHTS).argmax(1)).mean() > 0.95
    for some in (onnxdrop.select(MODEL, FRAME, 4, seed=0), onnxdrop.infer(MODEL, FRAME, top=4, seed=0)):
        assert list(some.to_pandas().index) == [f"k{row['row']}" for row in some.rows]
    nested = FRAME.set_index(pd.MultiIndex.from_product([range(100), list("xyz")]))
    pd.testing.assert_index_equal(onnxdrop.infer(MODEL, nested).to_pandas().index, nested.index)
    assert list(onnxdrop.infer(MODEL, pl.DataFrame(COLUMNS)).to_pandas().index) == list(range(300))


def test_a_frames_index_can_be_the_id_column():
    assert [row["id"] for row in onnxdrop.infer(MODEL, FRAME[:2], id_column="key").rows] == ["k0", "k1"]


def test_cells_that_hold_whole_rows():
    for frame in (pd.DataFrame({"x": list(X)}), pl.DataFrame({"x": X}), pa.table({"x": X.tolist()})):
        assert values(open_source(frame, [spec("n", 4)])) == X.tolist()


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "several columns named 'a'"),
        (pd.DataFrame({"a": [], "b": []}), "holds no rows"),
        (pd.DataFrame({"a": [5, 2], "b": pd.array([1, None], "Int64")}), r"row 2, column 2 \('b'\) is empty"),
        (pl.DataFrame({"a": [5, 2], "b": [1.5, None]}), r"row 2, column 2 \('b'\) holds nan"),
        (pd.DataFrame({"a": [5], "b": pd.to_datetime(["2024-05-01"])}), "column 2 .* not a finite number"),
        (pd.DataFrame({"a": [5], "b": pd.to_timedelta([3], "ns")}), "column 2 .* not a finite number"),
    ],
)
def test_a_bad_frame_is_an_error_that_names_the_place(frame, message):
    with pytest.raises(InputError, match=message):
        values(open_source(frame, DOUBLES))


def workbook(path, *rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize("decimal", [",", None])
def test_a_workbooks_cells_keep_their_types(tmp_path, decimal):
    rows = [[1001, 1.234, "2,5", 0.5], [datetime.datetime(2024, 5, 1), True, 1e-7, 1.125]]
    path = workbook(tmp_path / "a.xlsx", ["Measured in May"], [], ["id", "a", "b", "y"], *rows)
    source = open_source(path, DOUBLES, decimal=decimal, id_column="id", label_column="y")
    assert values(source) == [[1.234, 2.5], [1, 1e-7]]
    assert next(source.batches(2)).ids == ["1001", "2024-05-01"]
    assert source.labels().tolist() == [0.5, 1.125]


def test_a_date_in_a_workbook_is_no_number(tmp_path):
    path = workbook(tmp_path / "a.xlsx", ["a", "b"], [1.5, 2], [3, datetime.date(2024, 5, 1)])
    with pytest.raises(InputError, match=r"row 2 \(line 3\), column 2 \('b'\) holds '2024-05-01'"):
        values(open_source(path, DOUBLES))


def test_a_number_in_parquet_has_no_decimal_mark(tmp_path):
    pd.DataFrame({"a": [1.234], "b": ["2,5"]}).to_parquet(tmp_path / "a.parquet")
    assert values(open_source(tmp_path / "a.parquet", DOUBLES, decimal=",")) == [[1.234, 2.5]]


@pytest.mark.parametrize("ids", [range(101, 104), range(9, 0, -3), [5, 6, 9]])
def test_a_parquet_files_index_is_no_feature_and_can_name_the_rows(tmp_path, ids):
    frame = pd.DataFrame({"a": [7.0, 3, 5], "b": [2.0, 4, 6]}, pd.Index(ids, name="patient"))
    frame.to_parquet(path := tmp_path / "a.parquet")
    assert values(open_source(path, DOUBLES)) == frame.to_numpy().tolist()
    assert next(open_source(path, DOUBLES, id_column="patient").batches(3)).ids == list(map(str, ids))
