import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats

from onnxdrop.errors import InputError, OptionError
from onnxdrop.fits import regressor, scaling
from onnxdrop.fits.classifier import ClassifierFit, scores
from onnxdrop.fits.conformal import MOST_SCORES, Conformal, rows_needed
from onnxdrop.fits.fit import Raw, split
from onnxdrop.fits.regressor import RegressorFit
from onnxdrop.fits.tables import centers, fit_for
from onnxdrop.tasks.classification import Classification
from tests.calibration.examples import one_pass


def draw_classes(rng, rows, classes, temperature):
    logits = rng.normal(0, 2, (rows, classes))
    return logits * temperature, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


@given(st.integers(0, 2**32 - 1), st.integers(2, 9), st.sampled_from([0.03, 0.5, 1, 3, 30]))
def test_the_temperature_matches_scipy(seed, classes, temperature):
    logits, labels = draw_classes(np.random.default_rng(seed), 200, classes, temperature)
    best = optimize.minimize_scalar(
        lambda log: -special.log_softmax(logits / np.exp(log), axis=1)[np.arange(200), labels].mean(),
        bounds=np.log([0.01, 100]),
        options={"xatol": 1e-8},
    )
    assert scaling.fit_temperature(logits, labels) == pytest.approx(np.exp(best.x), rel=1e-5)


def test_rows_without_an_error_do_not_sharpen_the_probabilities():
    assert scaling.fit_temperature(np.array([[2.0, 0], [0, 1]]), np.array([0, 1])) == 1


def test_a_model_that_is_always_wrong_gets_the_highest_temperature():
    assert scaling.fit_temperature(np.array([[2.0, 0], [0, 1]]), np.array([1, 0])) == pytest.approx(scaling.HOTTEST)


@pytest.mark.parametrize(("scale", "noise"), [(4, 1), (0, 9), (3e6, 2e5)])
def test_the_variance_model_is_as_likely_as_scipys(scale, noise):
    rng = np.random.default_rng(0)
    spread = rng.exponential(size=(4000, 1))
    errors = rng.normal(size=spread.shape) * np.sqrt(scale * spread + noise)

    def loss(pair):
        return -stats.norm.logpdf(errors, scale=np.sqrt(pair[0] * spread + pair[1])).mean()

    best = optimize.minimize(lambda logs: loss(np.exp(logs)), np.log([scale + 0.1, noise]))
    found = np.ravel(regressor.fit_variance(errors, spread))
    assert loss(found) <= best.fun + 1e-4
    assert found == pytest.approx([scale, noise], rel=0.2, abs=0.3)


def test_without_spread_the_noise_is_the_mean_squared_error():
    scale, noise = regressor.fit_variance(np.array([[1.0, 0], [-3, 0]]), np.zeros((2, 2)))
    assert scale.tolist() == [0, 0]
    assert noise.tolist() == [5, regressor.LEAST_VARIANCE]


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_the_tuning_rows_and_the_held_out_rows_do_separate_jobs(task):
    rng = np.random.default_rng(0)
    logits, labels = draw_classes(rng, 101, 3, 2)
    raw = Raw(special.softmax(logits, 1), rng.exponential(size=logits.shape))
    labels = labels if task == "classification" else logits + rng.normal(size=logits.shape)
    tuning, held_out = split(np.arange(101), seed=-5)
    assert sorted([*tuning, *held_out]) == list(range(101))
    changed = labels.copy()
    changed[held_out] = labels[held_out[::-1]]
    first, second = (vars(fit_for(task, "y").fit(raw, each, tuning, held_out)) for each in (labels, changed))
    assert {name for name in first if first[name] != second[name]} == {"conformal"}
    assert first["conformal"].rows == 51


@pytest.mark.parametrize(("rows", "coverage", "rank"), [(9, 0.9, 9), (99, 0.55, 55), (100, 0.9, 91), (1000, 0.5, 501)])
def test_the_threshold_is_the_conformal_order_statistic(rows, coverage, rank):
    assert Conformal.fit(np.arange(rows, 0.0, -1)).threshold(coverage) == rank


