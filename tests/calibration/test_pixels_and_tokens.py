"""Calibrating and evaluating by pixel and by token."""

import json

import numpy as np
import onnx
import pytest
from sklearn.metrics import accuracy_score, jaccard_score, roc_auc_score

import onnxdrop
from onnxdrop import model_io
from onnxdrop.calibration import label_sample
from onnxdrop.data import source
from onnxdrop.errors import InputError, OptionError
from onnxdrop.fits import dense
from onnxdrop.fits.conformal import Conformal
from onnxdrop.notices import Notices
from onnxdrop.predict.ray import Sampler
from onnxdrop.predict.resolving import resolve
from tests.calibration.examples import build, scenes, segmenter
from tests.predict.models import read_rows

X, MASKS = scenes(30)
QUICK = {"samples": 3}
ENDINGS = {
    "plain": segmenter(),
    "quarter": segmenter("logits = AveragePool<kernel_shape = [4, 4], strides = [4, 4]>(scores)"),
    "last": segmenter(
        "moved = Transpose<perm = [0, 2, 3, 1]>(scores)\n logits = Softmax<axis = -1>(moved)", "batch, height, width, 3"
    ),
    "sigmoid": segmenter(
        "one = Conv(scores, w)\n logits = Sigmoid(one)",
        "batch, 1, height, width",
        w=np.reshape([-1, 1, 0], (1, 3, 1, 1)),
    ),
}
TAGGER = build(
    "net (int64[batch, length] ids, int64[batch, length] attention_mask) => (float[batch, length, 3] logits) {"
    " scores = Gather(table, ids)\n logits = Dropout(scores, ratio) }",
    table=np.tile(np.eye(3), (4, 1)) * np.arange(1, 13)[:, None] / 3,
    ratio=0.1,
)


@pytest.fixture(scope="module")
def calibration():
    return onnxdrop.calibrate(ENDINGS["plain"], {"x": X}, MASKS, cover="rows", **QUICK)


def fitted(calibration):
    return calibration.record.monte_carlo


def test_the_coverage_holds_over_images_whose_pixels_fail_together():
    random, by_row, by_pixel = np.random.default_rng(0), [], []
    # Small images are the harder ones, so weighing by the pixel would also fall short.
    new = random.normal(size=100_000) + 0.1 * random.normal(size=100_000) + random.integers(0, 2, 100_000)
    new.sort()
    for _ in range(600):
        chosen = random.integers(0, 2, 12)
        owner = np.repeat(np.arange(12), np.where(chosen, 2, 60))
        scores = (random.normal(size=12) + chosen)[owner] + 0.1 * random.normal(size=len(owner))
        by_row.append(np.searchsorted(new, Conformal.fit(scores, owner).threshold(0.8)) / len(new))
        by_pixel.append(np.searchsorted(new, Conformal.fit(scores).threshold(0.8)) / len(new))
    assert 0.8 <= np.mean(by_row) <= 0.8 + 1 / 13
    assert np.mean(by_pixel) < 0.7


def test_one_place_a_row_gives_the_usual_threshold():
    scores = np.random.default_rng(0).uniform(size=39)
    for coverage in (0.5, 0.8, 0.9, 0.95):
        assert Conformal.fit(scores, np.arange(39)).threshold(coverage) == Conformal.fit(scores).threshold(coverage)


def test_the_threshold_is_set_by_whole_held_out_images(calibration):
    # With these ids, the rows get the dropout that they had in the fit.
    estimate = calibration.monte_carlo(ENDINGS["plain"]).run({"x": X}, np.arange(30))["logits"]
    held_out = np.random.default_rng(0).permutation(30)[15:]
    covered = np.take_along_axis(calibration.apply(estimate).prediction_set, MASKS[..., None], 3)[held_out]
    assert covered.mean() == pytest.approx(0.9 * 16 / 15, abs=1 / covered.size)
    assert (fitted(calibration).conformal.rows, fitted(calibration).conformal.places) == (15, 15 * 96)
    with pytest.raises(InputError, match="needs 99 held-out rows, but the calibration has 15"):
        calibration.apply(estimate, coverage=0.99)


