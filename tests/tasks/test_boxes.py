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
from onnxdrop.errors import ModelError, OptionError
from onnxdrop.predict.journal import Header, Journal
from onnxdrop.predict.ray import Sampler
from onnxdrop.tasks.detection import matching
from onnxdrop.tasks.detection.matching import Detected, gather
from tests.predict.models import DIGIT_ROWS, DIGITS, read_rows, segmenter
from tests.tasks.detectors import CLASSES, ENDINGS, HEIGHT, OBJECTS, WIDTH, constant, detector, images

SCORES = expit([2.1, 2, 0.1])
HEADS = ("yolo", "detr")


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
def test_every_ending_of_a_kind_gives_the_same_spread_under_the_same_masks(ending, tmp_path):
    like = "yolo" if ending in HEADS else "one list"
    found, wanted = (
        objects(detector(tmp_path, each), 0.5, 0.45, min_score=0.5, names=list("abc")) for each in (ending, like)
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


def test_a_heads_statistics_are_those_of_each_candidate(tmp_path):
    model = detector(tmp_path, "yolo")
    inner = onnxdrop.MonteCarlo(model, 200, outputs=["corners", "chances"], task="regression")
    drawn = {name: each.samples[:, 0] for name, each in inner.run({"image": images(0.5)}, [0], True).items()}
    found = {each["prediction"]: each for each in objects(model, 0.5, samples=200, min_score=0.51)[0]}
    assert sorted(found) == [0, 1, 2]
    for at, label in enumerate(CLASSES):
        boxes, scores = drawn["corners"][:, at], drawn["chances"][:, at].astype(float)
        own = scores[:, label]
        np.testing.assert_allclose(found[label]["box"], boxes.mean(0), atol=1e-3)
        np.testing.assert_allclose(found[label]["box_std"], boxes.std(0, ddof=1), atol=1e-3)
        np.testing.assert_allclose(found[label]["probs"], scores.mean(0), atol=1e-6)
        assert found[label]["share"] == np.mean(own >= 0.51)
        information = entropy([own.mean(), 1 - own.mean()]) - entropy([own, 1 - own]).mean()
        assert found[label]["mutual_information"] == pytest.approx(information, abs=1e-6)
    assert 0.4 < found[1]["share"] < 0.9


def test_candidates_that_the_graph_sorts_are_matched(tmp_path):
    found, wanted = (
        objects(detector(tmp_path, each), 0.5, 0.45, min_score=0.5, names=list("abc"))
        for each in ("sorted", "one list")
    )
    for ours, theirs in zip(found, wanted, strict=True):
        for name in ("box", "box_std", "share", "confidence", "score"):
            np.testing.assert_allclose(column(ours, name), column(theirs, name), atol=3e-3)


def test_a_sample_is_compared_with_a_bounded_number_of_objects(monkeypatch):
    generator, sizes, partners = np.random.default_rng(0), [], matching.partners
    monkeypatch.setattr(
        matching, "partners", lambda found, known: sizes.append(len(known.boxes)) or partners(found, known)
    )
    strays = (np.tile(generator.uniform(0, 1e5, (40, 2)), 2) + np.array([0, 0, 5, 5]) for _ in range(100))
    fields = gather(Detected(np.vstack([OBJECTS, each]), np.full((43, 1), 0.5)) for each in strays)
    assert max(sizes) == max(sizes[:10])
    assert fields["share"].tolist() == [1] * 3 + [0.01] * 4000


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


@pytest.mark.parametrize(("ending", "output", "shape"), [("padded", "found", (10, 6)), ("yolo", "head", (7, 126))])
def test_a_batch_gives_each_image_its_own_objects(ending, output, shape, tmp_path, monkeypatch):
    monkeypatch.setattr("onnxdrop.engine.listing._SAMPLE_BYTES", 1)
    sampler = onnxdrop.MonteCarlo(detector(tmp_path, ending), task="boxes")
    together = sampler.run({"image": images(0.5, 0.3)})["objects"]
    alone = sampler.run({"image": images(0.3)})["objects"]
    np.testing.assert_array_equal(together.mean[1, : alone.share.size], alone.mean[0])
    assert together.prediction[0].tolist() in ([2, 0, 1], [0, 2, 1])
    assert sampler.run_plain({"image": images(0.5, 0.3)})[output].shape == (2, *shape)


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
        onnxdrop.MonteCarlo(constant({"y": np.ones((1, 1000), np.float32)}), task="boxes")


@pytest.mark.parametrize(
    "options",
    [{"tolerance": 0.1}, {"sure": 0.9}, {"min_score": 2}, {"box_format": "xywh"}, {"task": "auto", "min_score": 0.1}],
)
def test_options_that_cannot_hold(options, tmp_path):
    with pytest.raises(OptionError):
        onnxdrop.MonteCarlo(detector(tmp_path, "yolo"), **{"task": "boxes"} | options)


def test_a_detector_that_sorts_cannot_be_exported(tmp_path):
    with pytest.raises(OptionError, match="cannot be exported"):
        onnxdrop.mc_export(detector(tmp_path, "one list"), task="boxes")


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
    assert (drawn[y2 - 4, (x1 + x2) // 2] == 100).all()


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
