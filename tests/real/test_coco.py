"""COCO's results and annotations, and YOLO's labels, beside pycocotools."""

import contextlib
import io
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import onnxdrop
from onnxdrop.cells import objects
from onnxdrop.data.annotations.coco import Coco, usual_category_ids
from onnxdrop.data.annotations.yolo import read_yolo
from onnxdrop.errors import InputError, OptionError
from onnxdrop.evaluation.average_precision import LEVELS, AveragePrecision
from onnxdrop.fits.detector import judge
from onnxdrop.fits.fit import Raw
from tests.calibration import scenes
from tests.predict.models import DIGIT_ROWS, DIGITS


def by_pycocotools(annotations, results):
    """The average precision over all levels, and at 0.5."""
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = annotations
        truth.createIndex()
        judged = COCOeval(truth, truth.loadRes(results), "bbox")
        judged.evaluate(), judged.accumulate(), judged.summarize()
    return judged.stats[:2].tolist()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("coco")
    return scenes.detector(folder), *scenes.photos(folder / "images", 60, 0)


@given(st.integers(0, 2**32))
def test_average_precision_with_ties_crowds_long_lists_and_repeated_images(seed):
    generator = np.random.default_rng(seed)

    def drawn(count):
        return np.c_[generator.integers(0, 4, (count, 2)), generator.integers(3, 7, (count, 2))].astype(float)

    truths = [(drawn(n), generator.integers(0, 3, n), generator.random(n) < 0.2) for n in generator.integers(0, 6, 4)]
    truths[0] = drawn(1), np.zeros(1, int), np.zeros(1, bool)
    lists = [(drawn(n), generator.integers(0, 2, n), generator.random(n).round(1)) for n in (260, 0, 3, 9)]

    def as_coco(rows):
        true = [(at, *each) for at, row in enumerate(rows) for each in zip(*truths[row], strict=True)]
        return {
            "images": [{"id": at} for at in range(len(rows))],
            "categories": [{"id": at + 1} for at in range(3)],
            "annotations": [
                {"id": number, "image_id": at, "bbox": box.tolist(), "category_id": int(label) + 1}
                | {"iscrowd": int(is_crowd), "area": 9}
                for number, (at, box, label, is_crowd) in enumerate(true, 1)
            ],
        }, [
            {"image_id": at, "bbox": box.tolist(), "category_id": int(label) + 1, "score": score}
            for at, row in enumerate(rows)
            for box, label, score in zip(*lists[row], strict=True)
        ]

    def ours(counts):
        read = Coco(as_coco(range(4))[0]).annotations(None, [(9, 9)] * 4, None, 3)
        tables = objects([np.c_[b[:, 2:], s, c, b[:, :2], b[:, :2] + b[:, 2:]] for b, c, s in lists])
        scores = np.concatenate([each[2] for each in lists])
        judged = judge(Raw(tables, tables), objects(read.images), {"confidence": scores}, LEVELS)
        there = np.array([np.bincount(each.classes[~each.is_crowd], minlength=3) for each in read.images])
        precision = AveragePrecision(judged, scores >= 0, there, read.ranks)
        return [measure(np.array([counts])).item() for measure in (precision.mean, precision.at_half)]

    assert ours([1] * 4) == pytest.approx(by_pycocotools(*as_coco(range(4))), abs=1e-12)
    # Copies of an image are next to each other, and in pycocotools only if no other score ties with theirs.
    lists = [(boxes, labels, generator.random(len(labels))) for boxes, labels, _ in lists]
    assert ours([1, 0, 2, 3]) == pytest.approx(by_pycocotools(*as_coco([0, 2, 2, 3, 3, 3])), abs=1e-12)


def test_pycocotools_loads_the_results_and_finds_what_evaluate_says(job, cli, tmp_path):
    model, images, labels = job
    calibration = tmp_path / "c.json"
    others = scenes.photos(tmp_path / "others", 80, 1)
    assert cli("calibrate", model, others[0], "--labels", others[1], "--samples", 4, "-o", calibration).status == 0

    def scored(*flags):
        done = cli("mc-infer", model, images, "--labels", labels, "--seed", 0, *flags, "-o", tmp_path / "r.coco.json")
        assert done.status == 0, done.err
        return by_pycocotools(json.loads(labels.read_text()), str(tmp_path / "r.coco.json"))

    def evaluated(method, *flags):
        done = cli("evaluate", model, images, "--labels", labels, *flags, "--json", "--report", tmp_path / "r.html")
        figures = json.loads(done.out)["metrics"]
        return [figures[f"average_precision{end}"][method]["value"] for end in ("", "_50", "_all")]

    *listed, faint = evaluated("monte_carlo", "--samples", 4)
    assert listed == pytest.approx(scored("--samples", 4), abs=1e-9)
    assert faint == pytest.approx(scored("--samples", 4, "--min-score", 0.001)[0], abs=1e-9)
    assert evaluated("one_pass", "--samples", 2)[:2] == pytest.approx(scored("--samples", 2, "--rate", 0), abs=1e-9)
    flags = ("--calibration", calibration)
    assert evaluated("monte_carlo_calibrated", *flags)[:2] == pytest.approx(scored(*flags), abs=1e-9)


