import json
import pickle

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from scipy.stats import entropy

import onnxdrop
from onnxdrop.errors import InputError, ModelError, OptionError
from onnxdrop.predict.journal import Header, Journal
from onnxdrop.predict.ray import Sampler
from onnxdrop.tasks.detection.detector import Detector, Hints
from onnxdrop.tasks.detection.matching import Detected, gather
from tests.predict.models import DIGIT_ROWS, DIGITS, read_rows, segmenter
from tests.tasks.detectors import CLASSES, ENDINGS, HEIGHT, OBJECTS, WIDTH, detector, images

SCORES = expit([2.1, 2, 0.1])


def objects(model, *greys, names=None, **options):
    sampler = onnxdrop.MonteCarlo(model, task="boxes", **options)
    return [row["objects"] for row in onnxdrop.infer(sampler, {"image": images(*greys)}, class_names=names).rows]


def column(found, name):
    return np.array([each[name] for each in found], float)


@pytest.mark.parametrize("batch", ["n", 1])
@pytest.mark.parametrize("ending", ENDINGS)
def test_at_rate_0_the_objects_are_those_of_the_plain_pass(ending, batch, tmp_path):
    (found,) = objects(detector(tmp_path, ending, batch), 0.5, rate=0, samples=3, names=["a", "b", "c"])
    np.testing.assert_allclose(column(found, "box"), OBJECTS, atol=1e-4)
    np.testing.assert_allclose(column(found, "confidence"), SCORES, atol=2e-3 if ending == "detr" else 1e-6)
    assert [each["label"] for each in found] == ["c", "a", "b"]
    assert (column(found, "share") == 1).all()
    assert not column(found, "box_std").any()


@pytest.mark.parametrize("ending", ENDINGS)
def test_every_ending_gives_the_same_spread_under_the_same_masks(ending, tmp_path):
    found, wanted = (
        objects(detector(tmp_path, each), 0.5, 0.45, min_score=0.5, names=list("abc")) for each in (ending, "one list")
    )
    for ours, theirs in zip(found, wanted, strict=True):
        for name in ("box", "box_std", "share", "confidence"):
            np.testing.assert_allclose(column(ours, name), column(theirs, name), atol=3e-3)


def test_the_statistics_are_those_of_each_object_and_not_of_each_slot(tmp_path):
    model = detector(tmp_path, "three lists")
    inner = onnxdrop.MonteCarlo(model, 200, outputs=["corners", "chances"], task="regression")
    drawn = {name: each.samples[:, 0] for name, each in inner.run({"image": images(0.5)}, [0], True).items()}
    found = {each["prediction"]: each for each in objects(model, 0.5, samples=200)[0]}
    assert sorted(found) == [0, 1, 2]
    for at, label in enumerate(CLASSES):
        scores = drawn["chances"][:, at, label].astype(float)
        boxes, kept = drawn["corners"][scores > 0.5, at], np.where(scores > 0.5, scores, 0)
        np.testing.assert_allclose(found[label]["box"], boxes.mean(0), atol=1e-3)
        np.testing.assert_allclose(found[label]["box_std"], boxes.std(0, ddof=1), atol=1e-3)
        assert found[label]["share"] == len(boxes) / 200
        assert found[label]["probs"][label] == pytest.approx(scores[scores > 0.5].mean())
        information = entropy([kept.mean(), 1 - kept.mean()]) - entropy([kept, 1 - kept]).mean()
        assert found[label]["mutual_information"] == pytest.approx(information, abs=1e-6)
    assert 0.4 < found[1]["share"] < 0.9


@given(st.integers(0, 2**32))
def test_the_order_of_a_samples_list_changes_nothing(seed):
    generator = np.random.default_rng(seed)
    samples = [Detected(OBJECTS + generator.normal(size=(3, 4)), np.diag(generator.uniform(size=3))) for _ in range(4)]
    shuffled = [Detected(*(each[order] for each in one)) for one in samples for order in [generator.permutation(3)]]
    for ours, theirs in zip(gather(samples).values(), gather(shuffled).values(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-9)


def test_an_object_whose_class_changes_is_one_object():
    fields = gather(Detected(OBJECTS[:1].astype(float), np.eye(2)[[at % 2]]) for at in range(4))
    assert (fields["share"].tolist(), fields["probs"].tolist()) == ([1], [[0.5, 0.5]])
    assert fields["mutual_information"] == pytest.approx(np.log(2))


def centres(boxes):
    return np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]])


