"""Coverage by class, recall, risk and the false-alarm rates."""

import json

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnxdrop
from onnxdrop.calibration import label_sample
from onnxdrop.errors import InputError, OptionError
from onnxdrop.fits.classifier import Cases, ClassifierFit
from onnxdrop.fits.conformal import ClassConformal, Conformal
from onnxdrop.fits.fit import Raw
from onnxdrop.fits.multilabel import MultilabelFit
from tests.calibration import splits
from tests.calibration.splits import CLASSIFIER, MULTILABEL, SEGMENTER, applied, classes, small_objects

ONCE = {"method": "one-pass"}
PROMISED = {"coverage": 0.9, "recall": 0.8}


@pytest.mark.real
@pytest.mark.parametrize("measure", [splits.of_classes, splits.of_labels, splits.of_masks, splits.of_depths])
def test_every_guarantee_holds_over_200_splits(measure):
    found = splits.over_splits(measure, 200)
    for name, (mean, error) in found.items():
        if promised := PROMISED.get(name.split()[0]):
            assert mean >= promised - 2 * error, name
    if measure is splits.of_classes:
        assert found["coverage of class 3"][0] < 0.95
        assert found["risk exceeded"][0] <= 0.1
        assert found["answered"][0] > 0.6
        assert 0.045 < found["novel"][0] <= 0.05 + 2 * found["novel"][1]
        assert found["drifted"][0] <= 0.05


@pytest.mark.parametrize("sets", ["lac", "aps"])
def test_a_rare_class_is_covered_unless_only_the_rows_are(sets):
    (x, labels), (new, truth) = classes(8000, 0), classes(20_000, 1)
    by_class, by_row = (
        applied(onnxdrop.calibrate(CLASSIFIER, {"x": x}, labels, cover=cover, sets=sets, **ONCE), CLASSIFIER, new)
        for cover in ("classes", "rows")
    )
    assert min(by_class.prediction_set[truth == at, at].mean() for at in range(4)) > 0.85
    assert sets == "aps" or by_row.prediction_set[truth == 3, 3].mean() < 0.7
    for result in (by_class, by_row):
        assert result.prediction_set[np.arange(len(new)), result.prediction].all()
        assert (result.abstain == (result.prediction_set.sum(axis=1) > 1) | result.novel).all()


@given(st.integers(0, 2**32 - 1), st.sampled_from([0.5, 0.8, 0.9]))
def test_a_class_has_its_own_order_statistic_or_that_of_the_rare_ones(seed, coverage):
    random = np.random.default_rng(seed)
    labels = random.choice(8, 60, p=random.dirichlet(np.full(8, 0.7)))
    scores, needed = random.exponential(size=60), round(coverage / (1 - coverage))
    found = ClassConformal.fit(scores, labels, 9).thresholds(coverage, Conformal.fit(scores))
    is_rare = np.bincount(labels, minlength=9) < needed
    for at in np.flatnonzero(~is_rare):
        assert found[at] == Conformal.fit(scores[labels == at]).threshold(coverage)
    pooled = scores[is_rare[labels]]
    if len(pooled) >= needed:
        assert set(found[is_rare]) == {Conformal.fit(pooled).threshold(coverage)}
    else:
        assert set(found[is_rare]) == {max(Conformal.fit(scores).threshold(coverage), *pooled, 0)}


@given(st.integers(0, 2**32 - 1))
def test_adaptive_sets_treat_classes_that_tie_alike(seed):
    random = np.random.default_rng(seed)
    probs, mass = random.multinomial(12, np.full(6, 1 / 6), 40) / 12, random.uniform(size=6)
    found = ClassifierFit.run(Raw(probs, probs), {"temperature": 1, "mass": mass})
    ahead = (probs[:, None] * (probs[:, None] > probs[..., None])).sum(axis=2)
    assert (found["prediction_set"] == (ahead < mass)).all()


