"""The statistics against NumPy's and SciPy's on the kept samples, and what each output is taken to mean."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from onnxdrop import MonteCarlo
from onnxdrop.errors import ModelError, OptionError
from tests.mc.graphs import classifier, ints, model, normal

FEEDS = {"x": normal(4, 6)}


def run(source, feeds=FEEDS, **options):
    return next(iter(MonteCarlo(source, **options).run(feeds, keep_samples=True).values()))


def of(values, task):
    """The estimate of a model whose samples are drawn from the rows of `values`."""
    kind = "double" if values.dtype == np.float64 else "float"
    source = model(
        f"""g (float[N,{len(values)}] x) => ({kind}[N,?] y) {{
            d = Dropout(x) i = ArgMax<axis=1, keepdims=0>(d) y = Gather(table, i) }}""",
        table=values,
    )
    feeds = {"x": np.tile(np.arange(len(values), 0, -1, dtype=np.float32), (2, 1))}
    return run(source, feeds, task=task, outputs="y", rate=0.6, samples=40)


def assert_distribution(estimate, probs, axis):
    mean = probs.mean(axis=0)
    entropy = stats.entropy(mean, axis=axis)
    np.testing.assert_allclose(estimate.probs, mean, atol=1e-6, strict=True)
    np.testing.assert_allclose(estimate.entropy, entropy, atol=1e-5, strict=True)
    expected = entropy - stats.entropy(probs, axis=axis + (axis >= 0)).mean(axis=0)
    np.testing.assert_allclose(estimate.mutual_information, expected, atol=1e-5, strict=True)


def test_moments():
    estimate = run(classifier(), samples=17)
    samples = estimate.samples.astype(np.float64)
    np.testing.assert_allclose(estimate.mean, samples.mean(axis=0), rtol=1e-12)
    np.testing.assert_allclose(estimate.variance, samples.var(axis=0, ddof=1), rtol=1e-12)
    np.testing.assert_allclose(estimate.std, samples.std(axis=0, ddof=1), rtol=1e-12)
    np.testing.assert_allclose(estimate.stderr, stats.sem(samples), rtol=1e-12)
    assert estimate.samples_used.tolist() == [17] * 4


def test_a_small_spread_survives_a_large_mean():
    values = 1e9 + np.random.default_rng(0).standard_normal((20, 3)) * 1e-3
    estimate = of(values, "regression")
    assert estimate.variance.min() > 1e-8
    np.testing.assert_allclose(estimate.variance, estimate.samples.var(axis=0, ddof=1), rtol=1e-6)


@pytest.mark.parametrize("classes", [5, 40])
@pytest.mark.parametrize(
    ("ending", "output", "to_probs"),
    [
        ("logits = Identity(z)", "logits", lambda z: special.softmax(z, -1)),
        ("y = Softmax(z)", "y", np.asarray),
        ("s = Softmax(z) y = Log(s)", "y", np.exp),
        ("y = LogSoftmax(z)", "y", np.exp),
        ("e = Exp(z) a = Constant<value_ints=[1]>() s = ReduceSum(e, a) y = Div(e, s)", "y", np.asarray),
    ],
)
def test_the_graph_says_what_a_classifier_returns(ending, output, to_probs, classes):
    estimate = run(classifier(ending, output, classes))
    assert (estimate.task, estimate.class_axis) == ("classification", 1)
    assert_distribution(estimate, to_probs(estimate.samples.astype(np.float64)), -1)


def test_values_that_look_like_probabilities_decide_nothing_and_get_no_second_softmax():
    source = model("g (float[N,3] x) => (float[N,3] y) { y = Dropout(x) }")
    feeds = {"x": np.float32([[0.2, 0.3, 0.5], [0.9, 0.1, 0]])}
    mc = MonteCarlo(source, rate=0)
    mc.run(feeds)
    assert any("read as regression. Give --task probabilities" in text for text in mc.notices)
    with pytest.raises(ModelError, match=r"a second softmax\. Give --task probabilities"):
        MonteCarlo(source, rate=0, task="classification").run(feeds)
    told = run(source, feeds, rate=0, task={"y": "probabilities"})
    assert_distribution(told, told.samples.astype(np.float64), -1)


def test_logits_that_are_called_probabilities_are_refused():
    with pytest.raises(ModelError, match="--task classification"):
        run(classifier(), task="probabilities")


def test_scores_under_an_argmax_are_logits_and_the_label_is_skipped():
    source = model(
        """g (float[N,6] x) => (int64[N,1] label, float[N,3] y) {
            d = Dropout(x) y = MatMul(d, w) label = ArgMax<axis=1>(y)
        }""",
        w=(6, 3),
    )
    mc = MonteCarlo(source)
    assert mc.tasks == {"y": "classification"}
    assert "'label'" in mc.notices[0]


@pytest.mark.parametrize(
    ("ending", "output", "classes", "task", "shape"),
    [
        ("logits = Identity(z)", "logits", 1, "auto", (4,)),
        ("y = Sigmoid(z)", "y", 1, "auto", (4,)),
        ("y = Sigmoid(z)", "y", 3, "auto", (4, 3)),
        ("y = Identity(z)", "y", 3, "multilabel", (4, 3)),
    ],
)
def test_independent_classes(ending, output, classes, task, shape):
    estimate = run(classifier(ending, output, classes), task=task)
    samples = estimate.samples.astype(np.float64)
    probs = samples if "Sigmoid" in ending else special.expit(samples)
    entropy = stats.bernoulli(probs.mean(axis=0)).entropy()
    np.testing.assert_allclose(estimate.probs, probs.mean(axis=0), strict=True)
    np.testing.assert_allclose(estimate.entropy, entropy.reshape(shape), strict=True, atol=1e-12)
    information = entropy - stats.bernoulli(probs).entropy().mean(axis=0)
    np.testing.assert_allclose(estimate.mutual_information, information.reshape(shape), atol=1e-9)


def test_sigmoids_are_not_one_distribution():
    with pytest.raises(OptionError, match="multilabel"):
        MonteCarlo(classifier("y = Sigmoid(z)", "y"), task="classification")


@pytest.mark.parametrize(
    ("ending", "shape", "axis"),
    [("logits = Identity(c)", "N,3,5,4", 1), ("logits = Transpose<perm=[0,2,3,1]>(c)", "N,5,4,3", 3)],
)
def test_segmentation_finds_its_channels(ending, shape, axis):
    text = f"g (float[N,2,5,4] x) => (float[{shape}] logits) {{ d = Dropout(x) c = Conv(d, w) {ending} }}"
    estimate = run(model(text, w=(3, 2, 1, 1)), {"x": normal(2, 2, 5, 4)})
    assert (estimate.task, estimate.entropy.shape) == ("segmentation", (2, 5, 4))
    assert_distribution(estimate, special.softmax(estimate.samples.astype(np.float64), axis + 1), axis)


def test_classes_before_rows():
    text = "g (float[N,6] x) => (float[6,N] y) { d = Dropout(x) s = Softmax(d) y = Transpose(s) }"
    estimate = run(model(text))
    assert (estimate.row_axis, estimate.class_axis) == (1, 0)
    assert_distribution(estimate, estimate.samples.astype(np.float64), 0)


@pytest.mark.parametrize("shape", [(-1, 4, 1, 1), (-1, 4, 1), (-1, 1, 4)])
def test_a_dense_layer_keeps_its_classes_among_axes_of_one(shape):
    text = "g (float[N,6] x) => (float[N,?,?{}] logits) {{ d = Dropout(x) z = MatMul(d, w) logits = Reshape(z, s) }}"
    estimate = run(model(text.format(",?" * (len(shape) - 3)), w=(6, 4), s=np.array(shape, np.int64)))
    assert (estimate.task, estimate.class_axis) == ("classification", shape.index(4))
    assert_distribution(
        estimate, special.softmax(estimate.samples.astype(np.float64), shape.index(4) + 1), shape.index(4)
    )


def test_a_pooled_convolution_is_a_classifier():
    text = "g (float[N,2,3,3] x) => (float[N,2,1,1] y) { d = Dropout(x) p = GlobalAveragePool(d) y = Softmax(p) }"
    estimate = run(model(text, opset=9), {"x": normal(2, 2, 3, 3)})
    assert estimate.task == "classification"
    assert_distribution(estimate, estimate.samples.astype(np.float64), 1)


def test_angular_spread():
    angle = 0.3
    pair = np.array([[np.cos(angle), np.sin(angle)], [5 * np.cos(angle), -5 * np.sin(angle)]])
    estimate = of(pair, "embedding")
    share = (estimate.samples[..., 1] > 0).mean(axis=0)
    length = np.hypot(np.cos(angle), (2 * share - 1) * np.sin(angle))
    np.testing.assert_allclose(estimate.angular_spread, np.arccos(length))
    assert estimate.angular_spread.min() > 0.2
    assert of(0 * pair, "embedding").angular_spread.tolist() == [0, 0]
    assert run(classifier("embedding = Identity(z)", "embedding")).angular_spread.shape == (4,)


EXTREMES = st.sampled_from([0.0, 1e-30, -3.0, 80.0, -800.0, 3e38, -3e38, np.inf, -np.inf])


@given(
    st.lists(EXTREMES, min_size=12, max_size=12),
    st.sampled_from([1, 3]),
    st.sampled_from(["classification", "multilabel"]),
)
def test_uncertainty_is_never_nan_or_negative(values, classes, task):
    estimate = of(np.array(values, np.float32).reshape(-1, classes), task)
    assert ((estimate.probs >= 0) & (estimate.probs <= 1)).all()
    assert ((estimate.mutual_information >= 0) & (estimate.mutual_information <= estimate.entropy)).all()
    assert not np.signbit(estimate.entropy).any()


def test_a_masked_class_has_no_spread():
    source = model(
        "g (float[N,6] x) => (float[N,3] logits) { d = Dropout(x) z = MatMul(d, w) logits = Add(z, mask) }",
        w=(6, 3), mask=np.array([0, -np.inf, 0], np.float32),
    )  # fmt: skip
    estimate = run(source)
    assert [each[0, 1] for each in (estimate.mean, estimate.std, estimate.probs)] == [-np.inf, 0, 0]


def test_nan_scores_are_an_error():
    with pytest.raises(ModelError, match="holds NaN"):
        run(classifier(), {"x": np.full((1, 6), np.nan, np.float32)})


@pytest.mark.parametrize(("name", "dtype"), [("float16", np.float16), ("double", np.float64)])
def test_other_float_types(name, dtype):
    text = f"g ({name}[N,6] x) => ({name}[N,6] logits) {{ d = Dropout(x) logits = Reshape(d, a) }}"
    estimate = run(model(text, a=ints(-1, 6)), {"x": normal(3, 6).astype(dtype)})
    assert estimate.samples.dtype == dtype
    assert_distribution(estimate, special.softmax(estimate.samples.astype(np.float64), -1), -1)
