"""Every plan gives the samples of the plain one: the whole graph, one row and one sample at a time."""

import threading

import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from onnxdrop.engine.plan import Plan
from onnxdrop.errors import InputError, ModelError
from onnxdrop.graph import trace
from tests.mc.graphs import INDEPENDENT, MIXING, by_position, classifier, ints, model, normal, row_by_row, whole_batch


def sampled(mc, feeds, **options):
    return {name: estimate.samples for name, estimate in mc.run(feeds, keep_samples=True, **options).items()}


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, samples in expected.items():
        assert samples.std(axis=0).max() > 0
        np.testing.assert_allclose(actual[name], samples, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", INDEPENDENT)
@pytest.mark.parametrize("rows", [1, 4])
def test_independent_rows_get_the_masks_that_they_get_alone(name, rows):
    source, plan = INDEPENDENT[name]
    feeds, ids = {"x": normal(rows, 4, 6)}, [7, 2**40, -3, 0][:rows]
    mc = by_position(source, samples=5, seed=11)
    assert_same(sampled(mc, feeds, row_ids=ids), row_by_row(source, feeds, 5, seed=11, ids=ids))
    assert mc.report.plan == plan, mc.report.reason
    assert not any("depend on the batch" in notice for notice in mc.notices)


def test_an_integer_product_folds():
    text = """g (float[N,6] x) => (float[N,3] y) {
        d = Dropout(x) t = Tanh(d) q = QuantizeLinear(t, step, zero)
        i = MatMulInteger(q, w, zero) y = Cast<to=1>(i) }"""
    source = model(text, step=np.float32(0.05), zero=np.uint8(128), w=np.arange(18, dtype=np.uint8).reshape(6, 3))
    mc, feeds = by_position(source, samples=5), {"x": normal(4, 6)}
    assert_same(sampled(mc, feeds), row_by_row(source, feeds, 5))
    assert mc.report.plan == "folded", mc.report.reason


@pytest.mark.parametrize("name", MIXING)
@pytest.mark.parametrize("rows", [3, 6])
def test_a_graph_that_mixes_rows_is_not_fooled_into_mixing_samples(name, rows):
    source, plan = MIXING[name]
    feeds = {"x": normal(rows, 6)}
    mc = by_position(source, samples=5)
    assert_same(sampled(mc, feeds), whole_batch(source, feeds, 5))
    assert mc.report.plan == plan, mc.report.reason


@pytest.mark.parametrize(
    ("name", "narrowed"),
    [
        ("the first token", 6),
        ("the last token", 2),
        ("a token of a softmax over tokens", 1),
        ("two different tokens", 0),
    ],
)
def test_a_selection_moves_up_as_far_as_it_is_safe(name, narrowed):
    assert by_position(INDEPENDENT[name][0]).report.narrowed_nodes == narrowed


@pytest.mark.parametrize("capacity", [1, 3, 7, 40])
@pytest.mark.parametrize(
    "name", ["reshape to a computed shape", "heads merged into the batch", "an operator without a rule"]
)
def test_the_chunk_size_changes_nothing(monkeypatch, name, capacity):
    monkeypatch.setattr(Plan, "capacity", lambda *_: capacity)
    source, feeds = INDEPENDENT[name][0], {"x": normal(5, 4, 6)}
    estimate = by_position(source, samples=8).run(feeds, keep_samples=True)["y"]
    expected = row_by_row(source, feeds, 8)
    assert_same({"y": estimate.samples}, expected)
    np.testing.assert_allclose(estimate.variance, expected["y"].var(axis=0, ddof=1), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("tolerance", [None, 0.1])
def test_threads_that_each_take_whole_batches_change_nothing(monkeypatch, tolerance):
    monkeypatch.setattr(Plan, "capacity", lambda *_: 12)
    source, feeds = INDEPENDENT["heads merged into the batch"][0], {"x": normal(41, 4, 6)}
    alone = by_position(source, threads=1, tolerance=tolerance).run(feeds, keep_samples=True)["y"]
    callers, done, run = set(), [], onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *a: callers.add(threading.get_ident()) or run(*a))
    shared = by_position(source, threads=3, tolerance=tolerance).run(feeds, keep_samples=True, progress=done.append)[
        "y"
    ]
    assert len(callers) > 1
    assert sum(done) == pytest.approx(41)
    for field, value in alone.fields().items():
        np.testing.assert_array_equal(getattr(shared, field), value)


def test_the_prefix_runs_once_and_its_weights_are_in_one_session(monkeypatch):
    calls, run = [], onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda self, *a: calls.append(self) or run(self, *a))
    mc = by_position(classifier(), samples=30)
    mc.run({"x": normal(3, 6)})
    mc.run({"x": normal(9, 6)})
    assert (len(calls), len(set(calls))) == (6, 3)
    assert (mc.report.shared_nodes, mc.report.sampled_nodes) == (1, 2)


