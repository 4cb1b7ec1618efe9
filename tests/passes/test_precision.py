"""The passes for 8 bits and for half precision, on small graphs."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnx import TensorProto, numpy_helper

import onnxdrop
from onnxdrop import model_io
from onnxdrop.passes.portable import make_portable
from onnxdrop.passes.precision import int8, with_precision
from onnxdrop.passes.precision.weights import quantize_weights
from onnxdrop.reference.int8 import GROUP_BOUND, GROUPS, mix
from tests.passes.graphs import checked, every_node, op_types, run_reference

SIZE = 128
ONE = "(float[n, k] x) => (float[n, m] y) { y = MatMul (x, w) }"
BLOCK = """(float[n, t, 128] x) => (float[n, t, 2] y) {
    a = MatMul (x, w)
    b = Add (bias, a)
    c = Relu (b)
    d = MatMul (c, v)
    y = MatMul (d, head)
}"""


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


WEIGHTS = {
    "w": normal(SIZE, SIZE) / 11,
    "v": normal(SIZE, SIZE, seed=1) / 11,
    "bias": normal(SIZE),
    "head": normal(SIZE, 2),
}


def build(text, opset=18, **given):
    """The graph, with the given weights and those of `WEIGHTS` that it reads."""
    proto = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> main {text}')
    read = {name for node in every_node(proto) for name in node.input}
    weights = {name: value for name, value in (WEIGHTS | given).items() if name in read}
    proto.graph.initializer.extend(numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items())
    return model_io.load(checked(proto))


def run(model, x, **feeds):
    return onnxdrop.InferenceSession(model.to_proto().SerializeToString()).run(None, {"x": x, **feeds})[0]


def error(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.fixture(params=[True, False], ids=["own-product", "runtime-product"])
def to_int8(request, monkeypatch):
    monkeypatch.setattr(int8, "_own_product_is_faster", lambda: request.param)
    return lambda model: with_precision(model, "int8")[0]


@pytest.fixture(params=["own-product", "runtime-product", "float16"])
def compare(request, monkeypatch):
    """Check that this many products change, and the result only a little. Returns the new proto."""
    monkeypatch.setattr(int8, "_own_product_is_faster", lambda: request.param == "own-product")
    precision, tolerance = ("float16", 2e-3) if request.param == "float16" else ("int8", 0.04)

    def check(model, x, products, **feeds):
        before = model.to_proto()
        changed, count = with_precision(model, precision)
        assert (count, model.to_proto()) == (products, before)
        assert error(run(changed, x, **feeds), run(model, x, **feeds)) < tolerance
        assert changed.proto.graph.output == before.graph.output
        return checked(changed.to_proto())

    return check


def stored(proto):
    return {tensor.name: tensor for tensor in proto.graph.initializer}


@pytest.mark.parametrize("opset", [9, 10, 13, 18, 21])
def test_large_products_change_and_the_head_stays(compare, opset):
    proto = compare(build(BLOCK, opset), normal(3, 5, SIZE), 2)
    assert stored(proto).keys() & WEIGHTS.keys() == {"head"}


@pytest.mark.parametrize("shape", [(SIZE,), (1, SIZE), (2, 1, 3, SIZE)], ids=str)
def test_any_rank(compare, shape):
    sizes = ", ".join("?" * len(shape))
    text = f"(float[{sizes}] x) => (float[{sizes}] y) {{ a = MatMul (x, w) y = Add (a, bias) }}"
    compare(build(text), normal(*shape), 1)


@pytest.mark.parametrize("addend", [None, (), (70,), (1, 70), (5, 1), (5, 70), "input"], ids=str)
@pytest.mark.parametrize("turned", [0, 1])
def test_gemm(compare, addend, turned):
    feeds = {"c": normal(5, 70)} if addend == "input" else {}
    text = f"""(float[a, b] x {", float[5, 70] c" * bool(feeds)}) => (float[n, 70] y) {{
        y = Gemm <alpha = 0.5, beta = -3.0, transA = {turned}, transB = {turned}> (x, w {", c" * (addend is not None)})
    }}"""
    x, w = normal(5, 100), normal(100, 70) / 10
    given = {"c": normal(*addend)} if isinstance(addend, tuple) else {}
    compare(build(text, w=w.T if turned else w, **given), x.T.copy() if turned else x, 1, **feeds)


def test_shared_weights_are_stored_once_for_each_way_round(compare):
    text = """(float[n, 128] x) => (float[n, 128] y) {
        same = Identity (w)
        turned = Transpose (same)
        a = MatMul (x, w)
        b = MatMul (a, same)
        c = MatMul (x, turned)
        y = Add (b, c)
    }"""
    proto = compare(build(text), normal(4, SIZE), 3)
    assert sum(np.prod(tensor.dims) == SIZE**2 for tensor in proto.graph.initializer) == 2
    assert {"Identity", "Transpose"}.isdisjoint(op_types(proto))


def test_what_others_read_stays(compare):
    text = """(float[n, 128] x) => (float[n, 128] y) {
        a = MatMul (x, w)
        b = Add (a, bias)
        top = ReduceMax (w)
        y = Sum (a, b, top)
    }"""
    assert "w" in stored(compare(build(text), normal(4, SIZE), 1))


def test_nested_loops_and_a_body_that_hides_a_weight(compare):
    text = """(float[n, 128] x, float[128, 128] other) => (float[n, 128] y) <int64 two = {2}, bool yes = {1}> {
        y = Loop (two, yes, x) <body = outer (int64 i, bool go, float[n, 128] a) => (bool on, float[n, 128] b) {
            on = Identity (go)
            b, last = Loop (two, yes, a, other) <
                body = inner (int64 j, bool so, float[n, 128] c, float[128, 128] v)
                    => (bool far, float[n, 128] e, float[128, 128] next) {
                far = Identity (so)
                next = Identity (v)
                d = MatMul (c, v)
                e = MatMul (d, w)
            }>
        }>
    }"""
    proto = compare(build(text), normal(4, SIZE), 1, other=np.eye(SIZE, dtype=np.float32))
    assert "w" not in stored(proto)


@pytest.mark.parametrize(
    "w", [normal(SIZE, 2), np.full((SIZE, SIZE), np.inf, np.float32), normal(SIZE, SIZE).astype(np.float64)]
)
@pytest.mark.parametrize("precision", ["int8", "float16"])
def test_small_infinite_and_double_weights_stay(precision, w):
    model = build(ONE.replace("float", "double") if w.dtype == np.float64 else ONE, w=w)
    changed, count = with_precision(model, precision)
    assert (count, changed.to_proto()) == (0, model.to_proto())


def test_the_masks_stay_the_same(compare):
    text = """(float[n, 128] x) => (float[n, 128] y) <float ratio = {0.5}> {
        a = MatMul (x, w)
        b = Dropout (a, ratio)
        c = MatMul (b, v)
        y = Dropout (c, ratio)
    }"""
    live = onnxdrop.enable(build(text).to_proto(), inputs=["keys"]).loaded
    x, keys = normal(4, SIZE), {"onnxdrop.keys": np.arange(16).reshape(4, 4)}
    dropped = run(model_io.load(compare(live, x, 2, **keys)), x, **keys) == 0
    assert 0.4 < dropped.mean() < 0.6
    np.testing.assert_array_equal(dropped, run(live, x, **keys) == 0)


def test_an_unknown_precision_is_refused():
    with pytest.raises(ValueError, match="'int4'"):
        with_precision(build(ONE), "int4")


def test_a_row_has_the_same_bits_in_any_batch(to_int8):
    model, x = to_int8(build(ONE)), normal(11, SIZE) * np.float32(10) ** np.arange(-5, 6, dtype=np.float32)[:, None]
    np.testing.assert_array_equal(run(model, x), np.concatenate([run(model, row[None]) for row in x]))


def test_zero_rows_are_exact_and_faults_stay_in_their_rows(to_int8):
    model = to_int8(build("(float[n, k] x) => (float[n, m] y) { y = Gemm (x, w, bias) }"))
    x = normal(5, SIZE)
    x[0], x[1:4, 9] = 0, [np.nan, np.inf, -np.inf]
    y = run(model, x)
    np.testing.assert_array_equal(y[0], WEIGHTS["bias"])
    assert np.isnan(y[1:4]).all()
    np.testing.assert_array_equal(y[4:], run(model, x[4:]))


@pytest.mark.parametrize("rows", [1, 9])
def test_the_worst_case_does_not_saturate(to_int8, rows):
    # After mixing, every level is the highest, and meets weights of one sign: two, eight or sixteen in a row.
    mixed = np.tile((np.arange(16) < np.array([[2], [8], [16]])) * np.array([[[1]], [[-1]]]), 8).reshape(6, SIZE)
    w = np.tile(mix(mixed.astype(np.float32)).T, 11)
    x = np.tile(mix(np.ones(SIZE, np.float32)), (rows, 1))
    np.testing.assert_allclose(run(to_int8(build(ONE, w=w)), x), x @ w, rtol=0.04)


def test_rounding_keeps_the_weights_within_the_bound():
    levels, _ = quantize_weights(np.random.default_rng(0).standard_cauchy((200, 3000)).astype(np.float32))
    sides = [GROUPS @ np.maximum(sign * levels.reshape(-1, 16, 3000).astype(int), 0) for sign in (1, -1)]
    assert GROUP_BOUND - 4 < np.max(sides) <= GROUP_BOUND


def test_a_lone_weight_fits_its_byte():
    mixed = np.eye(64, dtype=np.float32)
    levels, steps = quantize_weights(mix(mixed).T)
    np.testing.assert_allclose(levels * steps, mixed, atol=1e-6)


def test_an_outlier_does_not_drown_its_row(to_int8):
    x, w = normal(20, SIZE), WEIGHTS["w"].copy()
    x[:, 5], w[5] = 20, w[5] / 20
    assert error(run(to_int8(build(ONE, w=w)), x), x @ w) < 0.05


def test_every_form_gives_the_same_bits(to_int8):
    model, x = build(BLOCK.replace("MatMul (d, head)", "Identity (d)").replace("t, 2]", "t, 128]")), normal(2, 3, SIZE)
    anywhere = with_precision(model, "int8", portable=True)[0]
    assert "MatMulInteger" in op_types(anywhere.proto)
    proto, expected = to_int8(model).to_proto(), run(anywhere, x)
    np.testing.assert_array_equal(run(model_io.load(proto), x), expected)
    np.testing.assert_array_equal(run_reference(proto, x=x)[0], expected)
    make_portable(proto)
    stock = onnxruntime.InferenceSession(checked(proto).SerializeToString())
    np.testing.assert_array_equal(stock.run(None, {"x": x})[0], expected)


def in_half(model):
    """The model in half precision, and the operators that give float16 in it, in order."""
    changed = with_precision(model, "float16")[0]
    graph = onnx.shape_inference.infer_shapes(changed.to_proto(), strict_mode=True).graph
    half = {value.name for value in graph.value_info if value.type.tensor_type.elem_type == TensorProto.FLOAT16}
    return changed, [node.op_type for node in graph.node if node.output[0] in half]


def test_a_run_of_half_precision_has_one_cast_at_each_end():
    changed, half = in_half(build(BLOCK))
    assert half == ["Cast", "MatMul", "Add", "Relu", "MatMul"]
    assert op_types(changed.proto).count("Cast") == 2


@pytest.mark.parametrize(
    "masking", ["masked = Add (scores, mask)", "hidden = Less (mask, zero) masked = Where (hidden, lowest, scores)"]
)
def test_masks_and_softmax_stay_in_float32(masking):
    text = f"""(float[t, 128] x, float[t, t] mask) => (float[t, 128] y) <float zero = {{0}}> {{
        q = MatMul (x, w)
        k = Transpose (q)
        scores = MatMul (q, k)
        {masking}
        weights = Softmax (masked)
        y = MatMul (weights, q)
    }}"""
    model = build(text, lowest=np.finfo(np.float32).min)
    changed, half = in_half(model)
    assert half == ["Cast", "MatMul", "Transpose", "MatMul", "Cast", "MatMul"]
    # The first row is hidden altogether, which with minus infinity would give NaN.
    x, mask = normal(4, SIZE) / 4, np.triu(np.full((4, 4), np.finfo(np.float32).min))
    assert error(run(changed, x, mask=mask), run(model, x, mask=mask)) < 2e-3


@pytest.mark.parametrize("square", ["Mul (a, a)", "Pow (a, two)"])
def test_a_spelled_out_normalisation_stays_in_float32(square):
    text = f"""(float[n, 128] x) => (float[n, 128] y) <float two = {{2}}> {{
        a = MatMul (x, w)
        squares = {square}
        mean = ReduceMean <axes = [-1]> (squares)
        size = Sqrt (mean)
        y = Div (a, size)
    }}"""
    model, x = build(text, 13), normal(4, SIZE) * 1000
    changed, half = in_half(model)
    assert half == ["Cast", "MatMul"]
    assert error(run(changed, x), run(model, x)) < 2e-3


def test_a_residual_block_of_convolutions_needs_no_cast_inside():
    text = """(float[n, 32, 6, 6] x) => (float[n, 32, 1, 1] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, w)
        b = Add (a, x)
        c = Relu (b)
        d = Conv <pads = [1, 1, 1, 1]> (c, w)
        e = Add (d, c)
        y = GlobalAveragePool (e)
    }"""
    model, x = build(text, w=normal(32, 32, 3, 3) / 17), normal(2, 32, 6, 6)
    changed, half = in_half(model)
    assert half == ["Cast", "Conv", "Add", "Relu", "Conv", "Add"]
    assert error(run(changed, x), run(model, x)) < 2e-3


@pytest.mark.parametrize("bias", ["", ", shift"])
@pytest.mark.parametrize(("last", "merged"), [("Relu (b)", True), ("Add (a, b)", False)])
def test_batch_normalisation_is_merged_into_a_convolution_that_only_it_reads(bias, last, merged):
    text = f"""(float[n, 32, 6, 6] x) => (float[n, 32, 4, 4] y) {{
        a = Conv (x, w {bias})
        b = BatchNormalization <epsilon = 0.5> (a, scale, shift, mean, variance)
        y = {last}
    }}"""
    given = dict(zip(["scale", "shift", "mean", "variance"], np.abs(normal(4, 32)), strict=True))
    model, x = build(text, w=normal(32, 32, 3, 3) / 17, **given), normal(2, 32, 6, 6)
    changed, _ = in_half(model)
    assert ("BatchNormalization" in op_types(changed.proto)) != merged
    assert error(run(changed, x), run(model, x)) < 2e-3
