import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from scipy import special, stats

import onnxdrop
from benchmarks.timing import run_measured
from onnxdrop import MonteCarlo
from onnxdrop.engine.plan import Plan
from onnxdrop.errors import InputError, ModelError, OptionError, SetupError
from onnxdrop.runtime.providers import cuda_problem
from onnxdrop.runtime.runner import Runner
from tests.mc.graphs import INDEPENDENT, MIXING, classifier, ints, model, normal

DIGITS = "models/digits.onnx"
X = np.loadtxt("models/digits.csv", np.float32, delimiter=",")


def samples(mc, x, **options):
    return next(iter(mc.run({"x": x}, keep_samples=True, **options).values())).samples


def test_the_digits_that_it_gets_wrong_are_the_uncertain_ones():
    estimate = MonteCarlo(DIGITS).run({"x": X})["logits"]
    right = estimate.probs.argmax(axis=1) == np.loadtxt("models/digits-labels.csv")
    assert right.mean() > 0.96
    assert estimate.mutual_information[~right].mean() > 3 * estimate.mutual_information[right].mean()


def test_the_spread_of_a_linear_layer_is_the_textbook_one():
    w, x = normal(6, 3, seed=2), normal(2, 6)
    source = model("g (float[N,6] x) => (float[N,3] y) { d = Dropout(x) y = MatMul(d, w) }", w=w)
    estimate = MonteCarlo(source, samples=40_000, rate=0.2).run({"x": x})["y"]
    assert (np.abs(estimate.mean - x @ w) < 4 * estimate.stderr).all()
    np.testing.assert_allclose(estimate.variance, (x**2) @ (w**2) * 0.2 / 0.8, rtol=0.05)


@pytest.mark.parametrize("threads", [1, 2])
def test_batches_and_threads_change_no_mask(threads):
    whole, mc = samples(MonteCarlo(DIGITS, seed=5, row_keys="position"), X), MonteCarlo(DIGITS, seed=5, threads=threads)
    parts = [samples(mc, X[rows], row_ids=rows) for rows in np.array_split(np.arange(len(X)), [1, 8, 200])]
    np.testing.assert_allclose(np.concatenate(parts, axis=1), whole, atol=1e-4)
    assert np.abs(samples(MonteCarlo(DIGITS, seed=6), X) - whole).mean() > 0.1


def test_rate_zero_and_the_plain_pass_reproduce_the_model():
    expected = onnxruntime.InferenceSession(DIGITS).run(None, {"x": X})[0]
    estimate = MonteCarlo(DIGITS, rate=0).run({"x": X})["logits"]
    np.testing.assert_allclose(estimate.mean, expected, atol=1e-5)
    assert estimate.std.max() < 1e-5
    np.testing.assert_allclose(MonteCarlo(DIGITS).run_plain({"x": X})["logits"], expected, atol=1e-5)


def test_a_fresh_seed_is_reported():
    one, other = MonteCarlo(DIGITS, seed=None), MonteCarlo(DIGITS, seed=None)
    assert one.seed != other.seed
    np.testing.assert_array_equal(samples(one, X[:2]), samples(MonteCarlo(DIGITS, seed=one.seed), X[:2]))


def test_it_can_be_shared_between_threads():
    mc = MonteCarlo(model("g (float[N,L] x) => (float[N,L] y) { t = Tanh(x) y = Dropout(t) }"))
    inputs = [normal(1 + index % 3, 1 + index % 5, seed=index) for index in range(40)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: samples(mc, x), inputs))
    for x, result in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(result, samples(mc, x))


