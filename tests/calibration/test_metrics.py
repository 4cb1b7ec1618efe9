import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

from onnxdrop.evaluation import metrics, scoring
from onnxdrop.evaluation.comparison import Comparison, Figure, compare, verdict
from onnxdrop.fits.classifier import ClassifierFit
from onnxdrop.fits.conformal import Conformal
from onnxdrop.fits.fit import Raw
from onnxdrop.fits.regressor import RegressorFit
from onnxdrop.options.decision import Decision
from tests.calibration.examples import one_pass

seeds = st.integers(0, 2**32 - 1)


def resample(rng, rows):
    drawn = rng.integers(0, rows, rows)
    return drawn, np.bincount(drawn, minlength=rows)[None]


@pytest.mark.parametrize("classes", [2, 3, 7])
@pytest.mark.parametrize("seed", range(3))
def test_a_resample_of_a_classifier_matches_scikit_learn(seed, classes):
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, classes, 300)
    logits = rng.normal(0, 2, (300, classes)) + 2 * np.eye(classes)[labels]
    fit = ClassifierFit(Conformal.fit(rng.exponential(size=50)), 1.7, lenient=True)
    scored = scoring.score(ClassifierFit, one_pass(logits), labels, fit, 0.8, sampled=False)
    drawn, counts = resample(rng, 300)
    found = {name: metric(counts)[0] for name, metric in scoring.metrics_of(scored).items()}

    probs, truth = special.softmax(logits / 1.7, axis=1)[drawn], labels[drawn]
    right, confidence = probs.argmax(axis=1) == truth, probs.max(axis=1)
    accuracies, confidences = calibration_curve(right, confidence, n_bins=15)
    sizes = np.histogram(confidence, np.linspace(0, 1, 16))[0]
    sets = probs >= np.exp(-fit.conformal.scores[40])
    assert found == pytest.approx(
        {
            "accuracy": sk.accuracy_score(truth, probs.argmax(axis=1)),
            "log_loss": sk.log_loss(truth, probs),
            "brier": sk.brier_score_loss(truth, probs),
            "calibration_error": np.average(np.abs(accuracies - confidences), weights=sizes[sizes > 0]),
            "error_auroc": sk.roc_auc_score(~right, -confidence),
            "aurc": np.mean(np.cumsum(~right[np.argsort(-confidence)]) / np.arange(1, 301)),
            "coverage": sets[np.arange(300), truth].mean(),
            "set_size": sets.sum() / 300,
            "abstain_rate": np.mean(sets.sum(axis=1) != 1),
        },
        rel=1e-9,
    )


def test_a_regressor_matches_scikit_learn_and_scipy():
    rng = np.random.default_rng(0)
    raw = Raw(rng.normal(size=(200, 2)), rng.exponential(size=(200, 2)))
    labels = raw.center + rng.normal(size=(200, 2)) * np.sqrt(raw.spread)
    fit = RegressorFit(Conformal.fit(np.linspace(0.1, 1.9, 19)), (2.0, 0.5), (0.1, 0.3), (2.0, 1.5))
    scored = scoring.score(RegressorFit, raw, labels, fit, 0.9, sampled=True)
    found = {name: metric(np.ones((1, 200), int))[0] for name, metric in scoring.metrics_of(scored).items()}

    law = stats.norm(raw.center, np.sqrt(raw.spread * [2.0, 0.5] + [0.1, 0.3]))
    risk, doubt = ((labels - raw.center) ** 2).mean(axis=1), law.var().mean(axis=1)
    inside = [np.mean((law.interval(p)[0] <= labels) & (labels <= law.interval(p)[1])) for p in metrics.LEVELS]
    assert found == pytest.approx(
        {
            "rmse": np.sqrt(sk.mean_squared_error(labels, raw.center)),
            "log_loss": -law.logpdf(labels).mean(),
            "calibration_error": np.abs(inside - metrics.LEVELS).mean(),
            "error_auroc": sk.roc_auc_score(stats.rankdata(risk) > 180, doubt),
            "aurc": np.mean(np.cumsum(risk[np.argsort(doubt)]) / np.arange(1, 201)),
            "coverage": np.all(np.abs(labels - raw.center) <= 1.8 * law.std(), axis=1).mean(),
            "width": 3.6 * law.std().mean(),
            "abstain_rate": np.any(law.std() > [2.0, 1.5], axis=1).mean(),
        },
        rel=1e-9,
    )