def test_the_ids_of_results_without_annotations(job, tmp_path):
    model, images, labels = job

    def ids(inputs, **options):
        onnxdrop.infer(model, inputs, output=tmp_path / "r.coco.json", min_score=0.001, samples=2, **options)
        entries = json.loads((tmp_path / "r.coco.json").read_text())
        return [{each[key] for each in entries} for key in ("image_id", "category_id")]

    named = [
        shutil.copy(images / "0.png", tmp_path / name) for name in ("000000000042.png", "COCO_val_0007.png", "a.png")
    ]
    assert ids(named[:2]) == [{42, 7}, {0, 1, 2}]
    assert ids(named[::2])[0] == {"000000000042", "a"}
    assert ids(scenes.arrays(2, 0)[0])[0] == {0, 1}
    calibration = onnxdrop.calibrate(model, images, labels, samples=2, min_score=0.001)
    assert ids(named[:2], calibration=calibration)[1] == set(scenes.CATEGORIES)
    with pytest.raises(InputError, match=r"does not list 'a\.png'"):
        ids(named[2], labels=labels)
    with pytest.raises(OptionError, match="holds a detector's objects"):
        onnxdrop.infer(DIGITS, DIGIT_ROWS, output=tmp_path / "r.coco.json")
    with pytest.raises(OptionError, match="no effect"):
        onnxdrop.infer(model, images, labels=labels)


def test_numbers_and_accents_as_other_tools_spell_them():
    document = {
        "images": [{"id": 4.0, "file_name": "e\u0301.png", "width": "9", "height": 9.0}],
        "categories": [{"id": 2.0, "name": "cafe\u0301"}],
        "annotations": [{"image_id": 4.0, "category_id": "2", "bbox": ["1.5", 1, 2, 3], "iscrowd": False}],
    }
    found = Coco(document).annotations(["photos/\xe9.png"], [(9, 9)], ["tea", "caf\xe9"], 2)
    assert (found.images[0].boxes.tolist(), found.category_ids) == ([[1.5, 1, 3.5, 4]], (None, 2))


def test_cocos_own_classes_get_its_ids():
    names = [{0: "person", 11: "stop sign", 41: "cup", 79: "toothbrush"}.get(at, "other") for at in range(80)]
    assert [usual_category_ids(names)[at] for at in (0, 11, 41, 79)] == [1, 13, 47, 90]
    assert usual_category_ids(names[::-1]) is None


def listed(*ids, used=None):
    objects = [{"image_id": 0, "category_id": each, "bbox": [0, 0, 1, 1]} for each in used or ids]
    categories = [{"id": each, "name": f"Kind_{each}"} for each in ids]
    return Coco({"images": [{"id": 0}], "categories": categories, "annotations": objects})


@pytest.mark.parametrize(
    ("coco", "names", "classes", "wanted"),
    [
        (listed(9, 2, 5), None, 3, (2, 5, 9)),
        (listed(0, 1, 2, used=[1, 2]), None, 2, (1, 2)),
        (listed(1, 3), None, 4, (None, 1, None, 3)),
        (listed(0, 1), None, None, (0, 1)),
        (listed(1, 2, 7, used=[7]), ["kind 7", "N/A", "KIND_1"], 3, (7, None, 1)),
        (listed(1, 2), None, None, "nothing says which"),
        (listed(1, 2), None, 80, "nothing says which"),
        (listed(1, 2), ["kind 1", "dog"], 2, "has the categories 'Kind_2'"),
    ],
)
def test_each_class_gets_its_category_or_an_error(coco, names, classes, wanted):
    if isinstance(wanted, str):
        with pytest.raises(InputError, match=wanted):
            coco.category_ids(names, classes)
    else:
        assert coco.category_ids(names, classes) == wanted


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda coco: coco["annotations"], "holds no COCO annotations"),
        (lambda coco: coco | {"images": coco["images"] * 2}, "one id to more than one image"),
        (lambda coco: coco | {"categories": coco["categories"][1:]}, "category 20, which it does not list"),
        (lambda coco: coco | {"annotations": []}, "hold no object"),
        (lambda coco: coco | {"annotations": [coco["annotations"][0] | {"bbox": [9, 9, -2, 3]}]}, "has no size"),
        (
            lambda coco: coco | {"images": [each | {"width": 128} for each in coco["images"]]},
            "64 by 64 pixels, but 128",
        ),
    ],
)
def test_annotations_that_cannot_be_right(change, message, job, tmp_path):
    model, images, labels = job
    (tmp_path / "a.json").write_text(json.dumps(change(json.loads(labels.read_text()))))
    with pytest.raises(InputError, match=message):
        onnxdrop.evaluate(model, images, tmp_path / "a.json")


