"""Sites inside If and Loop, and beside outputs."""

import numpy as np
import pytest
from onnx import numpy_helper

import onnxdrop
from tests.passes.graphs import checked, parse, run

X, W = np.split(np.random.default_rng(0).normal(size=(3 + 8, 8)).astype(np.float32), [3])
LAYERS = "a = MatMul(x, w) r = Relu(a) b = MatMul(r, w) s = Tanh(b)"
BRANCH = f"() => (float[n, 8] z) {{ {LAYERS} z = MatMul(s, w) }}"
ENDING = "() => (float[n, 8] r) { a = MatMul(x, w) r = Relu(a) }"
STEP = "(int64 i, bool c, float[n, 8] h) => (bool k, float[n, 8] s) { k = Identity(c)"
# A body, and the kinds and the innermost places of its sites.
CASES = {
    "branches with the same names": (
        f"y = If(on) <then_branch = t{BRANCH}, else_branch = e{BRANCH}>",
        [(kind, place) for place in ("then_branch", "else_branch") for kind in ("hidden", "head")],
    ),
    "a branch ends in the activation": (
        f"m = If(on) <then_branch = t{ENDING}, else_branch = e{ENDING}> b = MatMul(m, w) s = Tanh(b) y = MatMul(s, w)",
        [("hidden", "then_branch"), ("hidden", "else_branch"), ("head", "")],
    ),
    "a loop's state": (
        f"""y = Loop(three, "", x) <body = b{STEP} a = MatMul(h, w) r = Relu(a) b = MatMul(r, w) s = Tanh(b) }}>""",
        [("head", "body")],
    ),
    "a loop in a branch": (
        f"""a = MatMul(x, w) r = Relu(a) y = If(on) <else_branch = e() => (float[n, 8] z) {{ z = MatMul(r, w) }},
        then_branch = t() => (float[n, 8] z) {{
            z = Loop(three, "", r) <body = b{STEP} b = MatMul(h, w) s = Tanh(b) }}> }}>""",
        [("hidden", ""), ("head", ""), ("head", "body")],
    ),
}


def model_of(body, outputs="float[n, 8] y"):
    model = parse(f"(float[n, 8] x, bool on) => ({outputs}) <int64 three = {{3}}> {{ {body} }}", check=False)
    model.graph.initializer.append(numpy_helper.from_array(W, "w"))
    return checked(model)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("on", [True, False])
def test_layers_in_subgraphs_get_their_sites(case, on, tmp_path):
    body, expected = CASES[case]
    model = model_of(body)
    (plain,) = run(model, x=X, on=on)
    live = onnxdrop.enable(model, inputs=["active"])
    assert sorted((site.kind, site.place.rpartition(" ")[2]) for site in live.report.sites) == sorted(expected)
    np.testing.assert_array_equal(run(checked(live.model), x=X, on=on, active=False)[0], plain)
    np.testing.assert_array_equal(run(onnxdrop.strip(live.model, force=True).model, x=X, on=on)[0], plain)
    feeds = {"x": X, "on": np.array(on)}
    estimate = onnxdrop.MonteCarlo(model, task="regression", row_keys="position").run(feeds)["y"]
    assert estimate.std.any(axis=1).all()
    onnxdrop.mc_export(model, task="regression").save(tmp_path / "e.onnx")
    exported = onnxdrop.InferenceSession(tmp_path / "e.onnx").run(["y.mean"], feeds)[0]
    np.testing.assert_allclose(exported, estimate.mean, atol=1e-5)


def test_sites_can_be_kept_to_the_main_graph():
    model = model_of(CASES["a loop in a branch"][0])
    assert [site.place for site in onnxdrop.enable(model, sites="in=main").report.sites] == [""]


PASSING = "() => (float[n, 8] o) { f = Flatten(r) o = Identity(f) }"


@pytest.mark.parametrize("sites", ["auto", "r"])
@pytest.mark.parametrize(
    "chain",
    [
        "y = Identity(r)",
        "t = Transpose(r) u = Flatten(t) y = Transpose(u)",
        "y, v = Split<num_outputs=2>(r)",
        f"y = If(on) <then_branch = t{PASSING}, else_branch = e{PASSING}>",
    ],
)
def test_no_site_changes_a_tensor_that_is_returned(chain, sites):
    model = model_of(f"{LAYERS} z = MatMul(s, w) {chain}", "float[k, 8] y, float[n, 8] z")
    before, after = (run(each, x=X, on=True) for each in (model, onnxdrop.enable(model, sites=sites, rate=0.5).model))
    np.testing.assert_array_equal(after[0], before[0])
    assert (after[1] != before[1]).any()
