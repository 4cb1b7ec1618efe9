import json
import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
from scipy import special, stats

import onnxdrop
from onnxdrop.errors import InputError, ModelError, OptionError
from tests import real_models
from tests.calibration.examples import build, coverages

TWO_LAYERS = """net (float[batch, 6] x) => (float{shape} y) {{
    h = MatMul(x, w1)
    r = Relu(h)
    logits = MatMul(r, w2)
    {last}
}}"""


def stored(calibration, tmp_path):
    calibration.save(tmp_path / "calibration.json")
    return json.loads((tmp_path / "calibration.json").read_text())


@pytest.fixture
def net():
    """A random network whose logits are three times too large, and labels drawn from the right ones."""

    def make(columns, last="y = Identity(logits)", shape=None, rows=400):
        rng = np.random.default_rng(0)
        x, w1, w2 = (rng.normal(size=size).astype(np.float32) for size in ((rows, 6), (6, 64), (64, columns)))
        logits = np.maximum(x @ w1, 0) @ (w2 / 8)
        logits = np.c_[np.zeros(rows), logits] if columns == 1 else logits
        graph = TWO_LAYERS.format(shape=shape or f"[batch, {columns}]", last=last)
        return build(graph, w1=w1, w2=3 * w2 / 8), {"x": x}, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)

    return make


@pytest.mark.parametrize("name", ["digits", "diabetes"])
def test_mean_coverage_over_repeated_splits_is_within_two_points(name, request):
    data = request.getfixturevalue(name)
    settings = {"samples": 8} | ({"sites": "hidden", "rate": 0.1} if name == "diabetes" else {})
    asked = [0.8, 0.9, 0.95]
    shares = [coverages(data, asked, seed, **settings) for seed in range(30)]
    # A set holds the prediction, and the digits' are right more often than any of these ask.
    assert np.mean(shares, axis=0) == pytest.approx([0.975] * 3 if name == "digits" else asked, abs=0.02)


@pytest.mark.parametrize(
    ("columns", "last", "shape"),
    [
        (4, "y = Identity(logits)", None),
        (4, "y = Softmax(logits)", None),
        (4, "y = LogSoftmax(logits)", None),
        (1, "y = Identity(logits)", None),
        (1, "y = Sigmoid(logits)", None),
        (1, "axes = Constant<value_ints = [1]>()\ny = Squeeze(logits, axes)", "[batch]"),
    ],
)
def test_an_overconfident_classifier_is_cooled_whatever_its_head(net, tmp_path, columns, last, shape):
    model, inputs, labels = net(columns, last, shape, rows=1000)
    calibration = onnxdrop.calibrate(
        model, inputs, labels, task="classification", sites="head", rate=0.02, samples=4, cover="rows"
    )
    document = stored(calibration, tmp_path)
    assert document["one_pass"]["temperature"] == pytest.approx(3, rel=0.2)

    estimate = calibration.monte_carlo(model).run(inputs)["y"]
    result = calibration.apply(estimate)
    table = estimate.probs.reshape(1000, -1)
    with np.errstate(divide="ignore"):
        logs = np.log(np.maximum(np.c_[1 - table, table], 1e-12) if columns == 1 else table)
    expected = special.softmax(logs / document["monte_carlo"]["temperature"], axis=1)
    assert result.probs == pytest.approx(expected[:, -columns:].reshape(estimate.mean.shape))
    assert result.entropy == pytest.approx(stats.entropy(expected, axis=1))
    assert result.prediction_set[np.arange(1000), labels].mean() == pytest.approx(0.9, abs=0.03)
    assert (result.abstain == (result.prediction_set.sum(axis=1) != 1) | result.novel).all()
    assert 0 < result.abstain.mean() < 1
    assert all(field.shape[result.row_axis_of(name)] == 1000 for name, field in result.fields().items())


def test_rows_need_not_be_on_the_first_axis(net):
    model, inputs, labels = net(3)
    turned = net(3, "p = Softmax(logits)\ny = Transpose(p)", "[3, batch]")[0]
    results = []
    for each in (model, turned):
        calibration = onnxdrop.calibrate(each, inputs, labels, task="classification", sites="r=0.1", samples=4)
        results.append(calibration.apply(calibration.monte_carlo(each).run(inputs)["y"]))
    assert pytest.approx(results[0].probs, abs=1e-5) == results[1].probs.T
    assert (results[1].row_axis_of("probs"), results[1].row_axis_of("prediction_set")) == (1, 0)
    assert np.mean(results[1].prediction_set == results[0].prediction_set) > 0.998