SEQUENCE_FIRST = """g (float[{},{},6] x) => (float[?,?,5] y) {{
    d = Dropout(x)
    o = LSTM<hidden_size=5>(d, w, r)
    s = Squeeze(o, one)
    y = Dropout(s)
}}"""


@pytest.mark.parametrize("dims", [("time", "batch"), ("?", "?"), ("time", "1"), ("7", "1")])
def test_a_sequence_first_lstm(dims):
    source = model(SEQUENCE_FIRST.format(*dims), w=(1, 20, 6), r=(1, 20, 5), one=ints(1))
    x = normal(7, 3, 6)
    mc = by_position(source, samples=4)
    assert mc.inputs[0].row_axis == 1
    whole = sampled(mc, {"x": x})
    assert_same(whole, row_by_row(source, {"x": x}, 4, axes={"x": 1}, out_axis=1))
    assert mc.report.plan == "folded"
    assert_same(
        sampled(by_position(source, samples=4, threads=1), {"x": x[:, 2:]}, row_ids=[2]), {"y": whole["y"][:, :, 2:]}
    )
    if dims[0] != "7":
        assert_same(sampled(mc, {"x": x[:4]}), {"y": whole["y"][:, :4]})


FIXED = """g (float[{0},4,6] x) => (float[{0},3] y) {{
    r = Reshape(x, heads)
    d = Dropout(r)
    f = Reshape(d, flat)
    y = MatMul(f, w)
}}"""


@pytest.mark.parametrize("batch", [1, 2])
def test_a_fixed_batch_is_lifted_where_that_is_safe(batch):
    def fixed(size):
        return model(FIXED.format(size), heads=ints(size * 4, 2, 3), flat=ints(size, -1), w=(24, 3))

    feeds = {"x": normal(5, 4, 6)}
    mc = by_position(fixed(batch), samples=4)
    assert_same(sampled(mc, feeds), row_by_row(fixed(1), feeds, 4))
    assert "lifted" in mc.report.reason


def test_a_fixed_class_token_and_initial_state_follow_the_batch():
    source = model(
        """g (float[1,4,6] x) => (float[1,5] y) {
            d = Dropout(x)
            c = Concat<axis=1>(token, d)
            t = Transpose<perm=[1,0,2]>(c)
            all, last = GRU<hidden_size=5>(t, w, r, "", "", state)
            y = Squeeze(last, zero)
        }""",
        token=(1, 1, 6), w=(1, 15, 6), r=(1, 15, 5), state=(1, 1, 5), zero=ints(0),
    )  # fmt: skip
    feeds = {"x": normal(3, 4, 6)}
    mc = by_position(source, samples=4)
    assert_same(sampled(mc, feeds), row_by_row(source, feeds, 4))
    assert "lifted" in mc.report.reason


@pytest.mark.parametrize(
    ("nodes", "plan"),
    [
        ("m = ReduceMean(x) c = Sub(x, m) y = Dropout(c)", "folded"),
        ("d = Dropout(x) m = ReduceMean(d) y = Sub(d, m)", "row by row"),
    ],
)
def test_a_fixed_batch_of_one_never_sees_another_row(nodes, plan):
    source, feeds = model(f"g (float[1,6] x) => (float[1,6] y) {{ {nodes} }}"), {"x": normal(4, 6)}
    mc = by_position(source, samples=5)
    assert_same(sampled(mc, feeds), row_by_row(source, feeds, 5))
    assert mc.report.plan == plan


