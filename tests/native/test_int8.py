"""The operators of a product in 8 bits give the bits of their definitions, natively and as portable functions."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper

from onnxdrop import schema
from onnxdrop.passes.portable import make_portable
from onnxdrop.reference import int8
from tests.native.backends import assert_same_bits, make_model

FLOAT = {"y": np.float32}
ROWS = {"levels": np.uint8, "steps": np.float32}
SHAPES = [(16,), (1, 1), (3, 17), (2, 3, 112), (5, 128), (4, 144), (0, 32), (2, 0, 20), (130, 1040)]


def node(op_type, feeds, outputs):
    return [helper.make_node(op_type, list(feeds), list(outputs), domain=schema.MC_DOMAIN)]


@pytest.fixture
def native(backend):
    if not backend.on_host:
        pytest.skip("8-bit products run on the CPU only")
    return lambda op_type, feeds, outputs: backend.run(node(op_type, feeds, outputs), feeds, outputs, threads=2)


def as_function(op_type, feeds, outputs):
    model = make_model(node(op_type, feeds, outputs), {name: value.dtype for name, value in feeds.items()}, outputs)
    make_portable(model)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


def check(native, op_type, definition, feeds, outputs):
    expected = definition(*feeds.values())
    # The oldest onnxruntime cannot multiply a matrix by an empty batch of them.
    refuses = onnxruntime.__version__.startswith("1.21.") and "x" in feeds and not feeds["x"].size
    for run in (native,) if refuses else (native, as_function):
        for actual, wanted in zip(
            run(op_type, feeds, outputs), expected if outputs is ROWS else [expected], strict=True
        ):
            assert_same_bits(actual, wanted)


def steps_and_bias(rng, rows, columns):
    shapes = {"row_steps": (*rows, 1), "column_steps": columns, "bias": columns}
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def factors(levels, weights):
    given = {"levels": levels, "panels": int8.as_panels(weights), "column_sums": weights.sum(axis=0, dtype=np.int32)}
    return given | steps_and_bias(np.random.default_rng(0), levels.shape[:-1], weights.shape[1])


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_rows_are_mixed_and_rounded(native, shape):
    x = np.random.default_rng(0).standard_cauchy(shape).astype(np.float32)
    check(native, schema.QUANTIZE_ROWS, int8.quantize_rows, {"x": x}, ROWS)


def test_special_rows(native):
    x = np.zeros((9, 200), np.float32)
    x[1:8, 77] = [1e-42, 1e-31, 1e30, np.nan, np.inf, -np.inf, -0.0]
    x[8] = 3e38
    check(native, schema.QUANTIZE_ROWS, int8.quantize_rows, {"x": x}, ROWS)
    levels, steps = int8.quantize_rows(x)
    assert np.flatnonzero(np.isnan(steps)).tolist() == [4, 5, 6, 8]
    assert (levels[[0, 4, 5, 6, 7, 8]] == int8.ZERO_LEVEL).all()


def test_known_levels():
    levels, steps = int8.quantize_rows(np.array([3, 1, 0, 0, 0, 0, 0, 0, -0.5], np.float32))
    assert levels.tolist() == ([113, 85] * 4 + [127, 99] * 4) * 4
    assert steps.tolist() == [np.float32(4.5) / np.float32(63)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_sums_are_rescaled(native, shape):
    rng = np.random.default_rng(0)
    sums = rng.integers(-(2**31), 2**31, shape, np.int32)
    check(native, schema.RESCALE, int8.rescale, {"sums": sums} | steps_and_bias(rng, shape[:-1], shape[-1]), FLOAT)


@pytest.mark.parametrize("columns", [1, 16, 41])
@pytest.mark.parametrize("shape", [(16,), (2, 32), (3, 48), (3, 3, 64), (0, 16), (70, 4096)], ids=str)
def test_levels_are_multiplied(native, shape, columns):
    rng = np.random.default_rng(0)
    feeds = factors(rng.integers(0, 128, shape, np.uint8), rng.integers(-32, 33, (shape[-1], columns), np.int8))
    check(native, schema.MULTIPLY_LEVELS, int8.multiply_levels, feeds, FLOAT)


def test_weights_at_the_bound_do_not_saturate(native):
    patterns = [[32] * 16, [-32] * 16, [64] * 8 + [0] * 8, [127, 1, -128, 0, -128, 0, 1, 127] * 2]
    weights = np.tile(np.array(patterns, np.int8).T, (8, 1))
    levels = np.array([[127] * 128, [127, 0] * 64, [0, 127] * 64], np.uint8)
    check(native, schema.MULTIPLY_LEVELS, int8.multiply_levels, factors(levels, weights), FLOAT)


@pytest.mark.parametrize("name", ["levels", "panels", "row_steps", "column_steps", "bias"])
def test_shapes_that_do_not_fit_are_refused(native, name):
    feeds = factors(np.zeros((2, 32), np.uint8), np.zeros((32, 20), np.int8))
    feeds[name] = feeds[name][:, 1:] if name == "levels" else feeds[name][1:]
    with pytest.raises(Exception, match=f"{name} must"):
        native(schema.MULTIPLY_LEVELS, feeds, FLOAT)


@pytest.mark.parametrize("shape", [(), (3, 0)])
def test_a_row_needs_values(native, shape):
    with pytest.raises(Exception, match="X must have a last axis"):
        native(schema.QUANTIZE_ROWS, {"x": np.zeros(shape, np.float32)}, ROWS)