def filled(lines, count, filler=0.0):
    return np.float32([*lines, *np.full((count - len(lines), *np.shape(lines)[1:]), filler)])[None]


def yolox():
    """The three objects belong to the first cells of the finest map."""
    given = centres(OBJECTS) / 8
    return filled(
        np.c_[given[:, 0] - range(3), given[:, 1], np.log(given[:, 2:]), SCORES, HOT], 126, -0.0
    ) - np.float32(np.pad(np.ones((123, 4)), ((3, 0), (0, 4))))


HOT, SIDES = np.eye(3)[CLASSES], np.array([WIDTH, HEIGHT] * 2)
OUTPUTS = {
    "YOLOv5": {"y": filled(np.c_[centres(OBJECTS), np.sqrt(SCORES), HOT * np.sqrt(SCORES)[:, None]], 378)},
    "YOLOX": {"y": yolox()},
    "YOLOv10": {"y": filled([*np.c_[OBJECTS, SCORES, CLASSES], [1, 1, 9, 9, 0.01, 0]], 300)},
    "shares of the sides": {"y": filled(np.c_[centres(OBJECTS) / SIDES, HOT * SCORES[:, None]], 126).swapaxes(1, 2)},
    "padded with -1": {"y": filled(np.c_[OBJECTS, SCORES, CLASSES], 9, -1)},
    "padded with repeats": {"y": np.float32(np.c_[OBJECTS, SCORES, CLASSES][[0, 1, 2, 2, 2]])},
    "OpenVINO": {"y": filled(np.c_[[0] * 3, CLASSES, SCORES, OBJECTS / SIDES], 9)[None]},
    "MMDeploy": {"dets": filled(np.c_[OBJECTS, SCORES], 5), "labels": np.array([[*CLASSES, -1, -1]])},
    "TensorFlow": {
        "detection_boxes": filled((OBJECTS / SIDES)[:, [1, 0, 3, 2]], 5, 0.5) + np.float32([0, 0, 1e-7, 1e-7]),
        "detection_classes": filled(CLASSES, 5),
        "detection_scores": filled(SCORES, 5, 0.9),
        "num_detections": np.float32([3]),
    },
    "RT-DETR": {
        "logits": filled(np.where(HOT, np.c_[[2.1, 2, 0.1]], -9), 8, -9),
        "pred_boxes": filled(centres(OBJECTS) / SIDES, 8, 0.5),
    },
    "unnamed floats": {"a": filled(OBJECTS, 4), "b": filled(CLASSES, 4), "c": filled(SCORES, 4), "d": np.float32([3])},
    "landmarks": {
        "landmarks": filled(np.ones((3, 10)), 3),
        "b": filled(OBJECTS, 3),
        "c": filled(HOT * SCORES[:, None], 3),
    },
    "a count": {"y": filled(np.c_[OBJECTS, SCORES, CLASSES], 9, 1), "num_dets": np.float32([[3]])},
    "a score for each class": {"a": filled(OBJECTS, 50), "b": filled(HOT * SCORES[:, None], 50)},
}


@pytest.mark.parametrize("classes", [None, 3])
@pytest.mark.parametrize("kind", OUTPUTS)
def test_the_outputs_of_other_detectors(kind, classes):
    boxes, scores = Detector(Hints(classes=classes), (HEIGHT, WIDTH)).read(OUTPUTS[kind])
    np.testing.assert_allclose(boxes, OBJECTS, atol=1e-4)
    np.testing.assert_allclose(scores.max(1), SCORES, atol=1e-6)
    assert scores.argmax(1).tolist() == CLASSES


