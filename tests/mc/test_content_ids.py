"""A row's id from its values: the same live and in an export, and another for any other row."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import onnxdrop
from onnxdrop.engine.keys import ContentIds, write_content_ids
from onnxdrop.engine.sessions import compiled
from onnxdrop.signature import InputSpec
from tests.mc.graphs import model, normal

TYPES = ["float16", "float32", "float64", "uint8", "int32", "int64", "bool"]


def specs(dtype):
    return [InputSpec("x", np.dtype(dtype), ("rows", "values"), 0)]


@pytest.fixture(scope="module", params=TYPES)
def both(request):
    dtype = np.dtype(request.param)
    types = {"x": onnx.helper.np_dtype_to_tensor_dtype(dtype)}
    return dtype, compiled(lambda tape: {"ids": write_content_ids(tape, specs(dtype))}, types)


@given(data=st.data())
def test_the_operators_give_numpys_ids(both, data):
    dtype, graph = both
    x = data.draw(arrays.arrays(dtype, arrays.array_shapes(min_dims=2, max_dims=2)))
    np.testing.assert_array_equal(graph({"x": x})["ids"], ContentIds(specs(dtype))({"x": x}))


def test_they_agree_around_every_power_of_two_and_on_a_long_row():
    graph = compiled(lambda tape: {"ids": write_content_ids(tape, specs("float32"))}, {"x": onnx.TensorProto.FLOAT})
    powers = np.float32(2.0 ** np.arange(-149, 128))
    edges = np.r_[powers, np.nextafter(powers, 0), np.nextafter(powers, np.inf), np.nan, np.inf, 0].astype("f")
    for x in (np.r_[edges, -edges][:, None], normal(2, 600_000)):
        np.testing.assert_array_equal(graph({"x": x})["ids"], ContentIds(specs("float32"))({"x": x}))


@pytest.mark.parametrize(
    "rows",
    [
        np.float32(290 + np.arange(2000) / 100)[:, None],
        np.float32(1e-30 * np.arange(2000))[:, None],
        np.float32(1e30 * np.arange(2000))[:, None],
        1.7e9 + np.arange(2000)[:, None] / 1000,
        2**50 + np.arange(2000)[:, None],
        np.eye(1200, dtype="f"),
        np.stack([np.random.default_rng(at).permutation(12) for at in range(2000)]),
    ],
    ids=["temperatures", "tiny", "huge", "time stamps", "large ids", "one-hot", "orders"],
)
def test_rows_that_differ_get_different_ids(rows):
    assert len(np.unique(ContentIds(specs(rows.dtype))({"x": rows}))) >= len(rows) - 1


def test_near_equal_rows_in_separate_calls_get_their_own_masks():
    sampler = onnxdrop.MonteCarlo(model("g (float[N,400] x) => (float[N,400] y) { y = Dropout(x) }"))
    x = np.ones((1, 400), "f")
    first, again, other = (sampler.run({"x": each}, keep_samples=True)["y"].samples == 0 for each in (x, x, x + 1e-6))
    assert (first == again).all()
    assert np.mean(first == other) == pytest.approx(0.5, abs=0.03)