def test_the_example_in_the_manual_runs(monkeypatch, capsys):
    root = Path(__file__).parents[2]
    monkeypatch.chdir(root)
    exec((root / "docs" / "calibration.md").read_text().split("```python\n")[1].partition("```")[0], {})
    assert capsys.readouterr().out.partition(". ")[2].startswith("Against one pass with scaled probabilities")


def test_intervals_widen_with_the_spread_and_hold_for_all_targets_at_once(net):
    model, inputs, _ = net(2, rows=2000)
    settings = {"task": "regression", "sites": "head", "rate": 0.2, "samples": 12}
    # The truth is one more sample, so the spread is exactly what predicts the error.
    truth = onnxdrop.MonteCarlo(model, seed=5, **settings).run(inputs, keep_samples=True)["y"].samples[0]
    calibration = onnxdrop.calibrate(model, {"x": inputs["x"][:1000]}, truth[:1000], **settings)
    result = calibration.apply(calibration.monte_carlo(model).run({"x": inputs["x"][1000:]})["y"], coverage=0.8)
    inside = (result.lower <= truth[1000:]) & (truth[1000:] <= result.upper)
    assert inside.all(axis=1).mean() == pytest.approx(0.8, abs=0.04)
    assert stats.spearmanr((result.upper - result.lower)[:, 0], result.std[:, 0]).statistic == pytest.approx(1)
    assert 0.02 < result.abstain[~result.novel].mean() < 0.08
    assert result.predictive_std[result.abstain].mean() > 1.3 * result.predictive_std[~result.abstain].mean()


def test_the_search_keeps_to_the_cost_limit(diabetes, tmp_path):
    done = []
    calibration = onnxdrop.calibrate(diabetes.model, {"x": diabetes.x}, diabetes.y, max_cost=3, progress=done.append)
    document = stored(calibration, tmp_path)
    assert document["sampling"]["sites"] == "head"
    assert {(trial["passes"] <= 3, trial["log_loss"] is not None) for trial in document["search"]} == {
        (True, True),
        (False, False),
    }
    tried = [trial for trial in document["search"] if trial["log_loss"]]
    assert document["sampling"]["rate"] == min(tried, key=lambda trial: trial["log_loss"])["rate"]
    assert sum(done) == pytest.approx(1)
    assert not any("not calibrated" in notice for notice in calibration.monte_carlo(diabetes.model).notices)


def test_the_search_never_sees_the_held_out_rows(diabetes, tmp_path):
    held_out = np.random.default_rng(0).permutation(300)[150:]
    changed = diabetes.y.copy()
    changed[held_out] += 40
    first, second = (
        stored(onnxdrop.calibrate(diabetes.model, {"x": diabetes.x}, y, samples=4), tmp_path)
        for y in (diabetes.y, changed)
    )
    assert first["search"] == second["search"] != []
    assert first["monte_carlo"]["noise"] == second["monte_carlo"]["noise"]
    assert first["monte_carlo"]["conformal"] != second["monte_carlo"]["conformal"]


@pytest.mark.parametrize(
    ("given", "searched"),
    [({"sites": "hidden"}, True), ({"sites": "hidden=0.3"}, False), ({"sites": "hidden", "rate": 0.3}, False)],
)
def test_only_what_is_left_open_is_searched(diabetes, tmp_path, given, searched):
    document = stored(onnxdrop.calibrate(diabetes.model, {"x": diabetes.x}, diabetes.y, samples=4, **given), tmp_path)
    assert bool(document["search"]) == searched
    assert document["sampling"].items() >= given.items()


def test_a_model_with_dropout_keeps_it_and_the_calibration_is_tied_to_the_model(digits, tmp_path):
    calibration = onnxdrop.calibrate(digits.model, {"x": digits.x}, digits.y, samples=8, tolerance=0.01)
    document = stored(calibration, tmp_path)
    assert (document["search"], document["sampling"]["sites"], document["sampling"]["rate"]) == ([], "existing", None)
    other = onnx.load(digits.model)
    estimate = pickle.loads(pickle.dumps(calibration)).monte_carlo(other).run({"x": digits.x})["logits"]
    assert set(estimate.samples_used) > {8}
    with pytest.raises(OptionError, match="already calibrated"):
        calibration.apply(calibration.apply(estimate))
    weight = next(tensor for tensor in other.graph.initializer if tensor.name == "weight2")
    weight.raw_data = bytes([weight.raw_data[0] ^ 1]) + weight.raw_data[1:]
    with pytest.raises(InputError, match="made for another model"):
        calibration.monte_carlo(other)


