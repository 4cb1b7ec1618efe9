"""Dropout whose rate or flag is an input, and onnxruntime's fused forms, in `inspect`, `strip` and `enable` alike."""

import numpy as np
import onnx.parser
import pytest

import onnxdrop
from onnxdrop.errors import ModelError
from onnxdrop.passes.inspect import inspect
from onnxdrop.reference.dropout import dropout
from tests.passes.graphs import op_types, parse, run

X = np.arange(1, 61, dtype=np.float32).reshape(6, 10)
KEYS = np.array([[1, 2, 3, 4]])
NUMBERS = "<float one = {1}, float nil = {0}, float p = {0.25}, float keep = {0.75}, bool yes = {1}, bool no = {0}>"
DRAW = "u = RandomUniformLike(x) l = GreaterOrEqual(u, p) v = Div(x, keep) d = Where(l, v, nil)"
FED = {
    "rate": (
        0.25,
        "u = RandomUniformLike(x) l = GreaterOrEqual(u, q) k = Sub(one, q) v = Div(x, k) y = Where(l, v, nil)",
    ),
    "keep_prob": (0.75, "u = RandomUniformLike(x) a = Add(u, q) m = Floor(a) v = Div(x, q) y = Mul(v, m)"),
}
SWITCHED = {
    "if": f"y = If(on) <then_branch = t() => (float[n, 10] d) {{ {DRAW} }}, "
    "else_branch = e() => (float[n, 10] same) { same = Identity(x) }>",
    "where": f"{DRAW} y = Where(on, d, x)",
}


@pytest.mark.parametrize("case", FED)
def test_a_fed_rate_stays_fed_unless_one_is_given(case):
    fed, body = FED[case]
    model = parse(f"(float[n, 10] x, float q) => (float[n, 10] y) {NUMBERS} {{ {body} }}")
    (found,) = inspect(model).dropouts
    assert (found.form, found.ratio, found.state) == ("chain", None, "live")
    for rate, expected in ((None, 0.25), (0.5, 0.5)):
        live = onnxdrop.enable(model, inputs=["keys"], rate=rate).model
        np.testing.assert_array_equal(run(live, x=X, q=np.float32(fed), keys=KEYS)[0], dropout(X, expected, KEYS, True))
    assert op_types(onnxdrop.strip(model, force=True).model) == ["Identity"]
    assert onnxdrop.MonteCarlo(model).run({"x": X, "q": np.float32(fed)})["y"].std.all()


@pytest.mark.parametrize("case", SWITCHED)
def test_a_training_flag_is_the_dropout_s_switch(case):
    model = parse(f"(float[n, 10] x, bool on) => (float[n, 10] y) {NUMBERS} {{ {SWITCHED[case]} }}")
    (found,) = onnxdrop.strip(model).report.kept
    assert (found.place, found.ratio, found.state) == ("", 0.25, "switchable")
    for mode, off in (("mc", dropout(X, 0.25, KEYS, True)), ("train", X)):
        live = onnxdrop.enable(model, mode, inputs=["keys"]).model
        np.testing.assert_array_equal(run(live, x=X, on=True, keys=KEYS)[0], dropout(X, 0.25, KEYS, True))
        np.testing.assert_array_equal(run(live, x=X, on=False, keys=KEYS)[0], off)
    dead = parse(f"(float[n, 10] x) => (float[n, 10] y) {NUMBERS} {{ {SWITCHED[case].replace('(on', '(no')} }}")
    assert op_types(onnxdrop.strip(dead).model) == ["Identity"]


def fused(call, outputs=""):
    return onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>
        g (float[n, 10] x, float[10] b, float[n, 10] r) => (float[n, 10] y {outputs}) {NUMBERS} {{ {call} }}""")


@pytest.mark.parametrize(
    ("call", "bias", "residual"),
    [
        ("BiasDropout(x, b, r, p, MODE)", 1, 1),
        ('BiasDropout(x, b, "", p, MODE)', 1, 0),
        ("BitmaskBiasDropout(x, b, r, p, MODE)", 1, 1),
        ("BitmaskDropout(x, p, MODE)", 0, 0),
    ],
)
def test_a_fused_dropout_keeps_its_bias_and_its_residual(call, bias, residual):
    feeds = {"x": X, "b": X[0], "r": -X}
    inner, outer = X + bias * X[0], -X * residual
    live, dead = (fused(f"y, mask = com.microsoft.{call.replace('MODE', mode)}") for mode in ("yes", "no"))
    found = [(each.form, each.ratio, each.state) for model in (live, dead) for each in inspect(model).dropouts]
    assert found == [("onnxruntime", 0.25, "live"), ("onnxruntime", 0.25, "dead")]
    assert onnxdrop.strip(live).model == live
    for stripped in (onnxdrop.strip(dead), onnxdrop.strip(live, force=True)):
        np.testing.assert_array_equal(run(stripped.model, **feeds)[0], inner + outer)
    for model in (live, dead):
        (y,) = run(onnxdrop.enable(model, inputs=["keys"]).model, **feeds, keys=KEYS)
        np.testing.assert_array_equal(y, dropout(inner, 0.25, KEYS, True) + outer)


def test_a_fused_mask_can_be_read_unless_it_is_packed():
    model = fused("y, mask = com.microsoft.BiasDropout(x, b, r, p, yes)", ", bool[n, 10] mask")
    y, mask = run(onnxdrop.enable(model).model, x=X, b=X[0], r=0 * X)
    np.testing.assert_array_equal(mask, y != 0)
    with pytest.raises(ModelError, match="packed mask"):
        onnxdrop.enable(fused("y, mask = com.microsoft.BitmaskDropout(x, p, yes)", ", uint32[k] mask"))