@given(seeds, st.integers(1, 6))
def test_auroc_with_ties_is_the_mann_whitney_statistic(seed, levels):
    rng = np.random.default_rng(seed)
    scores, positive = rng.integers(0, levels, 60).astype(float), np.arange(60) % 2 == 0
    drawn, counts = resample(rng, 60)
    first, second = scores[drawn][positive[drawn]], scores[drawn][~positive[drawn]]
    expected = stats.mannwhitneyu(first, second, method="asymptotic").statistic / (len(first) * len(second))
    assert metrics.auroc(scores, positive)(counts)[0] == pytest.approx(expected)


def test_auroc_without_a_wrong_answer_is_undefined():
    assert np.isnan(metrics.auroc(np.arange(3.0), np.zeros(3, bool))(np.ones((1, 3), int))[0])


@given(seeds)
def test_the_risk_coverage_area_averages_over_the_orders_of_tied_rows(seed):
    rng = np.random.default_rng(seed)
    doubt, risk = rng.integers(0, 3, 5).astype(float), rng.random(5)
    drawn, counts = resample(rng, 5)
    orders = [list(order) for order in itertools.permutations(drawn) if (np.diff(doubt[list(order)]) >= 0).all()]
    curve = np.mean([risk[order].cumsum() / np.arange(1, 6) for order in orders], axis=0)
    assert metrics.aurc(doubt, risk)(counts)[0] == pytest.approx(curve.mean())
    assert metrics.risk_curve(doubt[drawn], risk[drawn]) == pytest.approx(curve)


def test_confident_rows_keep_their_order():
    raw = one_pass(np.array([[0.0, 40.0], [0.0, 50.0]]))
    assert scoring.uncertainty(ClassifierFit, raw, None, 0.9) == pytest.approx(np.exp([-40, -50]), abs=0)


def compare_losses(baseline, candidate):
    measures = {
        "one_pass_calibrated": {"log_loss": metrics.mean(baseline)},
        "monte_carlo_calibrated": {"log_loss": metrics.mean(candidate)},
    }
    return compare(measures, len(baseline), 0, seed=0)


def test_the_paired_interval_matches_scipy():
    rng = np.random.default_rng(0)
    baseline = rng.exponential(size=300)
    candidate = baseline - 0.02 + rng.normal(0, 0.05, 300)
    found = compare_losses(baseline, candidate)["log_loss"]
    expected = stats.bootstrap(
        (candidate, baseline), lambda a, b, axis: (a - b).mean(axis), paired=True, method="percentile", rng=1
    ).confidence_interval
    assert found.difference.value == pytest.approx((candidate - baseline).mean())
    assert (found.difference.low, found.difference.high) == pytest.approx(expected, abs=5e-4)
    # Unpaired intervals would not have seen it.
    assert found.difference.high < 0 < found.monte_carlo_calibrated.high - found.one_pass_calibrated.low


@pytest.mark.parametrize(
    ("shift", "noise", "word"),
    [(-0.05, 0.1, "better"), (0.05, 0.1, "worse"), (-0.005, 0.1, "no different"), (-0.0005, 0, "no different")],
)
def test_the_verdict_needs_a_difference_that_is_clear_and_not_negligible(shift, noise, word):
    baseline = np.linspace(0, 1, 200)
    comparisons = compare_losses(baseline, baseline + shift + noise * (-1) ** np.arange(200))
    assert verdict(True, comparisons, 3.0, Decision())[0] == word


def test_the_verdict_mentions_a_ranking_that_disagrees_with_it():
    comparisons = compare_losses(np.ones(20), np.ones(20))
    unused = dict.fromkeys(("one_pass", "one_pass_calibrated", "monte_carlo", "monte_carlo_calibrated"))
    comparisons["ood_auroc"] = Comparison(**unused, difference=Figure(0.1, 0.05, 0.15))
    comparisons["error_auroc"] = Comparison(**unused, difference=Figure(-0.1, -0.15, -0.05))
    word, line = verdict(True, comparisons, 3.0, Decision())
    assert word == "no different"
    assert line.endswith("3.0 times as long. Its error AUROC is worse. Its OOD AUROC is better.")
