"""The forms that scale probabilities, and the choice among them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss, log_loss
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier

from onnxdrop.fits.classifier import ClassifierFit
from onnxdrop.fits.conformal import UNSET
from onnxdrop.fits.descent import minimise
from onnxdrop.fits.fit import Raw
from onnxdrop.fits.scaling import Scaling, choose_scaling, fit_jointly


def drawn(rows, classes, seed=0):
    random = np.random.default_rng(seed)
    logits = random.normal(0, 2, (rows, classes))
    return logits, (logits + random.gumbel(size=logits.shape)).argmax(axis=1)


def chosen(logits, labels):
    return choose_scaling(special.softmax(logits, 1)[:, None], labels[:, None], np.arange(len(labels)))


def test_the_plainest_form_that_explains_the_labels_wins():
    logits, labels = drawn(3000, 3)
    assert chosen(logits, labels) == Scaling()
    assert chosen(3 * logits, labels) == Scaling(pytest.approx(3, rel=0.1))
    shifted = chosen(logits + np.array([0, 2, 0]), labels)
    assert (np.diff(shifted.bias), shifted.offset) == (pytest.approx([-2, 2], abs=0.2), None)
    noisy = np.where(np.arange(3000) % 10, labels, labels[::-1])
    least = np.exp(chosen(logits, noisy).log_probs(np.array([[[1, 1e-30, 1e-30]]]))).min()
    assert least == pytest.approx(0.1 / 3, abs=0.01)


@given(st.integers(0, 2**32 - 1), st.booleans(), st.booleans())
def test_the_graph_scales_as_the_fit_does(seed, bias, votes):
    random = np.random.default_rng(seed)
    probs = random.multinomial(10, [0.7, 0.2, 0.1], 20) / 10
    shares = random.uniform(1e-3, 0.3, 2) if votes else (None, None)
    scaling = Scaling(random.uniform(0.3, 4), tuple(random.normal(size=3)) if bias else None, *shares)
    wanted = scaling.log_probs(np.maximum(probs, 1e-30)[:, None])[:, 0]
    assert -ClassifierFit(UNSET, *scaling).scores(Raw(probs, probs)) == pytest.approx(wanted, abs=1e-9)


@settings(max_examples=10)
@given(st.integers(0, 2**32 - 1))
def test_the_form_for_votes_is_as_likely_as_scipys(seed):
    logits, labels = drawn(1500, 3, seed)
    probs = np.maximum(np.random.default_rng(seed).multinomial(10, special.softmax(2 * logits, 1)) / 10, 1e-30)

    def loss(scaling):
        return -scaling.log_probs(probs[:, None])[np.arange(1500), 0, labels].mean()

    best = optimize.minimize(
        lambda point: loss(Scaling(point[0], None, *point[1:])),
        [1, 0.01, 0.01],
        bounds=[(0.01, 100), *[(1e-8, 0.5)] * 2],
    )
    assert loss(fit_jointly(probs[:, None], labels[:, None], bias=False, votes=True)) <= best.fun + 3e-3


def test_the_descent_finds_the_bottom_of_a_curved_valley():
    found = minimise(lambda point: (optimize.rosen(point) + 1e-3, optimize.rosen_der(point)), np.array([-1.2, 1]))
    assert found == pytest.approx([1, 1], abs=1e-2)


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize(
    "model",
    [
        RandomForestClassifier(20, random_state=0),
        DecisionTreeClassifier(random_state=0),
        KNeighborsClassifier(),
        GaussianNB(),
        LogisticRegression(),
        LogisticRegression(class_weight="balanced"),
    ],
    ids=repr,
)
def test_the_fit_is_no_worse_than_none_on_new_rows(model, classes):
    weights = [0.8, *[0.2 / (classes - 1)] * (classes - 1)]
    x, y = make_classification(8000, n_informative=6, n_classes=classes, weights=weights, flip_y=0.05, random_state=0)
    probs, y = model.fit(x[:1000], y[:1000]).predict_proba(x[1000:]), y[1000:]
    fit = ClassifierFit.fit(Raw(probs, probs), y, np.arange(1000), np.arange(1000, 2000))
    after = np.exp(-fit.scores(Raw(probs, probs)))
    for loss in (log_loss, brier_score_loss):
        assert loss(y[2000:], after[2000:] if classes > 2 else after[2000:, 1]) <= 1.005 * loss(
            y[2000:], probs[2000:] if classes > 2 else probs[2000:, 1]
        )


def test_a_small_forest_s_exact_zeros_get_an_offset_and_not_a_hot_temperature():
    random = np.random.default_rng(77)
    labels = np.int64(random.random(4800) < 0.1)
    x = random.normal(size=(4800, 4)) + 2 * np.eye(4)[labels]
    forest = RandomForestClassifier(10, random_state=0).fit(x[:500], labels[:500])
    votes, labels = np.maximum(forest.predict_proba(x[500:]), 1e-30)[:, None], labels[500:]
    scaling = choose_scaling(votes[:300], labels[:300, None], np.arange(300))
    fitted = np.exp(scaling.log_probs(votes[300:]))[:, 0, 1]
    assert scaling.offset is not None
    assert brier_score_loss(labels[300:], fitted) < 1.1 * brier_score_loss(labels[300:], votes[300:, 0, 1])