@pytest.mark.parametrize(
    "nodes", ["d = Dropout(x) m = ReduceMax(d) y = Sub(d, m)", "m = ReduceMean(x) c = Sub(x, m) y = Dropout(c)"]
)
def test_a_fixed_batch_that_mixes_rows_runs_in_groups_and_says_when_it_pads(nodes):
    source = model(f"g (float[2,6] x) => (float[2,6] y) {{ {nodes} }}")
    x = normal(5, 6)
    mc = by_position(source, samples=3, task="regression")
    assert_same({"y": sampled(mc, {"x": x[:4]})["y"][:, :2]}, whole_batch(source, {"x": x[:2]}, 3))
    assert not mc.notices
    assert mc.run({"x": x})["y"].mean.shape == (5, 6)
    assert "filled up" in mc.notices[0]


def test_rows_behind_a_reshape_that_cannot_be_freed_are_still_rows():
    source = model(
        "g (float[2,4,6] x) => (float[2,24] y) { t = Transpose<perm=[1,0,2]>(x) r = Reshape(t, a) y = Dropout(r) }",
        a=ints(2, 24),
    )
    mc = by_position(source, samples=3)
    samples = sampled(mc, {"x": np.ones((4, 4, 6), np.float32)})["y"]
    assert samples.shape == (3, 4, 24)
    assert not np.array_equal(samples[:, :2], samples[:, 2:])
    assert any("depend on the batch" in notice for notice in mc.notices)


def test_dropout_on_a_weight_gives_every_row_the_same_network():
    source = model("g (float[N,6] x) => (float[N,3] y) { d = Dropout(w) y = MatMul(x, d) }", w=(6, 3))
    feeds = {"x": normal(6, 6)}
    mc = by_position(source, samples=4)
    assert_same(sampled(mc, feeds, row_ids=np.arange(6) + 9), row_by_row(source, feeds, 4, ids=[0] * 6))


@pytest.mark.parametrize("x", [normal(4, 6), normal(1, 6).repeat(4, 0)], ids=["different rows", "equal rows"])
def test_hidden_dropout_between_mixed_rows_is_sampled_whole_with_a_notice(x):
    source = model(
        """g (float[N,6] x, bool c) => (float[N,6] y) {
            d = If(c) <then_branch = t () => (float[N,6] a) { a = Dropout(x) },
                       else_branch = e () => (float[N,6] b) { b = Neg(x) }>
            m = ReduceMean(d, zero)
            y = Sub(d, m)
        }""",
        zero=ints(0),
    )
    mc = by_position(source, samples=6)
    samples = sampled(mc, {"x": x, "c": True})["y"]
    np.testing.assert_allclose(samples.mean(axis=1), 0, atol=1e-6)
    assert samples.std(axis=0).min() > 0
    assert any("depend on the batch" in notice for notice in mc.notices)


@pytest.mark.parametrize("rows", [1, 3])
def test_an_output_that_is_squeezed_keeps_a_row_axis(rows):
    source = model(
        "g (float[N,6] x) => (float[N] logit) { d = Dropout(x) z = MatMul(d, w) logit = Squeeze(z) }", w=(6, 1)
    )
    estimate = by_position(source).run({"x": normal(rows, 6)})["logit"]
    assert (estimate.row_axis, estimate.mean.shape, estimate.entropy.shape) == (0, (rows,), (rows,))


def test_an_output_of_the_whole_batch_has_no_row_axis():
    text = "g (float[{},6] x) => (float[6] y) {{ d = Dropout(x) y = ReduceSum<keepdims=0>(d, zero) }}"
    source, feeds = model(text.format("N"), zero=ints(0)), {"x": normal(6, 6)}
    estimate = by_position(source, samples=4).run(feeds, keep_samples=True)["y"]
    assert (estimate.row_axis, estimate.samples_used.tolist()) == (None, [4] * 6)
    assert_same({"y": estimate.samples}, whole_batch(source, feeds, 4))
    with pytest.raises(InputError, match=r"expects float32 \[3, 6\]"):
        by_position(model(text.format(3), zero=ints(0))).run(feeds)
    both = "g (float[3,6] x) => (float[6] y, float[3,6] d) { d = Dropout(x) y = ReduceSum<keepdims=0>(d, zero) }"
    with pytest.raises(ModelError, match="only defined for the 3 rows"):
        by_position(model(both, zero=ints(0))).run(feeds)


def test_other_noise_is_drawn_for_each_sample():
    source = model("g (float[N,6] x) => (float[N,6] y) { n = RandomNormal<shape=[6]>() d = Dropout(x) y = Add(d, n) }")
    mc = by_position(source, samples=200, rate=0)
    np.testing.assert_allclose(mc.run({"x": normal(2, 6)})["y"].std, 1, atol=0.35)
    assert any("random numbers of its own" in notice for notice in mc.notices)


