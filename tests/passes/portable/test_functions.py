"""The portable functions against the NumPy definitions, on onnxruntime with nothing registered."""

import functools

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

import onnxdrop
from onnxdrop import ops
from onnxdrop.passes.portable import make_portable
from onnxdrop.reference import dropout as reference
from onnxdrop.reference.window import window_sparse
from onnxdrop.schema import VARIANTS

OUTPUTS = ("y", "dx", "mask", "applied")
KEYS = np.array([[7, 0, 1, 0], [-1, 2**40 + 3, -(2**63), 2**63 - 1]])


def every_operator(element=TensorProto.FLOAT, rank=None, opset=18, **attributes):
    """Tensors go in and out as float64, which holds every value of the other types."""
    shape = None if rank is None else [None] * rank
    nodes = [
        helper.make_node("Cast", ["wide"], ["x"], to=element),
        ops.dropout("x", "ratio", "keys", "active", "narrow_y", **attributes),
        ops.dropout_grad("x", "ratio", "keys", "active", "narrow_dx", **attributes),
        ops.dropout_mask("x", "ratio", "keys", "active", "mask", **attributes),
        ops.dropout_apply("x", "ratio", "mask", "active", "narrow_applied", **attributes),
        *(helper.make_node("Cast", [f"narrow_{n}"], [n], to=TensorProto.DOUBLE) for n in ("y", "dx", "applied")),
    ]
    info = helper.make_tensor_value_info
    inputs = [
        info("wide", TensorProto.DOUBLE, shape),
        info("ratio", TensorProto.FLOAT, []),
        info("keys", TensorProto.INT64, [None, 4]),
        info("active", TensorProto.BOOL, []),
    ]
    outputs = [
        info(n, TensorProto.UINT8, [None] * 2) if n == "mask" else info(n, TensorProto.DOUBLE, shape) for n in OUTPUTS
    ]
    imports = [helper.make_opsetid("", opset), ops.opset_import()]
    model = helper.make_model(helper.make_graph(nodes, "all", inputs, outputs), opset_imports=imports, ir_version=10)
    assert make_portable(model) == []
    return model


def stock(model):
    return ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])


def check(runner, x, ratio, keys, active, variant="inverted", **where):
    feeds = {"wide": x.astype(np.float64), "ratio": np.array(ratio, "f"), "keys": keys, "active": np.array(active)}
    where["variant"] = VARIANTS.index(variant)
    mask = reference.dropout_mask(x, ratio, keys, active, **where)
    expected = (
        reference.dropout(x, ratio, keys, active, **where),
        reference.dropout_grad(x, ratio, keys, active, **where),
        mask,
        reference.dropout_apply(x, ratio, mask, active, **where),
    )
    for name, got, wanted in zip(OUTPUTS, runner.run(None, feeds), expected, strict=True):
        np.testing.assert_array_equal(got, wanted.astype(got.dtype), err_msg=name, strict=True)


def values(shape, dtype=np.float32):
    return np.asarray(np.random.default_rng(0).normal(size=shape)).astype(dtype)


# Attributes, and the least rank that they fit.
LAYOUTS = [
    ({"site": 0}, 0),
    ({"site": -5, "batch_axis": 1, "variant": "classic"}, 2),
    ({"site": 2**40 + 1, "batch_axis": -1, "shared_axes": [0], "variant": "alpha"}, 2),
    ({"site": 3, "shared_axes": [2, -1]}, 3),
]


@functools.cache
def session_for(layout):
    return stock(every_operator(**LAYOUTS[layout][0]))


@pytest.mark.parametrize("layout", range(len(LAYOUTS)))
@given(
    shape=st.lists(st.sampled_from([1, 1, 2, 2, 3, 3, 7, 8, 9, 17, 0]), max_size=6).filter(lambda s: np.prod(s) < 5000),
    keys=st.lists(st.tuples(*[st.integers(-(2**63), 2**63 - 1)] * 4), min_size=1, max_size=3),
    ratio=st.sampled_from([0.5, 0.1, 0.0, 0.9999999, 1.5 / 65536]),
    active=st.sampled_from([True, True, True, False]),
)
@settings(max_examples=30)
@example(shape=[], keys=[(1, 2, 3, 4)], ratio=0.5, active=True)
@example(shape=[2, 3, 2, 3, 2, 17], keys=[(1, 2, 3, 4), (5, 6, 7, 8)], ratio=0.5, active=True)
@example(shape=[0, 0, 0], keys=[], ratio=0.5, active=True)
def test_any_shape_gives_the_reference_values(layout, shape, keys, ratio, active):
    attributes, least = LAYOUTS[layout]
    shape = [*shape, *[3] * (max(least, len(keys) > 1) - len(shape))]
    if shape:
        shape[attributes.get("batch_axis", 0)] *= len(keys)
    check(session_for(layout), values(shape), ratio, np.array(keys, np.int64).reshape(-1, 4), active, **attributes)


