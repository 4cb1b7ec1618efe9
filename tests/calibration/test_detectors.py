"""Calibrating and evaluating a detector."""

import json
from dataclasses import replace

import numpy as np
import pytest

import onnxdrop
from onnxdrop.calibration.observing import observe
from onnxdrop.calibration.problem import load_problem
from onnxdrop.calibration.recipe import fit_method
from onnxdrop.errors import InputError, OptionError
from onnxdrop.evaluation.objects import JudgedObjects
from onnxdrop.notices import Notices
from onnxdrop.predict.predictor import Predictor
from onnxdrop.tasks.detection.matching import overlaps
from tests.calibration import scenes
from tests.tasks import detectors


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return scenes.detector(tmp_path_factory.mktemp("detector"))


@pytest.fixture(scope="module")
def calibration(model):
    return onnxdrop.calibrate(model, *scenes.arrays(400, 0), samples=8, recall=0.9)


@pytest.fixture(scope="module")
def observed(model):
    predictor = Predictor(model, {"samples": 8})
    problem = load_problem(predictor, *scenes.arrays(900, 2), Notices())
    return predictor.options.decision, problem, observe(predictor, problem)


@pytest.mark.parametrize("cover", ["classes", "rows"])
@pytest.mark.parametrize("sampled", [True, False], ids=["MC", "one pass"])
def test_over_seeded_splits_the_margins_and_the_recall_hold(sampled, cover, observed):
    decision, problem, seen = observed
    decision, figures = replace(decision, coverage=0.8, recall=0.93, cover=cover), []
    for seed in range(30):
        tuning, held_out, fresh = np.split(np.random.default_rng(seed).permutation(900), [100, 500])
        fit = fit_method(decision, problem, seen, (tuning, held_out), None, sampled=sampled)
        others = replace(problem, labels=problem.labels[fresh], positions=fresh)
        judged = JudgedObjects(others, seen.of(sampled=sampled).take(fresh), [np.arange(400)], [fit], 0.8)
        if cover == "classes":
            figures.append([[each.coverage, each.recall] for each in judged.figures(None).values()])
        else:
            figures.append([[judged.metrics()[name](np.ones((1, 400), int))[0] for name in ("coverage", "recall")]])
    means, errors = np.mean(figures, axis=0), np.std(figures, axis=0) / np.sqrt(len(figures))
    assert (means > np.array([0.8, 0.93]) - 2.5 * errors).all()
    assert (means < [0.84, 0.97]).all()


def test_the_results_of_new_images_keep_the_promises(model, calibration):
    feeds, coco = scenes.arrays(500, 1, crowds=False)
    recalls, covered, chances, rights = [], [], [], []
    for row, image in zip(onnxdrop.infer(model, feeds, calibration=calibration).rows, coco["images"], strict=True):
        truth = [each for each in coco["annotations"] if each["image_id"] == image["id"]]
        free = [(np.add([*each["bbox"][:2]] * 2, [0, 0, *each["bbox"][2:]]), each["category_id"]) for each in truth]
        inside = []
        for found in row["objects"]:
            own = scenes.CATEGORIES[found["prediction"]]
            fits = [overlaps(np.array([found["box"]]), box[None]).item() * (kind == own) for box, kind in free]
            chances.append(found["confidence"])
            rights.append(max(fits, default=0) >= 0.5)
            if rights[-1]:
                inside.append((np.abs(free.pop(np.argmax(fits))[0] - found["box"]) <= found["margin"]).all())
        recalls += [len(inside) / len(truth)] if truth else []
        covered += [np.mean(inside)] if inside else []
    assert 0.88 < np.mean(recalls) < 0.97
    assert 0.87 < np.mean(covered) < 0.95
    assert np.mean(chances) == pytest.approx(np.mean(rights), abs=0.04)
    figures = onnxdrop.evaluate(model, feeds, coco, calibration=calibration).metrics
    assert figures["recall"].monte_carlo_calibrated.value == pytest.approx(np.mean(recalls))
    assert figures["coverage"].monte_carlo_calibrated.value == pytest.approx(np.mean(covered))


def test_a_spread_that_tells_of_errors_wins(model):
    found = onnxdrop.evaluate(model, *scenes.arrays(200, 3), samples=8)
    assert (found.verdict, found.task, found.over) == ("better", "boxes", "objects")
    assert list(found.by_class) == list(scenes.NAMES)
    assert "its objects are not independent" in found.guarantee
    json.dumps(found.to_dict(), allow_nan=False)