@pytest.mark.parametrize("ending", ["quarter", "last", "sigmoid"])
def test_accuracy_and_iou_count_every_pixel_though_the_sample_is_small(ending, monkeypatch):
    monkeypatch.setattr(label_sample, "MOST_SAMPLED", 150)
    monkeypatch.setattr(label_sample.Tally, "MOST_GROUPS", 20)
    model, masks = ENDINGS[ending], MASKS % 2 if ending == "sigmoid" else MASKS.copy()
    masks[:, 0], masks[:, 1, :3], masks[7] = 255, -1, 255
    result = onnxdrop.evaluate(model, {"x": X}, masks, **QUICK)
    sampler, counted = onnxdrop.MonteCarlo(model, **QUICK), (masks >= 0) & (masks != 255)
    plain = sampler.run_plain({"x": X})["logits"]
    plain = plain[:, 0] > 0.5 if ending == "sigmoid" else plain.argmax(3 if ending == "last" else 1)
    for method, predicted in (
        ("one_pass", plain),
        ("monte_carlo", sampler.run({"x": X}, range(30))["logits"].prediction),
    ):
        pair = masks[counted], (predicted.repeat(4, 1).repeat(4, 2) if ending == "quarter" else predicted)[counted]
        figures = {name: getattr(each, method) for name, each in result.metrics.items()}
        assert figures["accuracy"].value == pytest.approx(accuracy_score(*pair))
        assert figures["mean_iou"].value == pytest.approx(jaccard_score(*pair, average="macro"))
        assert list(result.class_iou[method].values()) == pytest.approx(jaccard_score(*pair, average=None))
    assert (
        f"a random 145 of the {counted.sum():,} labelled pixels; accuracy and mean IoU count them all"
        in result.notices[-1]
    )
    assert "1 of the 30 rows have no labelled pixels" in result.notices[0]


def test_the_error_auroc_is_of_pixels_and_its_intervals_are_of_images(calibration, tmp_path):
    x, masks = scenes(12, seed=1)
    result = onnxdrop.evaluate(ENDINGS["plain"], {"x": x}, masks, calibration=calibration, by=np.arange(12) < 3)
    wrong, sureness = x.argmax(1) != masks, np.exp(x, dtype=float).max(1) / np.exp(x, dtype=float).sum(1)
    assert result.metrics["error_auroc"].one_pass.value == pytest.approx(
        roc_auc_score(wrong.ravel(), -sureness.ravel())
    )
    accuracy, error = result.metrics["accuracy"].one_pass, wrong.mean(axis=(1, 2)).std() / np.sqrt(12)
    assert accuracy.high - accuracy.low == pytest.approx(4 * error, rel=0.25)
    assert {name: group.rows for name, group in result.groups.items()} == {"False": 9, "True": 3}
    assert (result.over, result.task) == ("pixels", "segmentation")
    assert json.loads(json.dumps(result.to_dict()))["guarantee"].startswith("on average over new images, at least 90%")


def test_batching_and_the_form_of_the_masks_change_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(label_sample, "MOST_SAMPLED", 600)
    np.savez(tmp_path / "both.npz", x=X, y=MASKS[..., None].astype(np.float32))
    np.save(tmp_path / "masks.npy", MASKS.astype(np.uint8))
    wanted = fitted(onnxdrop.calibrate(ENDINGS["plain"], {"x": X}, list(MASKS[:, None]), **QUICK))
    assert wanted.conformal.places == 15 * 20
    assert fitted(onnxdrop.calibrate(ENDINGS["plain"], tmp_path / "both.npz", "y", **QUICK)) == wanted
    monkeypatch.setattr(source, "_WINDOW_ROWS", 1)
    assert fitted(onnxdrop.calibrate(ENDINGS["plain"], {"x": X}, tmp_path / "masks.npy", **QUICK)) == wanted