def test_a_head_that_can_be_read_in_two_ways_needs_the_class_names():
    outputs = {"y": filled(np.c_[centres(OBJECTS), SCORES, HOT], 126)}
    with pytest.raises(ModelError, match=r"4 classes, or a box, an objectness and 3\. Give --class-names"):
        Detector(Hints(), (HEIGHT, WIDTH)).read(outputs)
    assert Detector(Hints(classes=3), (HEIGHT, WIDTH)).read(outputs).scores.argmax(1).tolist() == CLASSES
    with pytest.raises(InputError, match="gives 2 names, but the detector has"):
        Detector(Hints(classes=2), (HEIGHT, WIDTH)).read(OUTPUTS["YOLOv5"])


def test_the_caller_can_name_the_format(tmp_path):
    (found,) = objects(detector(tmp_path, "one list"), 0.5, rate=0, box_format="yxyx", min_score=0.6)
    np.testing.assert_allclose(column(found, "box"), OBJECTS[:2, [1, 0, 3, 2]], atol=1e-4)


def test_class_names_in_the_models_metadata(tmp_path):
    model = onnx.load(detector(tmp_path, "yolo"))
    model.metadata_props.add(key="names", value="{0: 'cat', 1: 'dog', 2: 'owl'}")
    assert [each["label"] for each in objects(model, 0.5, rate=0)[0]] == ["owl", "cat", "dog"]


@pytest.mark.parametrize(
    "suffix", [".csv", ".tsv", ".json", ".jsonl", ".npz", pytest.param(".parquet", marks=pytest.mark.real)]
)
def test_every_way_in_and_every_format_agree(suffix, cli, tmp_path):
    # The second image shows nothing, and the third is unreadable.
    model, given = detector(tmp_path, "yolo"), images(0.5, 0, np.nan, 0.47)
    sampler = onnxdrop.MonteCarlo(model, task="boxes", seed=4, min_score=0.87)
    np.save(tmp_path / "in.npy", given)
    options = ("--task", "boxes", "--seed", 4, "--min-score", 0.87, "--on-error", "skip")
    outcome = cli("mc-infer", model, tmp_path / "in.npy", *options, "-o", tmp_path / f"r{suffix}")
    assert outcome.status == 0, outcome.err
    on_ray = Sampler(pickle.loads(pickle.dumps(sampler)))({"row": np.array([3, 1, 0]), "image": given[[3, 1, 0]]})
    wanted = [*on_ray["objects"][:0:-1], [], on_ray["objects"][0]]
    assert [len(each) for each in wanted] == [2, 0, 0, 2]
    if suffix == ".npz":
        with np.load(tmp_path / "r.npz") as stored:
            assert stored["objects.count"].tolist() == [2, 0, 0, 2]
            boxes = stored["objects.box"]
    else:
        cells = [row["objects"] for row in read_rows(tmp_path / f"r{suffix}")]
        lists = [json.loads(cell) if isinstance(cell, str) else cell for cell in cells]
        assert list(map(len, lists)) == [2, 0, 0, 2]
        boxes = [each["box"] for found in lists for each in found]
    np.testing.assert_allclose(boxes, [each["box"] for found in wanted for each in found], atol=1e-4)


def test_a_batch_gives_each_image_its_own_objects(tmp_path):
    sampler = onnxdrop.MonteCarlo(detector(tmp_path, "padded"), task="boxes")
    together = sampler.run({"image": images(0.5, 0.3)})["objects"]
    alone = sampler.run({"image": images(0.3)})["objects"]
    np.testing.assert_array_equal(together.mean[1, : alone.share.size], alone.mean[0])
    assert together.prediction[0].tolist() in ([2, 0, 1], [0, 2, 1])
    assert sampler.run_plain({"image": images(0.5, 0.3)})["found"].shape == (2, 10, 6)


def test_lists_outlast_a_journal(tmp_path):
    rows = np.empty(2, object)
    rows[:] = [np.array([("é", [1, 2])], [("text", object), ("box", float, 2)])[:count] for count in (0, 1)]
    with Journal(tmp_path / "r.csv") as journal:
        journal.start(Header(0, {}), [])
        journal.append({"found": rows})
        empty, one = next(journal.entries())["found"]
    assert (len(empty), empty.dtype, one["text"].tolist(), one["box"].tolist()) == (0, one.dtype, ["é"], [[1, 2]])