def test_an_estimate_of_another_number_of_samples_is_refused(digits):
    calibration = onnxdrop.calibrate(digits.model, {"x": digits.x}, digits.y, samples=4)
    with pytest.raises(InputError, match="holds for 4 samples, but the estimate has a row of 30"):
        calibration.apply(onnxdrop.MonteCarlo(digits.model).run({"x": digits.x[:2]})["logits"])


def test_one_of_several_outputs_is_chosen_by_name():
    graph = """net (float[batch, 2] x) => (float[batch, 1] a, float[batch, 1] b) {
        kept = Dropout(x, ratio)
        a = MatMul(kept, w)
        b = Neg(a)
    }"""
    model, x = build(graph, ratio=0.1, w=[[1], [2]]), np.random.default_rng(0).normal(size=(40, 2)).astype(np.float32)
    with pytest.raises(ModelError, match=r"outputs \['a', 'b'\]\. Name"):
        onnxdrop.calibrate(model, {"x": x}, x @ [1, 2])
    assert onnxdrop.calibrate(model, {"x": x}, x @ [1, 2], output="a", task="regression").notices == ()
    assert "worse than their mean" in " ".join(onnxdrop.calibrate(model, {"x": x}, x @ [1, 2] + 9, output="a").notices)
    with pytest.raises(InputError, match="no better than chance"):
        onnxdrop.calibrate(model, {"x": x}, x @ [1, 2], output="b")


def test_an_embedding_is_refused(digits):
    with pytest.raises(ModelError, match="is embedding, but only classification, multilabel, regression and boxes"):
        onnxdrop.calibrate(digits.model, {"x": digits.x}, digits.y, task="embedding")


def test_a_map_of_values_needs_such_labels():
    model = build("net (float[batch, 5, 3] x) => (float[batch, 5, 3] y) { y = Dropout(x, ratio) }", ratio=0.1)
    with pytest.raises(InputError, match=r"gives 1 value for each of \[5, 3\] pixels"):
        onnxdrop.calibrate(model, {"x": np.ones((30, 5, 3), np.float32)}, np.zeros(30), task="regression")


def test_bad_rows_are_refused(digits):
    def refused(message, x, y=digits.y, error=InputError, name="x", **options):
        with pytest.raises(error, match=message):
            onnxdrop.calibrate(digits.model, {name: x}, y, samples=2, **options)

    refused("360 input rows, but 359 labels", digits.x, digits.y[1:])
    refused("197 labelled rows are too few: .* 0.99 needs at least 198", digits.x[:197], digits.y[:197], coverage=0.99)
    refused("no rows", digits.x[:0], digits.y[:0])
    refused("expects 'x', but the input holds 'pixels'", digits.x, name="pixels")
    refused("cannot be made an array", digits.x[:2], [[1], [1, 2]])
    with pytest.raises(InputError, match=r"must map names to arrays or texts, .* but is a ndarray"):
        onnxdrop.calibrate(digits.model, digits.x, digits.y)
    spoiled = np.where(np.arange(360)[:, None] == 7, np.inf, digits.x)
    refused("NaN or infinite on 1 of 360 rows, first on row 7", spoiled, np.zeros((360, 10)), task="regression")
    refused("at least 1, but is nan", digits.x, error=OptionError, max_cost=float("nan"))


@pytest.mark.real
def test_a_scikit_learn_classifier_is_calibrated_through_its_zipmap(digits):
    model, x = real_models.sklearn_mlp(), digits.x + np.random.default_rng(0).normal(0, 4, digits.x.shape)
    calibration = onnxdrop.calibrate(model, {"X": x[:180]}, digits.y[:180], samples=8)
    found = onnxdrop.evaluate(model, {"X": x[180:]}, digits.y[180:], calibration=calibration).metrics
    assert calibration.output == "output_probability"
    assert found["log_loss"].monte_carlo_calibrated.value < 0.9 * found["log_loss"].one_pass.value
    assert found["coverage"].monte_carlo_calibrated.value == pytest.approx(0.9, abs=0.08)


