import json
import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest

from onnxdrop.data import Source
from onnxdrop.errors import InputError
from tests.data.specs import THREE, open_source, put, spec, values

X = np.arange(15, dtype=np.float32).reshape(5, 3)
PAIR = [spec("n", 3), spec("n", name="k", dtype="int64")]


def saved(folder, array, name="a.npy"):
    np.save(folder / name, array)
    return folder / name


@pytest.mark.parametrize("array", [X, np.asfortranarray(X), X.astype(">f8"), X.astype(np.uint8)], ids=range(4))
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_any_layout_in_any_container(tmp_path, array, save):
    path = tmp_path / ("a.npy" if save is np.save else "a.npz")
    save(path, array)
    source = open_source(path)
    assert (values(source), source.total) == (X.tolist(), 5)
    assert {batch.inputs["x"].dtype for batch in source} == {np.dtype(np.float32)}


@pytest.mark.parametrize("content", [X.tolist(), {"x": X.tolist()}])
def test_json(tmp_path, content):
    assert values(open_source(put(tmp_path, "a.json", json.dumps(content).encode("utf-8-sig")))) == X.tolist()


def test_onnx_tensors_find_their_inputs_by_name(tmp_path):
    paths = [
        put(tmp_path, f"input_{at}.pb", onnx.numpy_helper.from_array(array, name).SerializeToString())
        for at, (name, array) in enumerate({"k": np.arange(5, dtype=np.int32), "x": X}.items())
    ]
    source = open_source(paths, PAIR)
    assert (values(source), values(source, "k")) == (X.tolist(), [0, 1, 2, 3, 4])
    assert values(open_source(paths[1])) == X.tolist()


@pytest.mark.parametrize(
    ("shape", "expected", "batch"),
    [
        ((3,), ("n", 3), (1, 3)),
        ((7, 3), (1, 3), (7, 3)),
        ((7,), ("n", 1), (7, 1)),
        ((7, 1), ("n",), (7,)),
        ((7,), ("n", "length"), (1, 7)),
        ((4, 4), ("n", 1, 4, 4), (1, 1, 4, 4)),
        ((4, 4, 4), ("n", 1, 4, 4), (4, 1, 4, 4)),
        ((1, 4, 4), ("n", 1, 4, 4), (1, 1, 4, 4)),
        ((3, 4, 5), ("n", 3, "h", "w"), (1, 3, 4, 5)),
        ((), ("n",), (1,)),
    ],
)
def test_missing_axes_are_added(tmp_path, shape, expected, batch):
    (found,) = open_source(saved(tmp_path, np.ones(shape)), [spec(*expected)]).batches(99)
    assert found.inputs["x"].shape == batch


@pytest.mark.parametrize(
    ("array", "wanted", "message"),
    [
        (np.ones((2, 4)), spec("n", 3), r"expects float32 \[n, 3\], but .* holds float64 \[2, 4\]"),
        (np.ones(6), spec("n", 3), r"holds float64 \[6\]"),
        (np.ones((3, 5)), spec("n", 3), "transpose it"),
        (np.ones((2, 8, 8, 3)), spec("n", 3, 8, 8), r"channels seem to be last: transpose with \(0, 3, 1, 2\)"),
        (np.ones((2, 3), complex), spec("n", 3), "holds complex128"),
        (np.array([["1", "2", "3"]]), spec("n", 3), "holds <U1 .* That is text"),
        (np.array([1, 1e39]), spec("n"), "row 2 .* float32 cannot hold"),
        (np.array([1, 2.5]), spec("n", dtype="int64"), "row 2 .* 2.5"),
        (np.array([np.nan]), spec("n", dtype="int64"), "nan"),
        (np.array([2**31]), spec("n", dtype="int32"), "2147483648"),
        (np.array([-1]), spec("n", dtype="uint64"), "-1"),
        (np.array([2]), spec("n", dtype="bool"), "bool cannot hold"),
        (np.ones((0, 3)), spec("n", 3), "holds no rows"),
    ],
)
def test_an_array_that_does_not_fit(tmp_path, array, wanted, message):
    with pytest.raises(InputError, match=message):
        values(open_source(saved(tmp_path, array), [wanted]))


def test_floats_round_to_bfloat16(tmp_path):
    (batch,) = open_source(saved(tmp_path, X), [spec("n", 3, dtype=ml_dtypes.bfloat16)]).batches(9)
    assert batch.inputs["x"].dtype == ml_dtypes.bfloat16
    assert batch.inputs["x"].astype(np.float32).tolist() == X.tolist()


def test_rows_on_another_axis_and_a_shared_input(tmp_path):
    steps = np.arange(30.0).reshape(2, 5, 3)
    np.savez_compressed(tmp_path / "a.npz", x=steps, scale=2)
    source = open_source(tmp_path / "a.npz", [spec("t", "n", 3, row_axis=1), spec(name="scale", row_axis=None)])
    batches = list(source.batches(2))
    np.testing.assert_array_equal(np.concatenate([batch.inputs["x"] for batch in batches], 1), steps)
    assert [batch.inputs["scale"].tolist() for batch in batches] == [2, 2, 2]