def test_a_pickle_needs_no_file(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(onnx.load(DIGITS), path)
    mc = MonteCarlo(path, seed=None)
    expected, data = samples(mc, X[:3]), pickle.dumps(mc)
    path.unlink()
    np.testing.assert_array_equal(samples(pickle.loads(data), X[:3]), expected)


def test_external_weights_and_an_enabled_model(tmp_path):
    expected = samples(MonteCarlo(DIGITS), X[:3])
    onnx.save(onnx.load(DIGITS), tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    np.testing.assert_array_equal(samples(MonteCarlo(tmp_path / "model.onnx"), X[:3]), expected)
    for options in ({}, {"portable": True}, {"mode": "train", "inputs": ["keys", "ratio", "active"]}):
        np.testing.assert_array_equal(samples(MonteCarlo(onnxdrop.enable(DIGITS, **options).model), X[:3]), expected)


def test_the_source_is_left_alone_and_may_be_out_of_order():
    source = classifier()
    expected = samples(MonteCarlo(source), normal(2, 6))
    nodes = list(source.graph.node)[::-1]
    del source.graph.node[:]
    source.graph.node.extend(nodes)
    before = source.SerializeToString()
    np.testing.assert_array_equal(samples(MonteCarlo(source), normal(2, 6)), expected)
    assert source.SerializeToString() == before


def test_lengths_share_their_sessions(monkeypatch):
    made, start = [], Runner.__init__
    monkeypatch.setattr(Runner, "__init__", lambda self, *a: made.append(self) or start(self, *a))
    text = "g (float[N,L,6] x) => (float[N,6] y) { t = Tanh(x) d = Dropout(t) p = Relu(d) y = Gather<axis=1>(p, i) }"
    mc = MonteCarlo(model(text, i=np.int64(0)))
    for length in range(2, 12):
        mc.run({"x": normal(2, length, 6)})
    assert len(made) == 3


def test_memory_does_not_grow_with_the_samples(tmp_path):
    """The whole process is measured, since Python's tracing does not see what onnxruntime holds."""
    onnx.save(model("g (float[N,3,32,32] x) => (float[N,3,32,32] logits) { logits = Dropout(x) }"), tmp_path / "m.onnx")
    script = """import sys, numpy, onnxdrop
onnxdrop.MonteCarlo(sys.argv[1], samples=int(sys.argv[2])).run({"x": numpy.ones((1, 3, 32, 32), "f")})"""
    few, many = (run_measured([sys.executable, "-c", script, tmp_path / "m.onnx", count])[1] for count in (2000, 32000))
    # The samples of the second are 400 MB.
    assert many < few + 30e6


@pytest.mark.parametrize("tolerance", [None, 0.01])
def test_progress_adds_up_to_the_rows(tolerance):
    steps = []
    MonteCarlo(DIGITS, tolerance=tolerance).run({"x": X}, progress=steps.append)
    assert (len(steps) > 1, sum(steps)) == (True, pytest.approx(len(X)))


LOOKS = [6, 8, 10, 12, 15, 18, 22, 27, 30]


@pytest.mark.parametrize("capacity", [5, 4096])
def test_adaptive_sampling_stops_at_the_first_look_under_the_tolerance(monkeypatch, capacity):
    monkeypatch.setattr(Plan, "capacity", lambda *_: capacity)
    full = samples(MonteCarlo(DIGITS), X[:80])
    probs = special.softmax(full.astype(np.float64), -1)
    settled = np.array([stats.sem(probs[:count]).max(axis=1) < 0.005 for count in LOOKS[:-1]] + [[True] * 80])
    expected = np.array(LOOKS)[settled.argmax(axis=0)]
    estimate = MonteCarlo(DIGITS, tolerance=0.005).run({"x": X[:80]}, keep_samples=True)["logits"]
    assert estimate.samples_used.tolist() == expected.tolist()
    assert len(set(expected)) > 3
    past = np.arange(30)[:, None, None] >= expected[:, None]
    np.testing.assert_allclose(estimate.samples, np.where(past, np.nan, full), atol=1e-4)
    np.testing.assert_allclose(estimate.probs, np.nanmean(np.where(past, np.nan, probs), axis=0), atol=1e-5)
    assert estimate.probs_stderr[expected < 30].max() < 0.005


@pytest.mark.parametrize("source", [INDEPENDENT["an operator without a rule"][0], MIXING["a running sum"][0]])
def test_adaptive_sampling_without_folding(source):
    x = normal(6, *[dim.dim_value for dim in source.graph.input[0].type.tensor_type.shape.dim[1:]])
    full = samples(MonteCarlo(source), x)
    tolerance = float(np.median(stats.sem(full[:12]).max(axis=1)))
    estimate = MonteCarlo(source, tolerance=tolerance, min_samples=3).run({"x": x})["y"]
    assert len(set(estimate.samples_used)) > 1
    for row, count in enumerate(estimate.samples_used):
        np.testing.assert_allclose(estimate.mean[row], full[:count, row].mean(axis=0), atol=1e-5)


TWO_HEADS = model(
    "g (float[N,6] x, float[N,6] z) => (float[N,6] noisy, float[N,6] fixed) { noisy = Dropout(x) fixed = Neg(z) }"
)


def test_an_output_that_no_dropout_reaches():
    mc = MonteCarlo(TWO_HEADS, task="regression")
    fixed = mc.run({"x": normal(2, 6), "z": np.ones((2, 6))})["fixed"]
    assert (fixed.mean.tolist(), fixed.std.max()) == ([[-1] * 6] * 2, 0)
    assert "no dropout reaches 'fixed'" in mc.notices[0]
    with pytest.raises(ModelError, match="no dropout reaches 'fixed'"):
        MonteCarlo(TWO_HEADS, outputs=["fixed"])


def test_an_output_that_is_left_out_needs_no_input():
    assert list(MonteCarlo(TWO_HEADS, outputs=["noisy"]).run({"x": normal(2, 6)})) == ["noisy"]


def test_inputs_that_hold_no_rows():
    source = model(
        """g (float[N,6] x, float[M,6] documents, float[1] scale, float[1] bias) => (float[N,M] y) {
            d = Dropout(x) p = Gemm<transB=1>(d, documents) s = Mul(p, scale) y = Add(s, bias)
        }""",
        bias=np.zeros(1, np.float32),
    )
    mc = MonteCarlo(source)
    assert [(spec.row_axis, spec.optional) for spec in mc.inputs] == [
        (0, False),
        (None, False),
        (None, False),
        (None, True),
    ]
    feeds = {"x": normal(2, 6), "documents": normal(5, 6), "scale": [2.0]}
    np.testing.assert_allclose(mc.run(feeds | {"bias": [3.0]})["y"].mean, mc.run(feeds)["y"].mean + 3, atol=1e-5)


def test_a_model_without_dropout_gets_some_and_says_so():
    mc = MonteCarlo(onnxdrop.strip(DIGITS).model)
    assert mc.run({"x": X[:4]})["logits"].std.min() > 0
    assert "not calibrated" in " ".join(mc.notices)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"y": X}, r"no input 'y'. The model takes 'x' \(float32 \[batch, 64\]\)"),
        ({}, "'x' is missing"),
        (X, "must map names to arrays"),
        ({"x": X[:, :8]}, r"expects float32 \[batch, 64\], but was given float32 \[360, 8\]"),
        ({"x": X[0]}, "Add the missing axes"),
        ({"x": X[:0]}, "no rows"),
        ({"x": X.astype(str)}, "Convert it"),
        ({"x": X.astype(np.float64) * 1e300}, "cannot hold"),
        ({"x": [[1], [2, 3]]}, "not an array"),
    ],
)
def test_bad_inputs(feeds, message):
    with pytest.raises(InputError, match=message):
        MonteCarlo(DIGITS).run(feeds)


