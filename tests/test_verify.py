import numpy as np
import pytest

import onnxdrop
from onnxdrop.errors import ModelError
from onnxdrop.model_io import load
from onnxdrop.verify import verify
from tests.passes.graphs import CONSTANTS, parse

SIGNATURE = f"(float[n, 40] x, bool s) => (float[n, 40] y) {CONSTANTS}"
LIVE = "{ a = Neg(x) b = Dropout(a, r, s) u = RandomNormalLike(x) c = Add(b, u) y = Dropout(c) }"


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("enabled", [None, (), ("keys", "ratio", "active")])
def test_randomness_is_the_same_on_both_sides(enabled, force):
    model = parse(SIGNATURE + LIVE)
    source = load(model if enabled is None else onnxdrop.enable(model, inputs=enabled).model)
    outcome = verify(source, onnxdrop.strip(source, force=force).loaded, force=force)
    assert (outcome.runtime, outcome.runs, outcome.tolerance) == ("onnxruntime", 2, 0)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ("{ b = Neg(x) u = RandomNormalLike(x) y = Add(b, u) }", "'y' differs by up to"),
        ("{ y = Concat<axis = 0>(x, x) }", "has the shape"),
        ("{ y = Neg(missing) }", "the stripped model does not run"),
    ],
)
def test_a_difference_fails(wrong, message):
    with pytest.raises(ModelError, match=f"verification failed.*{message}"):
        verify(load(parse(SIGNATURE + LIVE)), load(parse(SIGNATURE + wrong, check=False)))


def test_an_old_mask_is_judged_by_the_standard_and_not_by_onnxruntime():
    model = load(parse("(float[4] x) => (float[4] y, bool[4] m) { y, m = Dropout(x) }", 11))
    assert verify(model, onnxdrop.strip(model).loaded).runtime == "onnx.reference"


def test_half_precision_gets_a_tolerance():
    model = load(parse("(float16[999] x) => (float16[999] y) { a = Exp(x) d = Dropout(a) y = Sin(d) }"))
    assert verify(model, onnxdrop.strip(model).loaded).tolerance == 0.01


def test_sequences_and_strings_are_made_up_and_compared():
    signature = "(seq(float[2]) q, string[1] t, float[2] x) => (seq(float[2]) y, string[1] u)"
    model = load(parse(signature + "{ d = Dropout(x) y = SequenceInsert(q, d) u = Identity(t) }"))
    assert verify(model, onnxdrop.strip(model).loaded).outputs == 2
    with pytest.raises(ModelError, match="has 2 elements, not 3"):
        verify(model, load(parse(signature + "{ y = Identity(q) u = Identity(t) }")))


def test_a_model_that_made_up_inputs_do_not_suit_needs_real_ones():
    model = load(parse("(float[n] x) => (float[7] y) <int64[1] s = {7}> { d = Dropout(x) y = Reshape(d, s) }"))
    stripped = onnxdrop.strip(model).loaded
    with pytest.raises(ModelError, match=r"(?s)cannot verify.*onnxruntime says.*--input"):
        verify(model, stripped)
    assert verify(model, stripped, inputs={"x": np.ones(7, np.float32)}).runs == 1


def test_outputs_that_are_all_nan_prove_nothing():
    model = load(parse("(float[99] x) => (float y) { a = Log(x) d = Dropout(a) y = ReduceSum<keepdims = 0>(d) }"))
    stripped = onnxdrop.strip(model).loaded
    assert verify(model, stripped).runs == 1
    with pytest.raises(ModelError, match=r"(?s)cannot verify.*nothing but NaN"):
        verify(model, stripped, inputs={"x": -np.ones(99, np.float32)})