def test_a_stored_calibration_gives_the_same_by_a_sampler_and_at_another_coverage(model, calibration, tmp_path):
    calibration.save(tmp_path / "c.json")
    loaded, (feeds, _) = onnxdrop.Calibration.load(tmp_path / "c.json"), scenes.arrays(3, 4)
    estimate = loaded.monte_carlo(model).run(feeds)["objects"]
    rows, found = onnxdrop.infer(model, feeds, calibration=calibration).rows, loaded.apply(estimate)
    for at, row in enumerate(rows):
        wanted = [each["margin"] for each in row["objects"]]
        np.testing.assert_allclose(found.margin[at, : len(wanted)], wanted)
    assert np.nanmin(found.margin - loaded.apply(estimate, coverage=0.5).margin) > 0
    with pytest.raises(OptionError, match="already calibrated"):
        loaded.apply(found)
    with pytest.raises(OptionError, match="does not hold for min_score"):
        onnxdrop.infer(model, feeds, calibration=loaded, min_score=0.5)


def test_one_pass_can_be_calibrated_and_exported(model):
    calibration = onnxdrop.calibrate(model, *scenes.arrays(100, 0), method="one-pass", min_score=0.4)
    feeds, _ = scenes.arrays(4, 5)
    rows = onnxdrop.infer(model, feeds, calibration=calibration).rows
    assert min(each["confidence"] for row in rows for each in row["objects"]) >= 0.4
    detectors.assert_lists(detectors.served(model, feeds, calibration=calibration, portable=True), rows)


def test_a_detector_that_suppresses_is_calibrated_on_its_matched_objects(tmp_path):
    generator, model = np.random.default_rng(0), detectors.detector(tmp_path, "one list")
    truth = [np.c_[detectors.OBJECTS + generator.normal(size=(3, 4)), detectors.CLASSES][:2] for _ in range(60)]
    feeds = {"image": detectors.images(*generator.uniform(0.45, 0.55, 60))}
    calibration = onnxdrop.calibrate(model, feeds, truth, task="boxes", samples=6)
    assert calibration.settings()["box_format"] == "xyxy"
    (row,) = onnxdrop.infer(model, {"image": detectors.images(0.5)}, calibration=calibration).rows
    chances = {each["prediction"]: each["confidence"] for each in row["objects"]}
    assert chances[1] < 0.35 < 0.75 < min(chances[0], chances[2])
    assert set(calibration.record.monte_carlo.least) == {0.25}
    assert all(1 < margin < 10 for each in row["objects"] if each["prediction"] != 1 for margin in each["margin"])


def test_a_recall_out_of_reach_says_what_is_within_it(model):
    feeds, coco = scenes.arrays(200, 0)
    coco["annotations"] += [each | {"bbox": [0, 0, 2, 2]} for each in coco["annotations"] if each["category_id"] == 20]
    with pytest.raises(InputError, match=r"recall of 0\.95 is out of reach: .* show only 0\.8"):
        onnxdrop.calibrate(model, feeds, coco, samples=2, recall=0.95)
    with pytest.raises(InputError, match=r"out of reach for 'owl': .* only 0\.4.* --cover rows"):
        onnxdrop.calibrate(model, feeds, coco, samples=2, recall=0.7)
    assert onnxdrop.calibrate(model, feeds, coco, samples=2, recall=0.7, cover="rows").record.monte_carlo.recall == 0.7


def test_labels_that_the_detector_knows_nothing_of_are_refused(model):
    feeds, coco = scenes.arrays(60, 0)
    with pytest.raises(InputError, match="Check that the labels' classes are in the model's order"):
        onnxdrop.calibrate(model, feeds, coco, samples=2, class_names=["dog", "owl", "cat"])
    small = [each | {"bbox": [1, 1, 3, 3]} for each in coco["annotations"]]
    with pytest.raises(InputError, match="finds only 0 of the"):
        onnxdrop.evaluate(model, feeds, coco | {"annotations": small}, samples=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"risk": 0.1}, "one answer a row"), ({"ignore_index": 1}, "crowd"), ({"by": [0] * 40}, "not for a detector")],
)
def test_options_that_need_one_answer_a_row(options, message, model):
    with pytest.raises(OptionError, match=message):
        onnxdrop.evaluate(model, *scenes.arrays(40, 0), samples=2, **options)