def test_rows_and_ids_must_agree():
    with pytest.raises(InputError, match="'x' has 2, 'z' has 3"):
        MonteCarlo(TWO_HEADS).run({"x": normal(2, 6), "z": normal(3, 6)})
    for ids in ([1], [0.5, 1], ["a", "b"]):
        with pytest.raises(InputError, match="row_ids"):
            MonteCarlo(DIGITS).run({"x": X[:2]}, row_ids=ids)


@pytest.mark.parametrize(
    "options",
    [
        {"samples": 1}, {"samples": 2.5}, {"seed": 2**63}, {"rate": 1}, {"task": "guess"}, {"task": {"y": "auto"}},
        {"threads": 0}, {"tolerance": 0}, {"tolerance": np.nan}, {"min_samples": 1}, {"outputs": ["y"]},
        {"device": "tpu"}, {"device": "cuda:x"}, {"sure": 0}, {"sure": 99.5}, {"precision": "int4"}, {"row_keys": "id"},
    ],
)  # fmt: skip
def test_bad_options(options):
    with pytest.raises(OptionError, match=next(iter(options))):
        MonteCarlo(DIGITS, **options)


def test_the_runtime_s_failures_are_plain_errors(capfd):
    source = model("g (int64[N] x) => (float[N,3] y) { e = Gather(w, x) y = Dropout(e) }", w=(5, 3))
    with pytest.raises(ModelError, match=r"fails on this input: .*out of data bounds") as caught:
        MonteCarlo(source).run({"x": ints(9)})
    assert ".cc" not in str(caught.value)
    with pytest.raises(ModelError, match=r"cannot load the model: .*Unheard"):
        MonteCarlo(model("g (float[N] x) => (float[N] y) { u = local.Unheard(x) y = Dropout(u) }")).run({"x": [1.0]})
    assert capfd.readouterr() == ("", "")


@pytest.mark.skipif(not cuda_problem(), reason="this machine has a GPU")
def test_cuda_never_falls_back_in_silence():
    with pytest.raises(SetupError, match="cannot run on CUDA"):
        MonteCarlo(DIGITS, device="cuda")
    assert "running on the CPU" in MonteCarlo(DIGITS, device="auto").notices[0]


@pytest.mark.gpu
@pytest.mark.skipif(bool(cuda_problem()), reason=f"needs CUDA: {cuda_problem()}")
def test_cuda_gives_the_samples_of_the_cpu():
    np.testing.assert_allclose(samples(MonteCarlo(DIGITS, device="cuda"), X), samples(MonteCarlo(DIGITS), X), atol=0.05)