def test_a_model_without_a_batch_axis_gets_one_row_at_a_time(tmp_path):
    source = open_source(saved(tmp_path, X), [spec(3, row_axis=None)])
    assert [batch.inputs["x"].tolist() for batch in source.batches(4)] == X.tolist()


def test_named_inputs_of_different_formats(tmp_path):
    np.savez(tmp_path / "b.npz", other=X, unused=np.array([{}]))
    keys = put(tmp_path, "keys.csv", "5\n6\n7\n8\n9\n")
    source = open_source([f"k={keys}", f"x={tmp_path / 'b.npz'}:other"], PAIR)
    assert (values(source), values(source, "k")) == (X.tolist(), [5, 6, 7, 8, 9])


def test_files_follow_one_another(tmp_path):
    source = open_source([saved(tmp_path, X[:2]), saved(tmp_path, X[2], "b.npy"), saved(tmp_path, X[3:], "c.npy")])
    assert [batch.rows.tolist() for batch in source.batches(4)] == [[0, 1, 2, 3], [4]]
    assert values(source) == X.tolist()


def test_ids_and_labels_from_an_archive(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=np.arange(5), name=list("abcde"))
    source = open_source(tmp_path / "a.npz", id_column="name", label_column="y")
    assert (next(source.batches(9)).ids, source.labels().tolist()) == (list("abcde"), [0, 1, 2, 3, 4])


def test_mistakes_with_names(tmp_path):
    array, short = saved(tmp_path, X), saved(tmp_path, np.arange(4), "short.npy")
    np.savez(tmp_path / "b.npz", wrong=X)
    for paths, specs, options, message in [
        ([tmp_path / "b.npz"], THREE, {}, "expects 'x', but .* holds 'wrong'"),
        ([f"y={array}"], THREE, {}, "no input 'y'. Its inputs are 'x'"),
        ([array], PAIR, {}, "Give INPUT=PATH for each"),
        ([f"x={array}"], PAIR, {}, r"input 'k', int64 \[n\], has no data"),
        ([f"x={array}", f"k={short}"], PAIR, {}, "short.npy ends after 4 rows"),
        ([array], THREE, {"id_column": "id"}, "has no such column"),
        ([tmp_path / "none.npy"], THREE, {}, "No such file"),
        ([put(tmp_path, "a.xls", "")], THREE, {}, "Save the sheet as CSV"),
    ]:
        with pytest.raises(InputError, match=message):
            values(open_source(paths, specs, **options))


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickles_are_refused_and_never_loaded(tmp_path):
    marker = np.array([Marker(tmp_path / "loaded")])
    np.savez(tmp_path / "b.npz", x=marker)
    for path in (saved(tmp_path, marker), tmp_path / "b.npz", put(tmp_path, "c.npy", pickle.dumps(marker))):
        with pytest.raises(InputError, match="pickle"):
            open_source(path)
    assert not (tmp_path / "loaded").exists()


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".pb", ".json"])
def test_a_file_cut_anywhere_is_a_clear_error(tmp_path, suffix):
    np.savez_compressed(tmp_path / "a.npz", x=X)
    saved(tmp_path, X)
    put(tmp_path, "a.pb", onnx.numpy_helper.from_array(X).SerializeToString())
    put(tmp_path, "a.json", json.dumps(X.tolist()))
    whole = (tmp_path / f"a{suffix}").read_bytes()
    for size in range(0, len(whole), 7):
        with pytest.raises(InputError):
            values(open_source(put(tmp_path, f"cut{suffix}", whole[:size])))


def test_a_tensor_cannot_point_at_another_file(tmp_path):
    tensor = onnx.numpy_helper.from_array(X)
    onnx.external_data_helper.set_external_data(tensor, "elsewhere.bin")
    with pytest.raises(InputError, match="in another file"):
        open_source(put(tmp_path, "a.pb", tensor.SerializeToString()))


def test_a_compressed_archive_streams(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros((100_000, 128), np.float32))
    tracemalloc.start()
    rows = sum(len(batch.rows) for batch in open_source(tmp_path / "a.npz", [spec("n", 128)]))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert rows == 100_000
    assert peak < 100_000 * 128 * 4 / 3


def test_random_input_is_seeded_and_valid():
    specs = [spec(1, 3, "h", "w"), spec("n", "length", name="attention_mask", dtype="int64")]
    first, again, other = (next(Source.random(specs, seed=seed).batches(9)).inputs for seed in (1, 1, 2))
    assert first["x"].shape == (4, 3, 224, 224)
    assert first["attention_mask"].all()
    assert np.array_equal(first["x"], again["x"])
    assert not np.array_equal(first["x"], other["x"])