def test_an_output_whose_shape_is_random_is_an_error():
    source = model("g (float[N,60] x) => (float[?,?] y) { d = Dropout(x) i = NonZero(d) y = Cast<to=1>(i) }")
    with pytest.raises(ModelError, match="fixed shape"):
        by_position(source).run({"x": normal(1, 60)})


def test_equal_rows_that_are_independent_still_get_their_own_masks():
    source, feeds = INDEPENDENT["dropout in a loop"][0], {"x": normal(1, 4, 6).repeat(3, 0)}
    assert_same(sampled(by_position(source, samples=4), feeds), row_by_row(source, feeds, 4))


def test_a_batch_size_that_is_picked_at_run_time_is_not_that_of_the_folded_batch():
    source = model(
        """g (float[N,6] x, int64 i) => (float[N,6] y) {
            d = Dropout(x) e = Add(d, x) s = Shape(e) n = Gather(s, i) f = Cast<to=1>(n) y = Div(e, f)
        }"""
    )
    feeds = {"x": normal(3, 6), "i": np.array(0)}
    assert_same(sampled(by_position(source, samples=4), feeds), whole_batch(source, feeds, 4))


def test_a_softmax_over_rows_that_no_dropout_feeds():
    source = model("g (float[N,6] x) => (float[N,6] y, float[N,6] p) { y = Dropout(x) p = Softmax<axis=0>(x) }")
    feeds = {"x": normal(3, 6)}
    estimate = by_position(source, samples=4).run(feeds)["p"]
    np.testing.assert_allclose(estimate.mean, whole_batch(source, feeds, 1)["p"][0], rtol=1e-5)


# ONNX's inference gives each of these another length than onnxruntime does.
MISINFERRED = [
    "p = MaxPool<kernel_shape=[2], strides=[2], pads=[0,1], ceil_mode=1>(x)",
    "p = AveragePool<kernel_shape=[1], strides=[2], ceil_mode=1>(x)",
    'p = Resize(x, "", scales)',
    'p = Resize<axes=[2]>(x, "", scale)',
]
SIZE_READERS = [
    's = Shape(p) d = Dropout(x) y = Resize(d, "", "", s)',
    "t = Transpose<perm=[0,2,1]>(p) m = Reshape(t, pairs) d = Dropout(m) n = Shape<end=1>(x) "
    "s = Concat<axis=0>(n, pairs) y = Reshape(d, s)",
]


def misinferred(maker, reader, length="L"):
    text = f"g (float[N,2,{length}] x) => (float[N,?,?] y) {{ {maker} {reader} }}"
    return model(text, scales=np.float32([1, 1, 0.7]), scale=np.float32([1.3]), pairs=ints(-1, 2))


@pytest.mark.parametrize("maker", MISINFERRED)
@pytest.mark.parametrize("reader", SIZE_READERS)
@pytest.mark.parametrize("length", ["L", "10"])
def test_sizes_are_those_that_the_runtime_computes(maker, reader, length):
    source, feeds = misinferred(maker, reader, length), {"x": normal(3, 2, 10)}
    mc = by_position(source, samples=4)
    assert_same(sampled(mc, feeds), row_by_row(source, feeds, 4))


@pytest.mark.parametrize("reader", SIZE_READERS)
def test_a_plan_that_rests_on_a_wrong_size_is_given_up(monkeypatch, reader):
    source, feeds = misinferred(MISINFERRED[2], reader), {"x": normal(3, 2, 10)}
    assert_same(sampled(mc := by_position(source, samples=4), feeds), row_by_row(source, feeds, 4))
    assert mc.report.plan == "folded"
    monkeypatch.setattr(trace, "_scaled", lambda *_: None)
    assert_same(sampled(mc := by_position(source, samples=4), feeds), row_by_row(source, feeds, 4))
    assert (mc.report.plan, mc.report.reason[-6:]) == ("row by row", "traced")


def packed(dtype):
    return numpy_helper.to_array(helper.make_tensor("w", dtype, (6, 4), np.arange(24) % 7))