def test_yolos_labels_and_annotations_from_windows_give_the_same_figures(job, tmp_path):
    images, labels = scenes.photos(tmp_path / "images" / "val", 50, 2, crowds=False)
    coco, folder = json.loads(labels.read_text()), tmp_path / "labels"
    for part in ("train", "val"):
        (folder / part).mkdir(parents=True)
    for image in coco["images"]:
        lines = [
            f"{scenes.CATEGORIES.index(each['category_id'])} {x + w / 2} {y + h / 2} {w} {h} \r\n"
            for each in coco["annotations"]
            if each["image_id"] == image["id"]
            for x, y, w, h in [np.divide(each["bbox"], scenes.SIDE)]
        ]
        name = image["file_name"].replace("png", "txt")
        (folder / "train" / name).write_text("0 0.5 0.5 0.1 0.1")
        (folder / "val" / name).write_text("".join(lines), "utf-8-sig")
        image["file_name"] = f"C:\\photos\\val\\{image['file_name']}"
    (tmp_path / "wide.json").write_text(json.dumps(coco), "utf-16")
    first, *others = (
        onnxdrop.evaluate(job[0], images, each, samples=2).metrics["average_precision"].monte_carlo.value
        for each in (labels, folder, tmp_path / "wide.json")
    )
    assert others == pytest.approx([first] * 2, abs=1e-3)


@pytest.mark.parametrize(
    ("line", "has_poses", "wanted"),
    [
        ("1 0.5 0.5 0.2 0.4 0.93", False, [40, 3, 60, 7]),
        ("1 0.1 0.2 0.5 0.1 0.3 0.9", False, [10, 1, 50, 9]),
        ("1 0.5 0.5 0.2 0.4 0.5 0.5", True, [40, 3, 60, 7]),
        ("1 0.5 0.5 0.2 0.4 0.5 0.5 2 0.4 0.4 1", False, [40, 3, 60, 7]),
        ("1 50 5 20 4", False, "shares of the image's sides"),
        ("2 0.5 0.5 0.2 0.4", False, "has the class 2"),
        ("cat 0.5 0.5 0.2 0.4", False, "must hold a class's number"),
        ("1 0.5 0.5 nan 0.4", False, "shares of the image's sides"),
    ],
)
def test_a_line_of_yolos(line, has_poses, wanted, tmp_path):
    (tmp_path / "a.txt").write_text(f"\n{line}")
    arguments = tmp_path, ["a.jpg", "b.jpg"], [(10, 100)] * 2, 2
    if isinstance(wanted, str):
        with pytest.raises(InputError, match=f"line 2 of .*{wanted}"):
            read_yolo(*arguments, has_poses=has_poses)
    else:
        found, empty = read_yolo(*arguments, has_poses=has_poses).images
        np.testing.assert_allclose(found.boxes, [wanted])
        assert (found.classes.tolist(), len(empty.boxes)) == ([1], 0)


@given(st.integers(0, 999), st.sampled_from(["pose", "outline", "rectangle"]))
def test_keypoints_without_marks_are_told_from_polygons(tmp_path_factory, seed, kind):
    generator, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("labels")
    centres, sizes = generator.uniform(0.3, 0.7, (20, 1, 2)), generator.uniform(0.05, 0.5, (20, 1, 2))
    turns = np.linspace(0, 2 * np.pi, 12, endpoint=False)
    offsets = {
        "pose": generator.uniform(-0.5, 0.5, (20, 12, 2)),
        "outline": np.stack([np.cos(turns), np.sin(turns)], -1) / 2,
        "rectangle": np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) / 2,
    }[kind]
    pairs = np.hstack([*[centres, sizes] * (kind == "pose"), centres + sizes * offsets])
    np.savetxt(folder / "a.txt", np.c_[np.zeros(20), pairs.reshape(20, -1)])
    (found,) = read_yolo(folder, ["a.jpg"], [(1, 1)], 1, has_poses=False).images
    np.testing.assert_allclose(found.boxes, np.hstack([centres - sizes / 2, centres + sizes / 2]).reshape(20, 4))


def test_a_file_of_labels_goes_to_the_image_that_is_most_alike(tmp_path):
    (tmp_path / "labels/a").mkdir(parents=True)
    for name in ("a/f.txt", "a/IMG_1.txt"):
        (tmp_path / "labels" / name).write_text("0 0.5 0.5 0.2 0.2")
    paths = [str(tmp_path / "images" / name) for name in ("b/f.jpg", "a/f.jpg", "a/img_1.jpg")]
    found = read_yolo(tmp_path / "labels", paths, [(9, 9)] * 3, 1, has_poses=False)
    assert [len(each.boxes) for each in found.images] == [0, 1, 1]


def test_images_with_objects_and_no_file_of_labels_are_refused(job, tmp_path):
    (tmp_path / min(job[1].iterdir()).with_suffix(".txt").name).write_text("0 0.5 0.5 0.2 0.2")
    with pytest.raises(InputError, match=r"59 images have no file of labels.* add an empty file"):
        onnxdrop.evaluate(job[0], job[1], tmp_path, samples=2)
    with pytest.raises(InputError, match="Give its folder `labels`"):
        onnxdrop.evaluate(job[0], job[1], "data.yaml")