@given(st.integers(1001, 30_000), st.integers(1, 999))
def test_thinned_scores_are_exact_to_three_decimals_and_safe_between(rows, thousandths):
    conformal = Conformal.fit(np.arange(1.0, rows + 1))
    assert len(conformal.scores) == MOST_SCORES
    assert conformal.threshold(thousandths / 1000) == -(-thousandths * (rows + 1) // 1000)
    assert conformal.threshold((thousandths - 0.4) / 1000) == conformal.threshold(thousandths / 1000)


def test_a_coverage_beyond_the_rows_is_refused():
    assert [rows_needed(coverage) for coverage in (0.5, 0.9, 0.95, 0.99)] == [1, 9, 19, 99]
    with pytest.raises(InputError, match=r"needs 99 held-out rows, but the calibration has 98\. Ask for 0\.9898 or"):
        Conformal.fit(np.arange(98.0)).threshold(0.99)


@pytest.mark.parametrize("coverage", [0, 1, 90, -0.1, float("nan"), "0.9"])
def test_a_coverage_that_is_no_share_is_refused(coverage):
    with pytest.raises(OptionError, match="between 0 and 1"):
        Conformal.fit(np.arange(98.0)).threshold(coverage)


def test_a_sure_one_logit_head_scores_alike_in_one_pass_and_in_a_mean_of_probabilities():
    logits = np.array([[-60.0], [-33], [-20], [20], [33], [60]])
    assert scores(Raw(special.expit(logits), logits)) == pytest.approx(scores(one_pass(logits)), abs=1e-6)
    assert scores(one_pass(logits))[2] == pytest.approx([np.exp(-20), 20], rel=1e-6)


def test_rows_that_tie_at_a_limit_stay_inside_it_after_rounding():
    tied = Conformal.fit(np.full(20, 0.3))
    probs = np.exp(-np.array([[0.3 + 1e-12], [0.3001]]))
    assert ClassifierFit(tied, 1, lenient=True).apply(Raw(probs, probs), 0.9)["prediction_set"][:, 1].tolist() == [
        True,
        False,
    ]
    sure = Raw(np.array([[1.0, 0]]), np.zeros((1, 1)))
    assert ClassifierFit(Conformal.fit(np.zeros(20)), 0.01).apply(sure, 0.9)["prediction_set"][0, 0]
    variance = np.array([[2 + 1e-12], [2.001]]) ** 2
    found = RegressorFit(tied, (1.0,), (0.0,), (2.0,)).apply(Raw(variance, variance), 0.9)
    assert found["abstain"].tolist() == [False, True]


@pytest.mark.parametrize("columns", [1, 4])
def test_every_kind_of_output_gives_the_same_log_probabilities(columns):
    logits = np.random.default_rng(0).normal(size=(5, columns))
    expected = special.log_softmax(np.c_[np.zeros(5), logits] if columns == 1 else logits, axis=1)
    shown = expected[:, -columns:]
    for kind, values in {"logits": logits, "log_probabilities": shown, "probabilities": np.exp(shown)}.items():
        assert -scores(Raw(centers(values, Classification(kind)), values)) == pytest.approx(expected)


def test_a_method_with_no_wrong_row_takes_its_rivals_temperature():
    logits = np.random.default_rng(0).normal(size=(100, 3))
    labels, tuning, held_out = logits.argmax(axis=1), np.arange(50), np.arange(50, 100)
    right, erring = (one_pass(each) for each in (logits, np.r_[-logits[:1], logits[1:]]))

    def temperature(raw, rival):
        return ClassifierFit.fit(raw, labels, tuning, held_out, rival).temperature

    assert temperature(right, erring) == temperature(erring, right) == temperature(erring, None) < 0.5
    assert temperature(right, right) == temperature(right, one_pass(-logits)) == 1
    losses = [ClassifierFit.tuned_losses(raw, labels).mean() for raw in (right, erring)]
    assert losses[0] < losses[1]


@pytest.mark.parametrize("targets", [1, 40])
def test_a_regressor_abstains_as_often_for_any_number_of_targets(targets):
    rng = np.random.default_rng(0)
    spread = rng.gamma(2, size=(3000, targets)) * rng.uniform(1, 1000, targets)
    raw, labels = Raw(np.zeros_like(spread), spread), rng.normal(0, np.sqrt(spread))
    fit = RegressorFit.fit(raw, labels, np.arange(1000), np.arange(1000, 2000))
    assert 0.03 < fit.apply(raw.take(np.arange(2000, 3000)), 0.9)["abstain"].mean() < 0.08