@pytest.mark.parametrize(("ending", "sets"), [("quarter", "lac"), ("last", "aps"), ("sigmoid", "lac")])
def test_an_export_agrees_with_apply_in_chunks(ending, sets, tmp_path, monkeypatch):
    monkeypatch.setattr(dense, "_CHUNK_VALUES", 50)
    model, classes = ENDINGS[ending], 2 if ending == "sigmoid" else 3
    onnxdrop.calibrate(model, {"x": X}, MASKS % classes, sets=sets, **QUICK).save(tmp_path / "c.json")
    calibration, feeds = onnxdrop.Calibration.load(tmp_path / "c.json"), {"x": scenes(2, 1, (16, 8))[0]}
    estimate = calibration.monte_carlo(model).run(feeds)["logits"]
    live, grid = calibration.apply(estimate), (2, 4, 2) if ending == "quarter" else (2, 16, 8)
    assert (live.prediction_set.shape, live.abstain.shape) == ((*grid, classes), grid)
    probs = np.concatenate([1 - estimate.probs, estimate.probs], 1) if classes == 2 else estimate.probs
    moved = np.moveaxis(probs, estimate.class_axis, -1)
    scaled = np.exp(fitted(calibration).scaling.log_probs(moved.reshape(-1, 1, classes)))
    scaled = np.moveaxis(scaled.reshape(moved.shape), -1, estimate.class_axis)
    np.testing.assert_allclose(live.probs, scaled[:, 1:] if classes == 2 else scaled, atol=1e-9)
    exported = calibration.mc_export(model).model
    onnx.checker.check_model(exported, full_check=True)
    names = [value.name for value in exported.graph.output]
    for name, values in zip(
        names, onnxdrop.InferenceSession(exported.SerializeToString()).run(None, feeds), strict=True
    ):
        np.testing.assert_allclose(values, getattr(live, name.removeprefix("logits.")), atol=1e-5, err_msg=name)


def test_255_is_the_foreground_only_where_no_mask_has_class_1():
    def calibrated(masks, **options):
        return onnxdrop.calibrate(ENDINGS["sigmoid"], {"x": X}, masks, **QUICK, **options)

    ones = (MASKS == 1).astype(np.uint8)
    white = calibrated(255 * ones)
    assert fitted(white) == fitted(calibrated(ones.astype(bool)))
    assert "255 is read as class 1" in white.notices[0]
    mixed = 255 * ones
    mixed[-1, 0, 0] = 1
    assert fitted(calibrated(mixed)) == fitted(calibrated(np.where(mixed == 255, -1, mixed.astype(int))))


