import base64
import io
import json
import re

import numpy as np
import pytest
from scipy import special
from sklearn import metrics as sk
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

import onnxdrop
from onnxdrop.errors import InputError, OptionError
from onnxdrop.evaluation import by_class
from onnxdrop.fits.digest import InputDigest
from onnxdrop.predict.hashes import row_hashes
from onnxdrop.signature import InputSpec
from tests.calibration.examples import build
from tests.calibration.splits import applied


@pytest.fixture(scope="module")
def calibration(digits):
    return onnxdrop.calibrate(digits.model, {"x": digits.x[:180]}, digits.y[:180], samples=10)


def test_the_figures_are_those_of_the_model_and_the_file(digits, calibration, tmp_path):
    x, y, ood = digits.x[180:], digits.y[180:], np.random.default_rng(0).permuted(digits.x[:90], axis=1)
    calibration.save(path := tmp_path / "digits.json")
    done = []
    evaluation = onnxdrop.evaluate(digits.model, {"x": x}, y, calibration=path, ood={"x": ood}, progress=done.append)

    sampler, temperature = (
        calibration.monte_carlo(digits.model),
        json.loads(path.read_text())["one_pass"]["temperature"],
    )

    def probabilities(rows):
        logits, estimate = sampler.run_plain({"x": rows})["logits"].astype(float), sampler.run({"x": rows})["logits"]
        return {
            "one_pass": special.softmax(logits, axis=1),
            "one_pass_calibrated": special.softmax(logits / temperature, axis=1),
            "monte_carlo": estimate.probs,
            "monte_carlo_calibrated": calibration.apply(estimate).probs,
        }

    figures, outside = evaluation.to_dict()["metrics"], probabilities(ood)
    for method, probs in probabilities(x).items():
        expected = {
            "accuracy": sk.accuracy_score(y, probs.argmax(axis=1)),
            "log_loss": sk.log_loss(y, probs),
            "brier": sk.brier_score_loss(y, probs),
            "error_auroc": sk.roc_auc_score(probs.argmax(axis=1) != y, -probs.max(axis=1)),
            "ood_auroc": sk.roc_auc_score(np.arange(270) >= 180, -np.r_[probs, outside[method]].max(axis=1)),
        }
        assert {name: figures[name][method]["value"] for name in expected} == pytest.approx(expected, rel=1e-5)
        assert figures["log_loss"][method]["low"] < expected["log_loss"] < figures["log_loss"][method]["high"]
    sets = calibration.apply(sampler.run({"x": x})["logits"]).prediction_set
    assert figures["coverage"]["monte_carlo_calibrated"]["value"] == pytest.approx(sets[np.arange(180), y].mean())
    assert evaluation.evidence.convergence[10] == pytest.approx(figures["log_loss"]["monte_carlo"]["value"], rel=1e-5)
    assert (evaluation.cross_fitted, evaluation.warnings, sum(done)) == (False, (), pytest.approx(1))


def test_mc_is_better_where_its_spread_is_the_noise_and_worse_where_it_only_adds_noise():
    model = build(
        "net (float[batch, 4] x) => (float[batch, 1] y) { d = Dropout(x, ratio)\ny = MatMul(d, w) }",
        ratio=0.2,
        w=[[1]] * 4,
    )
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(400, 4)) * rng.uniform(0.1, 3, (400, 1))).astype(np.float32)
    noise = rng.normal(size=400)
    assert onnxdrop.evaluate(model, {"x": x}, x.sum(axis=1) + noise * np.linalg.norm(x, axis=1) / 2).verdict == "better"
    worse = onnxdrop.evaluate(model, {"x": x}, x.sum(axis=1) + noise / 100)
    assert worse.verdict == "worse"
    assert worse.metrics["error_auroc"].one_pass_calibrated.value == 0.5
    assert worse.metrics["log_loss"].one_pass is None
    assert worse.metrics["width"].one_pass_calibrated.value == pytest.approx(2 * 1.645 / 100, rel=0.15)
    assert worse.evidence.convergence[30] == pytest.approx(worse.metrics["rmse"].monte_carlo.value, rel=1e-5)


def test_cross_fitting_scores_no_row_with_a_fit_that_saw_it(diabetes):
    # An outlier is covered only by a fit that saw it: at this coverage, the threshold is the largest held-out score.
    for row in range(4):
        y = diabetes.y[:50] + 1e6 * (np.arange(50) == row)
        evaluation = onnxdrop.evaluate(diabetes.model, {"x": diabetes.x[:50]}, y, samples=2, coverage=0.95)
        for method in ("one_pass_calibrated", "monte_carlo_calibrated"):
            assert not evaluation.evidence.scored[method].covered[row]
            assert evaluation.evidence.scored[method].loss[row] > 1e6


