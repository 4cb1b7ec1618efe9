import numpy as np
import pytest

import onnxdrop
from onnxdrop.reference.dropout import dropout
from tests.passes.graphs import checked, op_types, parse, run

X = np.arange(1, 121, dtype=np.float32).reshape(6, 5, 4)
KEYS = np.array([[1, 2, 3, 4]])
CHANNELS = "b = Shape<end = 2>(x) s = Concat<axis = 0>(b, unit) t = ConstantOfShape(s) u = RandomUniformLike(t)"
ROWS = """h = Shape(x) g = Gather(h, zero) b = Unsqueeze(g, axes) s = Concat<axis = 0>(b, unit, unit)
    t = ConstantOfShape(s) u = RandomUniformLike(t)"""
ELEMENTS = "u = RandomUniformLike(x)"
MASK = "l = Less(u, keep) m = Cast<to = 1>(l)"
INVERTED = "f = Div(m, keep) d = Mul(x, f)"
ALPHA = "e = Sub(m, one) f = Mul(e, low) o = Add(f, high) k = Mul(m, scale) v = Mul(x, k) d = Add(v, o)"


def model_of(body, extra_outputs=""):
    """The constants of alpha dropout are those that PyTorch 2.13 exports for p = 0.2."""
    return parse(f"""(float[n, 5, 4] x) => (float[n, 5, 4] y {extra_outputs}) {{
        keep = Constant<value_float = 0.8>() p = Constant<value_float = 0.2>() one = Constant<value_float = 1.0>()
        scale = Constant<value_float = 0.87890357>() low = Constant<value_float = 1.5451998>()
        high = Constant<value_float = 0.30903998>() gain = Constant<value_float = 1.25>()
        zero = Constant<value_int = 0>() axes = Constant<value_ints = [0]>() unit = Constant<value_ints = [1]>()
        {body} y = Identity(d) }}""")


CHAINS = {
    "channel": (f"{CHANNELS} {MASK} {INVERTED}", "channel", (2,)),
    "timm": (f"{ROWS} {MASK} {INVERTED}", "drop-path", (1, 2)),
    "transformers": (f"{ROWS} a = Add(keep, u) m = Floor(a) v = Div(x, keep) d = Mul(v, m)", "drop-path", (1, 2)),
    "alpha": (f"{ELEMENTS} {MASK} {ALPHA}", "alpha", ()),
    "feature alpha": (f"{CHANNELS} {MASK} {ALPHA}", "feature-alpha", (2,)),
    "scaled last": (
        f"{ELEMENTS} l = GreaterOrEqual(u, p) m = CastLike(l, x) v = Mul(m, x) d = Mul(gain, v)",
        "dropout",
        (),
    ),
    "not optimised": (
        f"""{CHANNELS.replace("u = RandomUniformLike(t)", "")} e = CastLike(t, x) c = Cast<to = 1>(e)
        u = RandomUniformLike(c) q = CastLike(keep, u) l = Less(u, q) m = CastLike(l, e) {INVERTED}""",
        "channel",
        (2,),
    ),
    "selected": (
        f"z = Sub(p, p) {ELEMENTS} l = GreaterOrEqual(u, p) v = Div(x, keep) d = Where(l, v, z)",
        "dropout",
        (),
    ),
    "filled": (f"z = Sub(p, p) {CHANNELS} l = Less(u, p) v = Where(l, z, x) d = Mul(v, gain)", "channel", (2,)),
    "ones mark the dropped": (
        f"{ELEMENTS} l = Less(u, p) c = Cast<to = 1>(l) m = Sub(one, c) {INVERTED}",
        "dropout",
        (),
    ),
    "bernoulli": (f"s = Shape(x) t = Expand(keep, s) m = Bernoulli(t) {INVERTED}", "dropout", ()),
    "tensorflow": (
        """v = Mul(x, gain) s = Shape(x) t = ConstantOfShape(s) u = RandomUniformLike(t) l = GreaterOrEqual(u, p)
        m = Cast<to = 1>(l) k = Mul(m, v) n = Not(l) c = Cast<to = 1>(n) z = Sub(p, p) o = Mul(z, c) d = Add(k, o)""",
        "dropout",
        (),
    ),
    "tensorflow 1": (
        f"""z = Sub(p, p) {ELEMENTS} r = Mul(u, one) w = Add(r, z) a = Add(keep, w) m = Floor(a) v = Div(x, keep)
        d = Mul(v, m)""",
        "dropout",
        (),
    ),
    "jax, broadcast": (
        f"""{CHANNELS} l = Less(u, keep) h = Shape(x) e = Expand(l, h) z = Sub(p, p) zs = Expand(z, h) v = Div(x, keep)
        d = Where(e, v, zs)""",
        "channel",
        (2,),
    ),
    "lower rank": (f"u = RandomUniform<shape = [5, 1]>() {MASK} {INVERTED}", "channel", (0, 2)),
}