@pytest.mark.real
@pytest.mark.parametrize("rows", [20, 57, 120, 2500])
def test_thresholds_match_mapie(rows):
    from mapie.classification import SplitConformalClassifier
    from mapie.regression import SplitConformalRegressor
    from sklearn.linear_model import LinearRegression, LogisticRegression

    from onnxdrop.fits.classifier import ClassifierFit, scores
    from onnxdrop.fits.conformal import Conformal
    from onnxdrop.fits.fit import Raw
    from onnxdrop.fits.regressor import RegressorFit
    from onnxdrop.fits.scaling import of_labels
    from tests.calibration.examples import one_pass

    rng = np.random.default_rng(rows)
    x = rng.normal(size=(rows + 600, 4))
    classes, targets = (x + rng.gumbel(size=x.shape)).argmax(axis=1), x.sum(axis=1) + rng.normal(size=len(x))
    train, new, held = np.split(np.arange(len(x)), [100, 600])
    levels = [0.5, 0.75, 0.9]

    classifier = LogisticRegression().fit(x[train], classes[train])
    raw = one_pass(classifier.decision_function(x))
    fit = ClassifierFit(Conformal.fit(of_labels(scores(raw)[held], classes[held])), 1.0, lenient=True)
    peer = SplitConformalClassifier(classifier, levels, "lac").conformalize(x[held], classes[held])
    sets = np.stack([fit.apply(raw.take(new), level)["prediction_set"] for level in levels], axis=-1)
    assert (sets == peer.predict_set(x[new])[1]).all()
    thresholds = peer._mapie_classifier.quantiles_
    assert [-np.expm1(-fit.conformal.threshold(level)) for level in levels] == pytest.approx(thresholds)

    regressor = LinearRegression().fit(x[train], targets[train])
    raw = Raw(regressor.predict(x)[:, None], np.zeros((len(x), 1)))
    fit = RegressorFit.fit(raw, targets[:, None], train, held)
    peer = SplitConformalRegressor(regressor, levels, "absolute").conformalize(x[held], targets[held])
    found = [fit.apply(raw.take(new), level) for level in levels]
    ends = np.stack([np.hstack([each["lower"], each["upper"]]) for each in found], axis=-1)
    assert ends == pytest.approx(peer.predict_interval(x[new])[1])


@pytest.mark.parametrize(
    ("names", "written"),
    [
        (np.array(["a", "b", "c"]), ["a", "b", "c"]),
        ([1, 2, 3], [1, 2, 3]),
        (np.array([b"a", b"b", b"c"]), ["a", "b", "c"]),
        ({2: "c", 0: "a", 1: "b"}, ["a", "b", "c"]),
    ],
)
def test_class_names_come_as_libraries_hold_them(net, names, written):
    model, inputs, labels = net(3, "y = Softmax(logits)", rows=40)
    options = {"samples": 3, "sites": "head", "rate": np.float32(0.25)}
    named = onnxdrop.evaluate(model, inputs, np.array(written)[labels], class_names=names, **options)
    assert named.metrics == onnxdrop.evaluate(model, inputs, labels, **options).metrics
    assert json.loads(json.dumps(named.to_dict()))["settings"]["rate"] == 0.25
    onnxdrop.calibrate(model, inputs, np.array(written)[labels], class_names=names, **options)


def test_arguments_of_the_wrong_type_are_named(net):
    model, inputs, labels = net(3, "y = Softmax(logits)", rows=40)
    wrong = [("class_names", each) for each in (3, {"a", "b", "c"}, {"a": 0, "b": 1, "c": 2})] + [("output", ["y"])]
    for function in (onnxdrop.calibrate, onnxdrop.evaluate):
        for name, value in wrong:
            with pytest.raises(OptionError, match=f"{name} must"):
                function(model, inputs, labels, **{name: value})
    with pytest.raises(OptionError, match="calibration must"):
        onnxdrop.evaluate(model, inputs, labels, calibration={})
    calibration = onnxdrop.calibrate(model, inputs, labels, samples=3)
    with pytest.raises(OptionError, match="one Estimate"):
        calibration.apply(calibration.monte_carlo(model).run(inputs))


@pytest.mark.parametrize("sites", ["last=1", "auto,last=1", "hidden, head"])
def test_the_sites_that_made_a_calibration_agree_with_it(net, sites):
    model, inputs, labels = net(3, "y = Softmax(logits)", rows=40)
    calibration = onnxdrop.calibrate(model, inputs, labels, samples=3, sites=sites, rate=0.1)

    def rows(sites):
        return onnxdrop.infer(model, inputs, calibration=calibration, sites=sites).rows

    assert rows(sites) == rows(sites.split(",")[::-1])
    for other in ("hidden=0.2", "head=0.3", "auto=0.3"):
        with pytest.raises(OptionError, match="does not hold for sites"):
            rows(other)