def test_cross_fitting_leaves_the_ranking_of_two_classes_as_it_was():
    model = build("net (float[batch, 2] x) => (float[batch, 2] logits) { logits = Dropout(x, ratio) }", ratio=0.1)
    rng = np.random.default_rng(0)
    x = rng.normal(0, 2, (100, 2)).astype(np.float32)
    found = onnxdrop.evaluate(model, {"x": x}, (x + rng.gumbel(size=x.shape)).argmax(axis=1), ood={"x": x / 3}).metrics
    for name in ("error_auroc", "aurc", "ood_auroc"):
        assert found[name].one_pass_calibrated == found[name].one_pass != found[name].monte_carlo
        assert found[name].monte_carlo_calibrated == found[name].monte_carlo


def test_the_calibrations_own_rows_are_known_by_their_content_and_left_out(digits, tmp_path):
    calibration = onnxdrop.calibrate(digits.model, {"x": digits.x[:60]}, digits.y[:60], samples=4)
    rows = np.r_[200:300, 59:-1:-1]
    np.savetxt(tmp_path / "all.csv", digits.x[rows], fmt="%.1f", delimiter=";")
    evaluation = onnxdrop.evaluate(digits.model, tmp_path / "all.csv", digits.y[rows], calibration=calibration)
    fresh = onnxdrop.evaluate(digits.model, {"x": digits.x[200:300]}, digits.y[200:300], calibration=calibration)
    assert evaluation.metrics["accuracy"] == fresh.metrics["accuracy"]
    assert any("60" in each and "left out" in each for each in evaluation.notices)


def test_a_hash_ignores_padding_and_the_type_that_a_row_came_in():
    specs = [InputSpec(name, np.dtype(np.int64), ("batch", "length"), 0) for name in ("input_ids", "attention_mask")]
    padded = {
        "input_ids": np.array([[5, 6, 1], [5, 6, 1]], np.int32),
        "attention_mask": np.array([[1, 1, 0], [1, 1, 1]]),
    }
    bare = {"input_ids": np.array([[5, 6]]), "attention_mask": np.array([[1, 1]])}
    assert (row_hashes(padded, specs) == row_hashes(bare, specs)).tolist() == [True, False]


def test_one_digest_finds_a_whole_input_among_other_rows():
    hashes = row_hashes({"x": np.arange(12_288)}, [InputSpec("x", np.dtype(np.float32), ("batch",), 0)])
    digest = InputDigest.of(hashes[100:8192])
    assert digest.find(hashes) == range(100, 8192)
    assert digest.find(hashes[::-1]) == range(4096, 12_188)
    assert not digest.find(hashes[8192:])


def test_equal_features_alone_do_not_make_an_input_the_same():
    hashes = np.arange(1, 301, dtype=np.uint64) % 3
    assert InputDigest.of(hashes).find(hashes) == range(300)
    assert not InputDigest.of(hashes).find(np.sort(hashes))


def test_shifted_labels_are_refused(digits):
    with pytest.raises(InputError, match="Check that the labels are in the rows' order"):
        onnxdrop.evaluate(digits.model, {"x": digits.x[:60]}, digits.y[1:61], samples=2)


def test_rows_without_an_error_leave_the_auroc_undefined(digits, calibration):
    x = digits.x[180:220]
    labels = calibration.monte_carlo(digits.model).run({"x": x})["logits"].probs.argmax(axis=1)
    evaluation = onnxdrop.evaluate(digits.model, {"x": x}, labels, calibration=calibration)
    assert json.loads(json.dumps(evaluation.to_dict(), allow_nan=False))["metrics"]["error_auroc"]["difference"] is None
    assert "wrong on 0 of the rows" in evaluation.notices[-1]


@pytest.mark.parametrize(
    ("rows", "options", "error", "message"),
    [
        (9, {}, InputError, "9 labelled rows are too few to evaluate"),
        (24, {"calibration": None}, InputError, "24 labelled rows are too few: .* at least 25"),
        (99, {"coverage": 0.999}, InputError, "needs 999 held-out rows, but the calibration has 90"),
        (99, {"samples": 30}, OptionError, "made with samples 10, and does not hold for samples 30"),
        (99, {"rate": 0.5}, OptionError, "made without rate"),
    ],
)
def test_what_cannot_be_judged_is_refused(digits, calibration, rows, options, error, message):
    with pytest.raises(error, match=message):
        onnxdrop.evaluate(
            digits.model, {"x": digits.x[:rows]}, digits.y[:rows], **{"calibration": calibration} | options
        )