def test_the_commands_say_what_the_guarantee_is_over_and_remember_the_ignored_index(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(ENDINGS["plain"], "net.onnx")
    np.save("x.npy", X)
    np.save("masks.npy", np.where(X[:, 0] > 2, 9, MASKS))
    given = ("net.onnx", "x.npy", "--labels", "masks.npy")
    promise = "guarantee: for each class, on average over new images that hold it, at least 90% of its pixels"
    assert promise in cli("calibrate", *given, "--ignore-index", 9, "--samples", 3, "-o", "c.json").out
    np.save("x.npy", X + 0.01)
    judged = cli("evaluate", *given, "--calibration", "c.json").out
    assert all(text in judged for text in (promise, "mean IoU", "--ignore-index 9"))
    assert "the calibration is for pixels" in cli("drift", "net.onnx", "x.npy", "--calibration", "c.json").err


@pytest.mark.parametrize(
    "suffix", [".csv", ".json", ".jsonl", ".npz", pytest.param(".parquet", marks=pytest.mark.real)]
)
def test_calibrated_masks_agree_by_every_way_in_and_in_every_format(suffix, calibration, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(ENDINGS["plain"], "net.onnx")
    np.save("x.npy", X)
    calibration.save("c.json")
    sampler = calibration.monte_carlo(ENDINGS["plain"], seed=2, row_keys="content")
    wanted = calibration.apply(sampler.run({"x": X})["logits"])
    np.testing.assert_array_equal(wanted.abstain, wanted.prediction_set.sum(axis=3) != 1)
    on_ray = Sampler(sampler, calibration=calibration)({"row": np.arange(30)[::-1], "x": X[::-1]})
    assert cli("mc-infer", "net.onnx", "x.npy", "--calibration", "c.json", "--seed", 2, "-o", f"r{suffix}").status == 0
    rows = read_rows(tmp_path / f"r{suffix}")
    for name in ("probs", "prediction_set", "abstain"):
        np.testing.assert_allclose(on_ray[f"logits.{name}"][::-1], getattr(wanted, name), atol=1e-6)
        if suffix != ".csv":
            np.testing.assert_allclose([row[f"logits.{name}"] for row in rows], getattr(wanted, name), atol=1e-6)
    if suffix == ".csv":
        sizes = [float(row["logits.mean_set_size"]) for row in rows]
        np.testing.assert_allclose(sizes, wanted.prediction_set.sum(axis=3).mean(axis=(1, 2)), atol=1e-6)


@pytest.mark.parametrize(
    ("masks", "options", "error", "message"),
    [
        (MASKS[:, :6], {}, InputError, r"mask 0 \(counting from 0\) is 6 x 12 pixels, but its image is 8 x 12"),
        (MASKS[1:], {}, InputError, "30 input rows, but 29 masks"),
        (np.eye(3)[MASKS], {}, InputError, "no axis of colours or classes"),
        (MASKS + 1, {}, InputError, "holds the value 3, but the model's classes are 0 to 2"),
        (MASKS / 2, {}, InputError, r"holds the value 0\.5"),
        (MASKS - 3, {}, InputError, "all the labels of the pixels are ignored"),
        (MASKS, {"risk": 0.1}, OptionError, "needs one answer a row"),
        (MASKS, {"ood": {"x": X}}, OptionError, "--ood needs one answer a row"),
        (MASKS, {"ignore_index": 1.5}, OptionError, "whole number"),
    ],
)
def test_bad_masks_and_options_are_refused(masks, options, error, message):
    with pytest.raises(error, match=message):
        onnxdrop.evaluate(ENDINGS["plain"], {"x": X}, masks, **QUICK, **options)


def test_a_calibration_serves_only_its_own_kind_of_output(calibration, digits):
    ids = np.zeros((2, 4), np.int64)
    with pytest.raises(InputError, match="is for pixels of 3 classes"):
        calibration.apply(onnxdrop.MonteCarlo(TAGGER, **QUICK).run({"ids": ids, "attention_mask": ids + 1})["logits"])
    with pytest.raises(OptionError, match="--ignore-index is for pixels and tokens"):
        onnxdrop.calibrate(digits.model, {"x": digits.x}, digits.y, ignore_index=3)


def test_token_labels_in_every_form_give_one_calibration_and_padding_never_counts(tmp_path):
    random, names = np.random.default_rng(0), ["O", "B-PER", "I-PER"]
    ids, lengths = random.integers(0, 12, (24, 6)), random.integers(2, 7, 24)
    real = np.arange(6) < lengths[:, None]
    labels = np.where(random.uniform(size=ids.shape) < 0.2, 0, ids % 3)
    labels[:, 0] = -100
    feeds, lists = {"ids": ids, "attention_mask": real.astype(np.int64)}, [labels[n][real[n]] for n in range(24)]
    spelled = [[names[each] if each >= 0 else "-100" for each in row] for row in lists]
    (tmp_path / "tags.txt").write_text("".join(" ".join(row) + "\n" for row in spelled))
    (tmp_path / "tags.csv").write_text("id,tags\n" + "".join(f'{n},"{row}"\n' for n, row in enumerate(spelled)))
    (tmp_path / "tags.jsonl").write_text("".join(json.dumps({"tags": row.tolist()}) + "\n" for row in lists))

    def calibrated(given):
        return onnxdrop.calibrate(TAGGER, feeds, given, class_names=names, **QUICK)

    wanted = calibrated(labels)
    held_out = np.random.default_rng(0).permutation(24)[12:]
    assert (wanted.record.over, fitted(wanted).conformal.places) == ("tokens", (lengths[held_out] - 1).sum())
    for given in (spelled, *sorted(tmp_path.iterdir())):
        assert fitted(calibrated(given)) == fitted(wanted), given
    assert resolve(model_io.load(TAGGER), {"task": "entities"}, wanted.record, Notices()).sampling.task == "entities"
    with pytest.raises(InputError, match=r"row 3 \(counting from 0\) has 1 labels, but"):
        calibrated([*lists[:3], [0], *lists[4:]])
    with pytest.raises(InputError, match=r"label 1 of row 2 \(both counting from 0\) is 'B-LOC'"):
        calibrated([*spelled[:2], ["O", "B-LOC"], *spelled[3:]])


def test_the_confidence_of_a_pixel_that_the_recall_adds_is_that_of_its_class():
    model = build("g (float[n, 2, 8, 8] x) => (float[n, 2, 8, 8] logits) { logits = Dropout(x, p) }", p=0.1)
    random = np.random.default_rng(0)
    masks = np.int64(random.random((120, 8, 8)) < 0.1)
    x = np.float32(np.eye(2)[masks].transpose(0, 3, 1, 2) + random.normal(size=(120, 2, 8, 8)))
    fitted = onnxdrop.calibrate(model, {"x": x[:60]}, masks[:60], recall=0.9, samples=4)
    found = onnxdrop.evaluate(model, {"x": x[60:]}, masks[60:], calibration=fitted).metrics
    assert found["accuracy"].monte_carlo_calibrated.value < 0.7
    assert found["calibration_error"].monte_carlo_calibrated.value < 0.03