@pytest.mark.parametrize("grey", [0, 0.5], ids=["no objects", "some"])
def test_a_detector_without_its_task_is_told_to_give_it(grey, tmp_path):
    with pytest.raises(ModelError, match=r"^'boxes' follows NonMaxSuppression .* Give --task boxes"):
        onnxdrop.MonteCarlo(detector(tmp_path, "three lists"), 8, 0).run({"image": images(grey)})


def test_a_model_that_is_no_detector_is_named_with_its_outputs(cli, tmp_path):
    outcome = cli("mc-infer", DIGITS, DIGIT_ROWS, "--task", "boxes")
    assert outcome.status == 1
    assert all(text in outcome.err for text in ("expects an image", "boxes [batch, count, 4]", "returns 'logits'"))
    with pytest.raises(ModelError, match=r"expects boxes .* has 'logits' \(float32 \[batch, 4, h, w\]\)"):
        onnxdrop.MonteCarlo(segmenter(tmp_path), task="boxes")
    with pytest.raises(ModelError, match=r"has 'y' \(float32 \[1, 1000\]\)"):
        Detector(Hints(), (8, 8)).read({"y": np.ones((1, 1000), np.float32)})


@pytest.mark.parametrize(
    "options",
    [{"tolerance": 0.1}, {"sure": 0.9}, {"min_score": 2}, {"box_format": "xywh"}, {"task": "auto", "min_score": 0.1}],
)
def test_options_that_cannot_hold(options, tmp_path):
    with pytest.raises(OptionError):
        onnxdrop.MonteCarlo(detector(tmp_path, "yolo"), **{"task": "boxes"} | options)


def test_a_detector_cannot_be_exported(tmp_path):
    with pytest.raises(OptionError, match="cannot be exported"):
        onnxdrop.mc_export(detector(tmp_path, "yolo"), task="boxes")


def test_dropout_that_loses_the_objects_is_reported(tmp_path):
    model = onnxdrop.strip(detector(tmp_path, "yolo")).model
    for rate, wrecks in ((0.05, False), (0.999, True)):
        sampler = onnxdrop.MonteCarlo(model, task="boxes", rate=rate)
        sampler.run({"image": images(0.5)})
        assert any("keep 0 of the plain pass's 2 clear objects" in text for text in sampler.notices) == wrecks