@pytest.mark.parametrize("cross_fitted", [True, False])
def test_mc_is_not_called_better_than_a_pass_that_is_always_right(cross_fitted):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(400, 6)).astype(np.float32), rng.normal(size=(6, 3)) / 4
    model = build("g (float[N,6] x) => (float[N,3] logits) { d = Dropout(x) logits = MatMul(d, w) }", w=w)
    y, options = (x @ w).argmax(axis=1), {"samples": 8, "rate": 0.1}
    calibration = None if cross_fitted else onnxdrop.calibrate(model, {"x": x[:200]}, y[:200], **options)
    assert onnxdrop.evaluate(model, {"x": x[200:]}, y[200:], calibration=calibration, **options).verdict == "worse"


def test_at_a_risk_the_share_answered_decides():
    """MC knows which rows are noise, by a pair of features that cancel in one pass."""
    random = np.random.default_rng(0)
    y, is_noise = random.integers(0, 2, 3000), random.random(3000) < 0.4
    x = np.float32(np.c_[np.where(is_noise, random.choice([-1, 1], 3000), 2 * y - 1), 9 * is_noise, -9 * is_noise])
    model = build(
        "g (float[N,3] x) => (float[N,1] logit) { d = Dropout(x, p) logit = MatMul(d, w) }", w=[[3]] * 3, p=0.3
    )
    x[:, 0] += random.normal(0, 0.01, 3000)
    found = onnxdrop.evaluate(model, {"x": x}, y, risk=0.05, samples=100)
    answered = found.metrics["answered"]
    assert (answered.one_pass_calibrated.value, found.verdict) == (0, "better")
    assert answered.monte_carlo_calibrated.value > 0.4
    assert "the share answered at a risk of 0.05" in found.summary
    assert "--method mc" in found.summary


def test_rows_that_tested_a_calibration_are_not_offered_for_the_next(digits, tmp_path):
    np.save(tmp_path / "test.npy", digits.x[180:])
    np.save(tmp_path / "truth.npy", digits.y[180:])
    for options, command in (
        ({"rate": 0.8}, "CALIBRATION_ROWS --labels LABELS"),
        ({"method": "one-pass"}, "INPUT --cal"),
    ):
        onnxdrop.calibrate(digits.model, {"x": digits.x[:180]}, digits.y[:180], **options).save(tmp_path / "c.json")
        given = (digits.model, tmp_path / "test.npy", tmp_path / "truth.npy")
        summary = onnxdrop.evaluate(*given, calibration=tmp_path / "c.json").summary
        assert command in summary
        assert ".npy" not in summary


def test_the_figures_by_class_and_the_confusion_are_scikit_learns(digits, monkeypatch):
    fitted = onnxdrop.calibrate(digits.model, {"x": digits.x[:180]}, digits.y[:180])
    x, y = digits.x[180:], digits.y[180:]
    found, result = onnxdrop.evaluate(digits.model, {"x": x}, y, calibration=fitted), applied(fitted, digits.model, x)
    precision, recall, _, rows = precision_recall_fscore_support(y, result.prediction)
    coverage = [result.prediction_set[y == at, at].mean() for at in range(10)]
    figures = [(each.precision, each.recall, each.rows, each.coverage) for each in found.by_class.values()]
    assert np.transpose(figures) == pytest.approx(np.stack([precision, recall, rows, coverage]))
    assert (np.array(found.evidence.confusion)[1:, 1:].astype(int) == confusion_matrix(y, result.prediction)).all()
    monkeypatch.setattr(by_class, "MOST_CONFUSED", 3)
    joined = np.array(onnxdrop.evaluate(digits.model, {"x": x}, y, calibration=fitted).evidence.confusion)
    assert (joined.shape, joined[-1, 0], joined[1:, 1:].astype(int).sum()) == ((5, 5), "(others)", 180)


@pytest.mark.real
def test_the_report_shows_the_uncertain_images_and_names_stay_text(tmp_path):
    from PIL import Image

    model = build(
        """g (float[N,3,200,8] x) => (float[N,3] logits)
            { d = Dropout(x, p) logits = ReduceMean<axes=[2,3], keepdims=0>(d) }""",
        p=0.1,
    )
    colours = np.random.default_rng(0).normal(size=(60, 3)).astype(np.float32)
    x, names = np.tile(colours[..., None, None], (200, 8)), ["<script>a", "b", "c"]
    found = onnxdrop.evaluate(model, {"x": x}, colours.argmax(1), class_names=names, samples=2)
    found.save_report(tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "<script>" not in page
    assert "Confusion matrix" in page
    pictures = [
        Image.open(io.BytesIO(base64.b64decode(each))) for each in re.findall(r'image/png;base64,([^"]+)', page)
    ]
    rows = [int(line[0]) for line in found.evidence.doubtful[1:]]
    assert [np.argmax(each.getpixel((0, 0))) for each in pictures] == colours[rows].argmax(1).tolist()
    assert max(pictures[0].size) <= 96