UNCUTTABLE = {
    "a scale for each column": (
        "f = Flatten(d) q = QuantizeLinear(f, s, z) o = com.microsoft.QGemm(q, s, z, w, ws, wz)",
        {"z": np.uint8(128), "w": np.ones((24, 2), np.int8), "ws": np.float32([1, 2]), "wz": np.zeros(2, np.int8)},
    ),
    "4-bit weights": ("v = DequantizeLinear(w, s) o = MatMul(d, v)", {"w": packed(TensorProto.INT4)}),
    "8-bit floats": ("v = Cast<to=1>(w) o = MatMul(d, v)", {"w": packed(TensorProto.FLOAT8E4M3FN)}),
    "a squeeze of no axes": ("o = Squeeze(d, none)", {"none": ints()}),
    "an unknown size": ("u = Compress<axis=2>(x, all) o = Concat<axis=1>(d, u)", {"all": np.ones(6, bool)}),
}


@pytest.mark.parametrize("name", UNCUTTABLE)
def test_a_selection_stops_at_what_cannot_be_cut(name):
    nodes, weights = UNCUTTABLE[name]
    text = f"g (float[N,4,6] x) => (float[] y) {{ d = Dropout(x) {nodes} y = Gather<axis=-1>(o, i) }}"
    source, feeds = model(text, 21, s=np.float32(0.05), i=np.int64(1), **weights), {"x": normal(3, 4, 6)}
    assert_same(sampled(by_position(source, samples=4), feeds), whole_batch(source, feeds, 4))


# Each keeps the shape [N, 4, 4], so that any of them can follow any other.
STEPS = [
    "{o} = Dropout({i})",
    "{o} = Tanh({i})",
    "{o} = Add({i}, x)",
    "{o} = MatMul({i}, w)",
    "{o} = MatMul(w, {i})",
    "{o} = MatMul({i}, x)",
    "{o} = Transpose<perm=[0,2,1]>({i})",
    "{o} = Softmax<axis=0>({i})",
    "{o} = Softmax<axis=1>({i})",
    "{o} = LayerNormalization<axis=1>({i}, w)",
    "{o} = CumSum({i}, zero)",
    "{o} = CumSum({i}, one)",
    "{o}s = Shape({i}) {o}f = Reshape({i}, flat) {o}p = MatMul({o}f, w) {o} = Reshape({o}p, {o}s)",
    "{o}t = Transpose<perm=[1,0,2]>({i}) {o}s = Shape({i}) {o} = Reshape({o}t, {o}s)",
    "{o}t = Transpose<perm=[1,0,2]>({i}) {o}f = Reshape({o}t, flat) {o}s = Shape({i}) {o} = Reshape({o}f, {o}s)",
    "{o}t = Transpose<perm=[1,0,2]>({i}) {o}f = Reshape({o}t, flat) {o}p = MatMul({o}f, w) {o}s = Shape({o}t) "
    "{o}r = Reshape({o}p, {o}s) {o} = Transpose<perm=[1,0,2]>({o}r)",
    "{o}g = Gather<axis=1>({i}, first) {o} = Mul({o}g, x)",
    "{o}g = Gather<axis=2>({i}, first) {o} = Add({o}g, {i})",
    "{o}g = Gather<axis=0>({i}, first) {o} = Add({o}g, x)",
]


@given(st.lists(st.sampled_from(STEPS), max_size=6), st.sampled_from([1, 2, 4]), st.integers(-1, 2), st.integers(1, 2))
def test_random_graphs(steps, rows, index, axis):
    nodes = " ".join(step.format(i=f"t{at}", o=f"t{at + 1}") for at, step in enumerate(steps))
    source = model(
        f"""g (float[N,4,4] x) => (float[N,4] y) {{
            t0 = Dropout(x) {nodes} y = Gather<axis={axis}>(t{len(steps)}, index)
        }}""",
        w=(4, 4), zero=np.int64(0), one=np.int64(1), first=ints(0), flat=ints(-1, 4), index=np.int64(index),
    )  # fmt: skip
    feeds = {"x": normal(rows, 4, 4)}
    mc = by_position(source, samples=3)
    actual = sampled(mc, feeds)["y"]
    if any("depend on the batch" in notice for notice in mc.notices):
        assert mc.report.plan == "row by row"
    else:
        np.testing.assert_allclose(actual, whole_batch(source, feeds, 3)["y"], rtol=1e-3, atol=1e-3)