@pytest.mark.parametrize("case", CHAINS)
def test_a_chain_is_one_dropout(case):
    body, kind, shared_axes = CHAINS[case]
    model = model_of(body)
    (kept,) = onnxdrop.strip(model).report.kept
    assert (kept.form, kept.kind, kept.ratio, kept.state) == ("chain", kind, 0.2, "live")
    forced = checked(onnxdrop.strip(model, force=True).model)
    assert [(node.op_type, *node.input) for node in forced.graph.node if node.input] == [("Identity", "x")]

    live = checked(onnxdrop.enable(model, inputs=["keys"]).model)
    assert [each for each in op_types(live) if each != "Constant"] == ["Dropout", "Identity"]
    expected = dropout(X, 0.2, KEYS, True, shared_axes=shared_axes, variant=2 * ("alpha" in kind))
    np.testing.assert_array_equal(run(live, x=X, keys=KEYS)[0], expected)
    # Every element that the chain itself gives is the operator's kept or dropped value.
    variant = 2 * ("alpha" in kind)
    dropped = dropout(np.zeros(200, np.float32), 0.2, KEYS, True, variant=variant).min()
    rows = [dropout(X, 0.2, [[seed, 0, 0, 0]], True, variant=variant) for seed in range(12)]
    (drawn,) = run(model, x=X)
    assert (np.isclose(drawn, np.max(rows, axis=0), rtol=1e-5) | np.isclose(drawn, dropped, rtol=1e-5)).all()


OTHERS = {
    "a VAE's noise": "u = RandomNormalLike(x) e = Mul(u, p) d = Add(x, e)",
    "uniform noise": f"{ELEMENTS} d = Mul(x, u)",
    "masking": f"{ELEMENTS} {MASK} d = Mul(x, m)",
    "rare masking": f"q = Constant<value_float = 0.999>() {ELEMENTS} l = Less(u, q) m = Cast<to = 1>(l) d = Mul(x, m)",
    "rare masking after a scale of 1": f"""q = Constant<value_float = 0.999>() {ELEMENTS} l = Less(u, q)
        m = Cast<to = 1>(l) v = Mul(x, one) d = Mul(v, m)""",
    "masking by selection": f"z = Sub(p, p) {ELEMENTS} l = Less(u, keep) d = Where(l, x, z)",
    "a mix of two tensors": f"{ELEMENTS} l = Less(u, keep) v = Div(x, keep) d = Where(l, v, x)",
    "another scale": f"{ELEMENTS} {MASK} f = Div(m, p) d = Mul(x, f)",
    "another range": f"u = RandomUniformLike<high = 2.0>(x) {MASK} {INVERTED}",
    "the wrong side": f"{ELEMENTS} l = Greater(u, keep) m = Cast<to = 1>(l) {INVERTED}",
    "a mask used again": f"{ELEMENTS} {MASK} f = Div(m, keep) v = Mul(x, f) d = Max(v, m)",
    "a draw used again": f"{ELEMENTS} {MASK} f = Div(m, keep) v = Mul(x, f) d = Add(v, u)",
    "data that the mask enlarges": f"{ELEMENTS} {MASK} f = Div(m, keep) v = ReduceMax(x, unit) d = Mul(v, f)",
    "a learnt rate": f"q = ReduceMax<keepdims = 0>(x) {ELEMENTS} l = Less(u, q) m = Cast<to = 1>(l) {INVERTED}",
}


@pytest.mark.parametrize("case", OTHERS)
def test_other_randomness_stays(case):
    model = model_of(OTHERS[case])
    result = onnxdrop.strip(model, force=True)
    assert result.model == model
    assert "still random: kept 1 random operator " in result.report.notices[0]


def test_a_mask_that_is_drawn_outside_a_loop_stays_the_same_in_it():
    body = f"""{ELEMENTS} {MASK} f = Div(m, keep) d = Mul(x, f) n = Constant<value_int = 3>()
        z = Loop(n, "") <body = b(int64 i, bool c) => (bool k, float[n, 5, 4] w) {{ k = Identity(c) w = Mul(x, f) }}>"""
    result = onnxdrop.enable(model_of(body, ", float[3, n, 5, 4] z"))
    y, z = run(checked(result.model), x=X)
    assert len(result.report.sites) == 1
    assert 0 < np.mean(y == 0) < 0.5
    np.testing.assert_array_equal(z, [y] * 3)