def test_the_summary_names_the_classes_that_share_a_threshold(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(CLASSIFIER, "m.onnx")
    x, y = classes(160, 0)
    np.savez("c.npz", x=x, y=y)
    given = ("calibrate", "m.onnx", "c.npz", "--labels", "y", "--class-names", "a,b,c,d", "--seed", 0, "-o", "c.json")
    done = cli(*given)
    assert "a conformal threshold for each class, and a shared one for 'c', 'd'" in done.out
    assert "2 of the 4 classes have under 9 held-out rows each, and share a threshold: 'c', 'd'" in done.err
    assert sum(json.loads(cli(*given, "--json").out)["monte_carlo"]["by_class"]["rows"]) == 80
    assert "share" not in cli(*given, "--cover", "rows").err
    refused = cli("evaluate", *given[1:5], "--calibration", "c.json", "--cover", "classes")
    assert "made with cover rows" in refused.err


def test_a_small_object_is_covered_though_an_even_sample_would_miss_it(monkeypatch):
    monkeypatch.setattr(label_sample, "MOST_SAMPLED", 900)
    (x, masks), (new, truth) = small_objects(300, 0), small_objects(600, 1)
    calibration = onnxdrop.calibrate(SEGMENTER, {"x": x}, masks, recall=0.85, **ONCE)
    held_out = np.random.default_rng(0).permutation(300)[150:]
    assert calibration.record.monte_carlo.by_class.rows[2] == (masks[held_out] == 2).any(axis=(1, 2)).sum()
    result = applied(calibration, SEGMENTER, new)
    assert result.prediction_set[truth == 2, 2].mean() > 0.8
    assert (result.prediction[truth == 2] > 0).mean() > 0.8 > (result.probs.argmax(1)[truth == 2] > 0).mean()
    assert result.confidence == pytest.approx(np.take_along_axis(result.probs, result.prediction[:, None], 1)[:, 0])
    figures = onnxdrop.evaluate(SEGMENTER, {"x": new}, truth, calibration=calibration)
    assert figures.by_class["2"].coverage == pytest.approx(result.prediction_set[truth == 2, 2].mean(), abs=0.05)
    accuracy = figures.metrics["accuracy"].one_pass_calibrated.value
    assert accuracy == pytest.approx(np.mean(result.prediction == truth), abs=0.03)


@pytest.mark.parametrize(("factor", "least"), [(1 / 16, 0.99), (3, 0.7), (16, 0.99)])
def test_rows_on_the_wrong_scale_abstain(digits, factor, least):
    calibration = onnxdrop.calibrate(digits.model, {"x": digits.x}, digits.y, samples=4)
    assert applied(calibration, digits.model, digits.x * np.float32(factor)).abstain.mean() > least


def test_a_recall_that_cannot_be_had_is_refused():
    x, labels = classes(100, 0)
    with pytest.raises(OptionError, match="Give that share as --coverage"):
        onnxdrop.calibrate(CLASSIFIER, {"x": x}, labels, recall=0.9, **ONCE)
    x, labels = splits.label_sets(100, 0)
    with pytest.raises(InputError, match=r"a recall of 0\.99 needs 99 held-out rows that hold something to find"):
        onnxdrop.calibrate(MULTILABEL, {"x": x}, labels, recall=0.99, **ONCE)
    with pytest.raises(OptionError, match=r"For 95%, give 0\.95"):
        onnxdrop.calibrate(MULTILABEL, {"x": x}, labels, recall=95, **ONCE)


@pytest.mark.real
def test_each_class_has_mapies_threshold_for_its_own_rows():
    from mapie.classification import SplitConformalClassifier
    from sklearn.linear_model import LogisticRegression

    x, labels = classes(4000, 0)
    net = LogisticRegression().fit(x[:1000], labels[:1000])
    x, labels, probs = x[1000:], labels[1000:], net.predict_proba(x[1000:])
    fit = ClassifierFit.unfitted().with_sets(cases := Cases(Raw(probs, probs), labels)).with_class_sets(cases)
    for at in range(4):
        peer = SplitConformalClassifier(net, [0.8, 0.9], "lac").conformalize(x[labels == at], labels[labels == at])
        peer.predict_set(x[:1])
        ours = [-np.expm1(-fit.by_class.thresholds(level, fit.conformal)[at]) for level in (0.8, 0.9)]
        assert ours == pytest.approx(peer._mapie_classifier.quantiles_, abs=1e-6)


@pytest.mark.real
def test_the_recall_has_mapies_threshold():
    from mapie.risk_control import MultiLabelClassificationController

    x, labels = splits.label_sets(900, 0)
    x, labels = x[labels.any(axis=1)], labels[labels.any(axis=1)]

    def chances(rows):
        return onnxdrop.MonteCarlo(MULTILABEL).run_plain({"x": rows})["y"].astype(float)

    peer = MultiLabelClassificationController(
        chances, risk="recall", method="crc", target_level=0.9, predict_params=np.arange(0, 1, 0.001)
    )
    peer.calibrate(x, labels)
    fit = MultilabelFit.unfitted().with_recall(0.9, Cases(Raw(chances(x), chances(x)), labels), by_class=False)
    assert np.exp(-np.array(fit.recall_limits)) == pytest.approx(peer.best_predict_param[0], abs=0.0011)
