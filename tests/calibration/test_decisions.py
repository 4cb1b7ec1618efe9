"""Risk, novelty, drift, adaptive sets and heads, by every way in."""

import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from scipy import special, stats

import onnxdrop
from onnxdrop.errors import InputError, ModelError, OptionError
from onnxdrop.evaluation import metrics, two_samples
from onnxdrop.fits import risk
from tests.calibration.examples import build

W, V = map(np.random.default_rng(0).standard_normal, [(6, 16), (16, 4)])
NET = (
    "g (float[n, 6] x) => (float[n, 4] logits) { a = MatMul(x, w) h = Relu(a) d = Dropout(h, p) logits = MatMul(d, v) }"
)
CLASSIFIER = build(NET, w=W, v=V, p=0.1)


def classified(count, seed):
    """Labels drawn from the model's own probabilities, with the chance that its answer is right."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(count, 6)).astype(np.float32)
    probs = special.softmax(np.maximum(x @ W, 0) @ V, axis=1)
    return x, (probs.cumsum(axis=1) < random.uniform(size=(count, 1))).sum(axis=1), probs


def regressor(*columns):
    """Each column is a * x0 + b * x1, of inputs above 0."""
    graph = f"""g (float[n, 2] x) => (float[n, {len(columns)}] y)
        {{ a = MatMul(x, w) h = Relu(a) d = Dropout(h, p) y = MatMul(d, v) }}"""
    return build(graph, w=np.eye(2), v=np.transpose(columns), p=0.0001)


def noisy(count, seed):
    """y is x0, with noise of the size x1."""
    random = np.random.default_rng(seed)
    x = random.uniform([1, 0.05], [2, 1], (count, 2)).astype(np.float32)
    return x, x[:, 0] + x[:, 1] * random.normal(size=count)


def applied(fitted, model, x, **options):
    return fitted.apply(fitted.monte_carlo(model).run({"x": x})[fitted.output], **options)


def test_a_lower_risk_never_answers_more_and_novel_rows_abstain():
    x, labels, _ = classified(4000, 0)
    fitted, new = onnxdrop.calibrate(CLASSIFIER, {"x": x}, labels), classified(500, 1)[0]
    new[0] *= 50
    estimate = fitted.monte_carlo(CLASSIFIER).run({"x": new})["logits"]
    abstain = np.array([fitted.apply(estimate, risk=each).abstain for each in np.linspace(0.04, 0.4, 30)])
    assert (abstain[1:] <= abstain[:-1]).all()
    assert abstain[0].sum() > 2 * abstain[-1].sum()
    plain = fitted.apply(estimate)
    assert (plain.novel[0], plain.abstain[0], plain.prediction_set[0].sum()) == (True, True, 1)
    np.testing.assert_array_equal(abstain[-1], plain.novel)
    other = onnxdrop.MonteCarlo(CLASSIFIER, **fitted.settings()).run({"x": new})["logits"]
    assert fitted.apply(other).novelty is None
    with pytest.raises(InputError, match="monte_carlo"):
        fitted.apply(other, risk=0.1)


def test_too_few_rows_say_how_many_are_needed():
    x, labels, _ = classified(1000, 0)
    with pytest.raises(InputError, match="needs at least 432"):
        onnxdrop.calibrate(CLASSIFIER, {"x": x[:100]}, labels[:100], risk=0.02)
    with pytest.raises(InputError, match=r"it takes about [\d,]+\. These rows support --risk 0\.0\d+ or more"):
        onnxdrop.calibrate(CLASSIFIER, {"x": x}, labels, risk=0.01)
    with pytest.raises(InputError, match="more rows would not help"):
        onnxdrop.calibrate(CLASSIFIER, {"x": x}, np.where(np.arange(1000) % 2, labels, labels[::-1]), risk=0.05)


def test_the_tests_are_scipys():
    for wrong, rows, chance in ((0, 200, 0.02), (17, 900, 0.03), (4900, 50000, 0.1)):
        assert risk.at_most(wrong, rows, chance) == pytest.approx(stats.binom.cdf(wrong, rows, chance), rel=1e-6)
    assert two_samples.fisher(9, 200, 31, 300) == pytest.approx(
        stats.fisher_exact([[9, 191], [31, 269]], "less").pvalue
    )
    random = np.random.default_rng(1)
    one, other = random.normal(size=400), random.normal(0.25, size=700)
    exact = stats.ks_2samp(one, other).pvalue
    assert exact <= two_samples.smirnov(one, other) < 1.5 * exact
    passing = metrics.passing(np.r_[np.arange(100.0), 10, 94.5, 95.5, 200], np.arange(104) >= 100, 0.95)
    assert passing(np.ones((1, 104), int)) == pytest.approx([0.25])


HEADS = {
    "mean-variance": regressor([1, 0], [0, 3]),
    "quantiles": regressor([1, -1.4], [1, 0], [1, 1.4]),
}


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("method", ["mc", "one-pass"])
def test_a_heads_intervals_follow_the_noise(head, method):
    (x, y), (new, truth) = noisy(4000, 0), noisy(9000, 1)
    result = applied(onnxdrop.calibrate(HEADS[head], {"x": x}, y, head=head, method=method), HEADS[head], new)
    covered = ((result.lower[:, 0] <= truth) & (truth <= result.upper[:, 0]))[np.argsort(new[:, 1])]
    assert covered.reshape(3, -1).mean(axis=1) == pytest.approx(0.9, abs=0.03 if head == "mean-variance" else 0.08)
    assert covered.mean() == pytest.approx(0.9, abs=0.015)


def test_a_regressors_risk_is_of_the_error_that_it_tolerates():
    (x, y), (new, truth), model = noisy(4000, 0), noisy(9000, 1), HEADS["mean-variance"]
    with pytest.raises(OptionError, match="--max-error"):
        onnxdrop.calibrate(model, {"x": x}, y, head="mean-variance", risk=0.05)
    result = applied(onnxdrop.calibrate(model, {"x": x}, y, head="mean-variance", risk=0.05, max_error=0.5), model, new)
    assert 0.01 < (np.abs(truth - result.mean[:, 0]) > 0.5)[~result.abstain].mean() < 0.05
    with pytest.raises(ModelError, match="a row has 3 values"):
        onnxdrop.calibrate(HEADS["quantiles"], {"x": x}, y, head="mean-variance")


ONE_LOGIT = build(NET.replace("[n, 4]", "[n, 1]"), w=W, v=V[:, :1] - V[:, 1:2], p=0.1)
CASES = {
    "risk": (CLASSIFIER, {"risk": 0.1}),
    "aps": (CLASSIFIER, {"sets": "aps", "method": "one-pass"}),
    "one logit": (ONE_LOGIT, {"sets": "aps"}),
    "blind": (regressor([1, 0]), {"method": "one-pass", "task": "regression"}),
    **{head: (model, {"head": head, "risk": 0.1, "max_error": 0.8}) for head, model in HEADS.items()},
}


@pytest.mark.parametrize("case", CASES)
def test_the_command_and_a_portable_export_give_the_librarys_fields(case, cli, tmp_path):
    model, options = CASES[case]
    x, y = classified(2000, 0)[:2] if model in (CLASSIFIER, ONE_LOGIT) else noisy(2000, 0)
    new = x[:50] * np.float32(1.01)
    new[7] *= 30
    onnx.save(model, path := tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", new)
    if model is ONE_LOGIT:
        y = classified(2000, 0)[2][:, :2] @ [1, -1] > np.where(np.arange(2000) % 9, 0, 1)
    onnxdrop.calibrate(path, {"x": x}, y, **options).save(tmp_path / "c.json")
    fitted = onnxdrop.Calibration.load(tmp_path / "c.json")
    live = applied(fitted, path, new).fields()
    assert live["novel"][7]
    common = ("--calibration", tmp_path / "c.json", "--seed", 0, "-o")
    assert cli("mc-export", path, "--portable", *common, tmp_path / "e.onnx").status == 0
    assert cli("mc-infer", path, tmp_path / "x.npy", *common, tmp_path / "r.npz").status == 0
    assert cli("mc-infer", path, tmp_path / "x.npy", *common, tmp_path / "r.csv").status == 0
    onnx.checker.check_model(tmp_path / "e.onnx", full_check=True)
    session = onnxruntime.InferenceSession(tmp_path / "e.onnx")
    exported = dict(zip((each.name for each in session.get_outputs()), session.run(None, {"x": new}), strict=True))
    exported[f"{fitted.output}.samples_used"] = live["samples_used"]
    for found in (exported, np.load(tmp_path / "r.npz")):
        for name, values in live.items():
            assert found[f"{fitted.output}.{name}"].shape == values.shape, name
            np.testing.assert_allclose(found[f"{fitted.output}.{name}"], values, 1e-4, 1e-5, err_msg=name)
    if "sets" in options:
        assert live["prediction_set"].any(axis=1).all()
    if "method" in options:
        assert "Dropout" not in str(onnx.load(tmp_path / "e.onnx"))
    if case == "blind":
        top = json.loads(cli("mc-infer", path, tmp_path / "x.npy", *common[:2], "--top", 1, "--json").out)["rows"]
        assert [(row["row"], row["y.abstain"]) for row in top] == [(7, True)]


def test_novelty_can_be_left_out(tmp_path):
    x, labels, _ = classified(6000, 0)
    fitted = onnxdrop.calibrate(CLASSIFIER, {"x": x}, labels, samples=2, novelty=False)
    fitted.save(tmp_path / "c.json")
    assert "novelty" not in (tmp_path / "c.json").read_text()
    assert applied(fitted, CLASSIFIER, x[:3], risk=0.1).novel is None
    assert onnxdrop.drift(CLASSIFIER, {"x": x / 3}, fitted).drifted


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(CLASSIFIER, "m.onnx")
    x, labels, _ = classified(1500, 0)
    np.savetxt("rows.csv", np.c_[x, labels, x[:, 0] > 0], "%g", ",", header="a,b,c,d,e,f,label,side", comments="")
    np.savetxt("far.csv", 8 * classified(200, 1)[0], "%g", ",", header="a,b,c,d,e,f", comments="")
    return x, labels


def drop_last_row(path):
    """A calibration knows only its whole input again."""
    Path(path).write_text("".join(Path(path).read_text().splitlines(keepends=True)[:-1]))


def test_evaluate_compares_scores_and_groups_and_names_the_command(files, cli):
    command = ("evaluate", "m.onnx", "rows.csv", "--labels", "label", "--by", "side", "--ood", "far.csv", "--risk", 0.1)
    found = json.loads(cli(*command, "--json").out)
    scores = found["ood_scores"]
    assert {name.rpartition(".")[2] for name in scores} == {
        "confidence",
        "entropy",
        "mutual_information",
        "energy",
        "novelty",
    }
    assert scores["novelty"]["auroc"]["value"] > 0.99 > 0.5 > scores["one_pass.entropy"]["auroc"]["value"]
    assert scores["novelty"]["answered"]["value"] < 0.03
    lead = {
        name: each["monte_carlo_calibrated"]["value"]
        for name, each in found["metrics"].items()
        if each["monte_carlo_calibrated"]
    }
    assert lead["answered_error"] < 0.1
    assert lead["ood_answered"] < 0.03
    assert [each["rows"] for each in found["groups"].values()] == np.bincount(files[0][:, 0] > 0).tolist()
    assert sum(each["rows"] * each["coverage"] for each in found["groups"].values()) == pytest.approx(
        1500 * lead["coverage"]
    )

    last = cli(*command[:5], "--exclude", "side", "--risk", 0.1).out.splitlines()[-1]
    deploy = shlex.split(last[last.index("onnxdrop calibrate") :])
    assert "one-pass" in deploy
    assert "risk 0.1, with 90% confidence" in cli(*deploy[1:]).out
    drop_last_row("rows.csv")
    again = cli(*command[:-2], "--calibration", "calibration.json")
    assert "verdict: one pass" in again.out
    assert "error if answered" in again.out


def test_drift_finds_a_few_strange_rows_and_lists_them(files, cli):
    assert cli("calibrate", "m.onnx", "rows.csv", "--labels", "label", "--exclude", "side", "-o", "c.json").status == 0
    x = classified(1000, 5)[0]
    np.save("same.npy", x)
    x[:120] *= 6
    np.save("mixed.npy", x)
    same, mixed = (
        json.loads(cli("drift", "m.onnx", name, "--calibration", "c.json", "--json").out)
        for name in ("same.npy", "mixed.npy")
    )
    assert (same["drifted"], mixed["drifted"]) == (False, True)
    assert len(mixed["unusual"]) == 10
    assert max(row["row"] for row in mixed["unusual"]) < 120
    assert "drifted: 200 rows against 750" in cli("drift", "m.onnx", "far.csv", "--calibration", "c.json").out


@pytest.mark.real
def test_the_thresholds_are_mapies():
    from mapie.classification import SplitConformalClassifier
    from mapie.regression import ConformalizedQuantileRegressor
    from mapie.risk_control.methods import compute_hoeffding_bentkus_p_value
    from sklearn.linear_model import LogisticRegression, QuantileRegressor

    from onnxdrop.fits.classifier import Cases, ClassifierFit
    from onnxdrop.fits.fit import Raw
    from onnxdrop.fits.heads import QuantileFit

    x, labels, _ = classified(1200, 0)
    net = LogisticRegression().fit(x[:400], labels[:400])
    theirs = SplitConformalClassifier(net, 0.9, "aps", random_state=0).conformalize(x[400:800], labels[400:800])
    raw = Raw(net.predict_proba(x), np.zeros((1200, 1)))
    ours = ClassifierFit.unfitted().with_sets(Cases(raw.take(slice(400, 800)), labels[400:800]), adaptive=True)
    assert (ours.apply(raw, 0.9)["prediction_set"] == theirs.predict_set(x)[1][..., 0]).mean() > 0.998

    x, y = noisy(800, 0)
    nets = [QuantileRegressor(quantile=each, alpha=0).fit(x[:400], y[:400]) for each in (0.05, 0.95, 0.5)]
    theirs = ConformalizedQuantileRegressor(nets, 0.9, prefit=True).conformalize(x[400:], y[400:])
    raw = QuantileFit.read(np.transpose([nets[at].predict(x) for at in (0, 2, 1)]), np.zeros((800, 3)))
    found = QuantileFit.fit(raw, y[:, None], np.arange(400), np.arange(400, 800)).apply(raw, 0.9)
    wanted = theirs.predict_interval(x, symmetric_correction=True)[1][..., 0]
    np.testing.assert_allclose(np.c_[found["lower"], found["upper"]], wanted, atol=0.02)

    theirs = compute_hoeffding_bentkus_p_value(np.array([7 / 500]), 500, 0.03, binary=True)
    assert risk.at_most(7, 500, 0.03) == pytest.approx(theirs.item())


def test_the_calibrations_own_rows_have_not_drifted():
    x, labels, _ = classified(600, 0)
    fitted = onnxdrop.calibrate(CLASSIFIER, {"x": x}, labels, samples=4)
    found = onnxdrop.drift(CLASSIFIER, {"x": x}, fitted)
    assert not found.drifted
    assert "these 600 rows are those that the calibration" in found.notices[0]
    far = onnxdrop.drift(CLASSIFIER, {"x": 3 * x}, fitted)
    assert far.tests["novelty"].drifted
    assert not far.notices


def test_drift_does_not_depend_on_a_targets_offset():
    one, other = np.random.default_rng(0).normal([[0], [0.3]], size=(2, 1000))
    assert two_samples.smirnov(one + 1e4, other + 1e4) < 1e-4
    tied = np.repeat([0.1, 0.2, 0.3], 300)
    assert two_samples.smirnov(tied, tied * (1 + 1e-5)) == 1


def test_groups_are_of_the_one_column_that_is_named(files, cli):
    command = ("evaluate", "m.onnx", "rows.csv", "--labels", "label", "--samples", 2, "--json", "--by")
    assert list(json.loads(cli(*command, "side", "--keep-columns", "side,label").out)["groups"]) == ["0", "1"]
    assert "takes one column" in cli(*command, "side,label").err


def test_the_command_to_deploy_reads_the_rows_as_they_were_evaluated(files, cli):
    def deployed(*options):
        last = cli("evaluate", "m.onnx", "rows.csv", "--labels", "label", *options).out.splitlines()[-1]
        command = last[last.index("onnxdrop calibrate") :]
        assert ("rows.csv" in command) == ("--calibration" not in options)
        assert cli(*shlex.split(command.replace("CALIBRATION_ROWS", "rows.csv"))[1:]).status == 0
        return onnxdrop.Calibration.load("calibration.json").record

    assert deployed("--by", "side", "--samples", 2).reading.features == {"x": list("abcdef")}
    options = ("--columns", "a:d,f,e", "--class-names", "0,1,3,2", "--no-novelty", "--samples", 2)
    assert cli("calibrate", "m.onnx", "rows.csv", "--labels", "label", *options, "-o", "c.json").status == 0
    drop_last_row("rows.csv")
    again = deployed("--calibration", "c.json")
    assert (again.reading.features, again.class_names, again.novelty) == ({"x": list("abcdfe")}, tuple("0132"), None)


@pytest.mark.parametrize("head", HEADS)
def test_a_head_does_not_hide_a_row_that_is_far_out_of_range(head):
    x, y = noisy(1000, 0)
    fitted = onnxdrop.calibrate(HEADS[head], {"x": x}, y, head=head, method="one-pass")
    result = applied(fitted, HEADS[head], np.float32([[1.5, 0.5], [100, 0.5]]))
    assert result.abstain.tolist() == [False, True]


def test_a_false_alarm_rate_that_does_not_apply_draws_a_notice():
    x, labels, _ = classified(198, 0)
    for novelty, text in ((True, "so the rate is 0.01."), (False, "has no effect")):
        fitted = onnxdrop.calibrate(CLASSIFIER, {"x": x}, labels, samples=2, novelty=novelty, false_alarm=0.001)
        assert text in " ".join(fitted.notices)


def test_the_verdict_names_a_heads_noise_as_the_rival():
    x, y = noisy(100, 0)
    found = onnxdrop.evaluate(HEADS["quantiles"], {"x": x}, y, head="quantiles", samples=2)
    assert "one pass with its head's noise" in found.summary


def test_oversampled_rows_draw_a_notice():
    x, labels, _ = classified(100, 0)
    fitted = onnxdrop.calibrate(CLASSIFIER, {"x": x.repeat(4, 0)}, labels.repeat(4), method="one-pass")
    assert "300 of the 400 rows repeat another" in " ".join(fitted.notices)
