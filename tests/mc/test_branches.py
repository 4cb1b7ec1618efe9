"""A branch that the inputs decide is planned like any graph, and gives the samples of the whole model."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import AttributeProto, helper

import onnxdrop
from onnxdrop.engine.probe import Probe
from tests.mc.graphs import INDEPENDENT, by_position, ints, model, normal, row_by_row
from tests.mc.test_plans import assert_same, sampled

# Both branches use the same names, and the second holds a weight and another If.
SWITCHED = """g (float[N,L] x, int64 mode) => (float[N,L] y) {
    h = Tanh(x)
    c = Equal(mode, one)
    y = If(c) <then_branch = t () => (float[N,L] b) { a = Dropout(h) b = Neg(a) },
               else_branch = e () => (float[N,L] b) <float w = {3.0}> {
        a = Mul(h, w) s = Shape(a) n = Gather(s, one) k = Greater(n, mode)
        b = If(k) <then_branch = u () => (float[N,L] p) { p = Dropout(a) },
                   else_branch = v () => (float[N,L] q) { r = Dropout(a) q = Abs(r) }> }>
}"""


def switched():
    return model(SWITCHED, one=np.int64(1))


@settings(max_examples=10)
@given(st.lists(st.tuples(st.integers(0, 6), st.integers(3, 6), st.integers(1, 3)), min_size=3, max_size=3))
def test_each_call_takes_its_own_branches(calls):
    source = switched()
    mc = by_position(source, samples=8, task="regression")
    for mode, length, rows in calls:
        feeds = {"x": normal(rows, length), "mode": np.array(mode)}
        assert_same(sampled(mc, feeds), row_by_row(source, feeds, 8, axes={"x": 0}))
        assert mc.report.plan == "folded", mc.report.reason
        assert mc.report.shared_nodes >= 1


def test_a_precision_is_checked_on_a_branch():
    source = model(
        """g (float[N,64] x, bool c) => (float[N,64] y) { d = Dropout(x)
            y = If(c) <then_branch = t () => (float[N,64] a) { h = Tanh(d) a = MatMul(h, w) },
                       else_branch = e () => (float[N,64] b) { b = Neg(d) }> }""",
        w=normal(64, 64) / 8,
    )
    exact, rounded = (by_position(source, task="regression", precision=each) for each in ("exact", "int8"))
    for taken in (True, False):
        feeds = {"x": normal(3, 64), "c": np.array(taken)}
        np.testing.assert_allclose(rounded.run(feeds)["y"].mean, exact.run(feeds)["y"].mean, atol=0.05)


@pytest.mark.parametrize("mode", [0, 1, 9])
def test_an_export_agrees(mode):
    feeds = {"x": normal(3, 5), "mode": np.array(mode)}
    exported = onnxdrop.InferenceSession(onnxdrop.mc_export(switched()).model.SerializeToString())
    np.testing.assert_allclose(exported.run(["y.std"], feeds)[0], by_position(switched()).run(feeds)["y"].std, 1e-4)


@pytest.mark.parametrize(
    "condition",
    [
        "n = Gather(s, zero) c = Equal(n, three)",
        "n = Gather(s, zero) q = Equal(n, three) i = Cast<to=7>(q) u = Unsqueeze(i, first) j = Concat<axis=0>(u, s) "
        "m = Gather(j, zero) c = Cast<to=9>(m)",
        "t = ReduceMax<keepdims=0>(x) c = Greater(t, limit)",
    ],
    ids=["the batch size", "the batch size, moved about", "the rows' values"],
)
def test_a_branch_that_the_rows_decide_is_left_to_the_run(condition):
    source = model(
        f"""g (float[N,6] x) => (float[N,6] y) {{ s = Shape(x) {condition} d = Dropout(x)
            y = If(c) <then_branch = t () => (float[N,6] a) {{ a = Abs(d) }},
                       else_branch = e () => (float[N,6] b) {{ b = Neg(d) }}> }}""",
        zero=np.int64(0), three=np.int64(3), first=ints(0), limit=np.float32(0.5),
    )  # fmt: skip
    mc = by_position(source, samples=20)
    assert (mc.run({"x": np.ones((3, 6), np.float32)})["y"].mean > 0).all()
    assert mc.report.plan == "batched"


def test_noise_in_a_branch_is_still_drawn_for_each_sample():
    source = model(
        """g (float[N,6] x, bool c) => (float[N,6] y) { d = Dropout(x)
            n = If(c) <then_branch = t () => (float[N,6] a) { a = RandomNormalLike(x) },
                       else_branch = e () => (float[N,6] b) { b = Neg(x) }>
            y = Add(d, n) }"""
    )
    estimate = by_position(source, samples=300, rate=0).run({"x": normal(2, 6), "c": True})["y"]
    np.testing.assert_allclose(estimate.std, 1, atol=0.3)


def test_a_trial_that_was_wrong_gives_way_to_single_rows(monkeypatch):
    source, feeds = INDEPENDENT["dropouts in a loop that have the rows on different axes"][0], {"x": normal(3, 4, 6)}
    monkeypatch.setattr(Probe, "keys_reach_rows", lambda *_: True)
    mc = by_position(source, samples=4)
    assert_same(sampled(mc, feeds), row_by_row(source, feeds, 4))
    assert (mc.report.plan, mc.report.reason[-18:]) == ("row by row", "a trial found them")


@pytest.mark.parametrize("shared", [[], [1]])
def test_a_dropout_on_merged_tokens_and_rows_keeps_its_shared_axes(shared):
    source, feeds = INDEPENDENT["rows interleaved at the dropout"][0], {"x": normal(3, 4, 6)}
    live = onnxdrop.enable(source).model
    [dropout] = (node for node in live.graph.node if (node.domain, node.op_type) == ("ai.onnxdrop", "Dropout"))
    dropout.attribute.append(helper.make_attribute("shared_axes", shared, attr_type=AttributeProto.INTS))
    mc = by_position(live, samples=6)
    samples = sampled(mc, feeds)
    assert_same(samples, row_by_row(live, feeds, 6))
    dropped = samples["y"].reshape(6, 3, 4, 6) == 0
    assert (mc.report.plan, np.array_equal(dropped.all(-1), dropped.any(-1))) == ("folded", bool(shared))