@pytest.mark.real
@pytest.mark.parametrize(
    ("options", "scale", "offset"),
    [((), [4, 2], [0, 0]), (("--image-resize", HEIGHT), [2, 2], [96, 0])],
    ids=["stretched", "cropped"],
)
def test_boxes_are_in_the_images_own_pixels(options, scale, offset, cli, tmp_path):
    from PIL import Image

    Image.new("RGB", (4 * WIDTH, 2 * HEIGHT), (100,) * 3).save(tmp_path / "a.png")
    run = ("mc-infer", detector(tmp_path, "one list"), tmp_path / "a.png", "--task", "boxes", "--image-scale", 0.005)
    (row,) = json.loads(cli(*run, *options, "--rate", 0, "--json", "--overlays", tmp_path).out)["rows"]
    wanted = OBJECTS * np.tile(scale, 2) + np.tile(offset, 2)
    np.testing.assert_allclose(column(row["objects"], "box"), wanted, atol=1e-3)
    drawn = np.asarray(Image.open(tmp_path / "0-a.objects.png"))
    x1, _, x2, y2 = wanted[0].astype(int)
    assert drawn.shape == (2 * HEIGHT, 4 * WIDTH, 3)
    assert (drawn[y2 - 1 : y2 + 1, (x1 + x2) // 2] != 100).any()
    assert (drawn[y2 + 2, (x1 + x2) // 2] == 100).all()


@pytest.mark.parametrize("ending", ENDINGS)
def test_an_image_with_no_objects(ending, cli, tmp_path):
    np.save(tmp_path / "in.npy", images(0, 0.5, 0))
    outcome = cli(
        "mc-infer", detector(tmp_path, ending), tmp_path / "in.npy", "--task", "boxes", "-o", tmp_path / "r.npz"
    )
    assert (outcome.out.count("none"), "every sample" in outcome.err) == (2, False)
    with np.load(tmp_path / "r.npz") as stored:
        assert stored["objects.count"].tolist() == [0, 3, 0]


def test_a_thin_object_that_moves_stays_one_object():
    shifts = [[0], [0], [0], [0, 5], [3], [-4], [3]]
    fields = gather(
        Detected(np.array([[x, 0, x + 10, 99.0] for x in each]), np.ones((len(each), 1))) for each in shifts
    )
    assert fields["share"].tolist() == [1, 1 / 7]


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("count", range(8))
@pytest.mark.parametrize("classes", range(1, 6))
def test_no_number_of_detections_or_classes_changes_an_outputs_role(classes, count, batched):
    boxes, labels = np.float32(np.arange(count)[:, None] * 10 + [0, 0, 9, 8]), np.arange(count) % classes
    best = np.float32(0.9 - np.arange(count) / 100)
    probs = np.where(np.eye(classes)[labels], best[:, None], (1 - best[:, None]) / max(classes - 1, 1)).astype("f")
    for outputs in (
        {"conf": best, "dets": boxes, "labels": labels},
        {"0": boxes, "1": np.float32(labels), "2": best},
        {"boxes": boxes, "probs": probs, "labels": labels},
        {"scores": probs, "dets": boxes},
        {"y": np.float32(np.c_[boxes, best, labels, -np.ones((count, 32))])},
    ):
        given = {name: values[None] if batched else values for name, values in outputs.items()}
        found = Detector(Hints(suppresses=True), (HEIGHT, WIDTH)).read(given)
        np.testing.assert_allclose(found.boxes, boxes)
        np.testing.assert_allclose(found.scores.max(1), best)
        assert found.scores.argmax(1).tolist() == labels.tolist()


@pytest.mark.parametrize("background", [False, True])
def test_the_candidates_of_one_class_are_suppressed(background):
    scores = np.float32([[0.9], [0.7], [0.6], [0.8], [0.01], [0.01], [0.01], [0.01]])
    outputs = {
        "boxes": filled([*OBJECTS, OBJECTS[0] + 1], 8),
        "scores": np.c_[1 - scores, scores] if background else scores,
    }
    found = Detector(Hints(classes=1), (HEIGHT, WIDTH)).read(outputs | {"scores": outputs["scores"][None]})
    np.testing.assert_allclose(np.c_[found.boxes, found.scores], np.c_[OBJECTS, scores[:3]])


def test_a_name_too_few_is_no_objectness():
    with pytest.raises(InputError, match="gives 2 names, but the detector has 3"):
        Detector(Hints(classes=2), (HEIGHT, WIDTH)).read(OUTPUTS["shares of the sides"])


@pytest.mark.real
def test_an_input_for_the_images_size_is_filled_in(cli, tmp_path):
    from PIL import Image

    model = onnx.load(detector(tmp_path, "three lists"))
    model.graph.input.append(onnx.helper.make_tensor_value_info("orig_target_sizes", 1, ["n", 2]))
    scaling = "(float a) => (float b) { s4 = Concat<axis = 1>(orig_target_sizes, orig_target_sizes) m = Mul(boxes, s4) "
    scaling += (
        f"sides = Constant<value_floats = [{WIDTH}., {HEIGHT}., {WIDTH}., {HEIGHT}.]>() scaled = Div(m, sides) }}"
    )
    model.graph.node.extend(onnx.parser.parse_graph(f"g {scaling}").node)
    model.graph.output[0].name = "scaled"
    onnx.save(model, tmp_path / "m.onnx")
    Image.new("RGB", (2 * WIDTH, 2 * HEIGHT), (100,) * 3).save(tmp_path / "a.png")
    np.save(tmp_path / "size.npy", [[2 * WIDTH, 2 * HEIGHT]])
    run = ("mc-infer", tmp_path / "m.onnx", tmp_path / "a.png", "--task", "boxes", "--image-scale", 0.005, "--rate", 0)
    (row,) = json.loads(cli(*run, "--json").out)["rows"]
    np.testing.assert_allclose(column(row["objects"], "box"), 2 * OBJECTS, atol=1e-3)
    assert "leave out orig_target_sizes" in cli(*run, f"orig_target_sizes={tmp_path / 'size.npy'}").err