@pytest.mark.parametrize(
    ("dtype", "variant"), [(np.float64, "alpha"), (np.float16, "inverted"), (ml_dtypes.bfloat16, "alpha")]
)
def test_every_type_is_rounded_once(dtype, variant):
    model = every_operator(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), rank=2, variant=variant)
    onnx.checker.check_model(model, full_check=True)
    for runner in (stock(model), ReferenceEvaluator(model)):
        check(runner, values((4, 50), dtype), 0.3, KEYS, True, variant)


@pytest.mark.parametrize("layout", range(len(LAYOUTS)))
def test_the_reference_evaluator_needs_no_plug_in(layout):
    attributes, _ = LAYOUTS[layout]
    evaluator = ReferenceEvaluator(every_operator(**attributes))
    for active in (True, False):
        check(evaluator, values((2, 4, 3, 10)), 0.4, KEYS, active, **attributes)


@pytest.mark.parametrize("opset", range(18, onnx.defs.onnx_opset_version() + 1))
def test_the_functions_are_valid_in_every_later_opset(opset):
    onnx.checker.check_model(every_operator(rank=3, opset=opset), full_check=True)
    onnx.checker.check_model(window_model(opset=opset), full_check=True)


def test_one_key_ignores_the_batch_axis_and_may_share_it():
    attributes = {"batch_axis": 5, "shared_axes": [0]}
    check(stock(every_operator(**attributes)), values((3, 20)), 0.5, KEYS[:1], True, **attributes)


def feeds(x, ratio=0.5):
    return {"wide": x.astype(np.float64), "ratio": np.array(ratio, "f"), "keys": KEYS, "active": np.array(True)}


@pytest.mark.parametrize("layout", range(3))
@pytest.mark.parametrize("ratio", [1.0, -0.1, np.nan])
def test_a_bad_ratio_gives_nan(layout, ratio):
    assert np.isnan(session_for(layout).run(["y"], feeds(np.ones((2, 4)), ratio))[0]).all()


def test_rows_that_do_not_split_evenly_fail():
    with pytest.raises(Exception, match="Reshape"):
        session_for(0).run(None, feeds(np.ones((3, 4))))


def test_the_native_kernel_wins_when_it_is_registered():
    session = onnxdrop.InferenceSession(every_operator().SerializeToString(), providers=["CPUExecutionProvider"])
    check(session, values((4, 9)), 0.5, KEYS, True)
    # Only the kernel can raise this: the function answers with NaN.
    with pytest.raises(Exception, match="ratio"):
        session.run(None, feeds(np.ones((2, 4)), 1.0))


def test_seed_differs_on_every_run_and_fills_63_bits():
    graph = helper.make_graph([ops.seed("s")], "seed", [], [helper.make_tensor_value_info("s", TensorProto.INT64, [])])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11), ops.opset_import()], ir_version=8)
    assert make_portable(model) == []
    onnx.checker.check_model(model, full_check=True)
    for runner in (stock(model), ReferenceEvaluator(model)):
        seeds = np.array([runner.run(None, {})[0] for _ in range(100)])
        assert seeds.shape == (100,)
        assert len(set(seeds)) == 100
        assert np.bitwise_or.reduce(seeds) == 2**63 - 1


def window_model(dtype=np.float32, window=3, opset=14):
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    info = helper.make_tensor_value_info
    inputs = [info("x", element, ["n", "i"]), info("w", element, [6, 9]), info("b", element, [6])]
    inputs += [info(name, TensorProto.INT64, ["n"]) for name in "ac"]
    graph = helper.make_graph([], "window", inputs, [info("y", element, ["n", window])])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    ops.window_sparse("x", "w", "a", "y", output_window=window, output_start="c", bias="b", dtype=dtype).add_to(model)
    assert make_portable(model) == []
    return model


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12), (np.float16, 1e-2)])
@pytest.mark.parametrize(("rows", "width", "height"), [(5, 4, 3), (1, 9, 6), (3, 1, 1), (0, 4, 3)])
def test_window_sparse(dtype, tolerance, rows, width, height):
    rng = np.random.default_rng(0)
    x, w, b = (rng.normal(size=shape).astype(dtype) for shape in ((rows, width), (6, 9), 6))
    a, c = rng.integers(0, 10 - width, rows), rng.integers(0, 7 - height, rows)
    model = window_model(dtype, height)
    # onnx.reference cannot run a Loop of no iterations.
    for runner in (stock(model), *[ReferenceEvaluator(model)] * (rows > 0)):
        (y,) = runner.run(None, {"x": x, "w": w, "b": b, "a": a, "c": c})
        wanted = window_sparse(x, w, a, c, b, output_window=height)
        np.testing.assert_allclose(y, wanted, atol=tolerance, strict=True)


@pytest.mark.parametrize(("a", "c"), [(6, 0), (0, 4), (-5, 0), (0, -4), (2**63 - 1, 0), (0, 2**63 - 1)])
def test_a_window_outside_the_weights_fails(a, c):
    given = {"x": values((1, 4)), "w": values((6, 9)), "b": values(6), "a": np.array([a]), "c": np.array([c])}
    with pytest.raises(Exception, match="Reshape"):
        stock(window_model()).run(None, given)
