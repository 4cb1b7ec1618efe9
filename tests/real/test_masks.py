"""Masks in image files, and labels by word."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image
from sklearn.metrics import accuracy_score, jaccard_score

import onnxdrop
from onnxdrop.data import ReadOptions
from onnxdrop.data.masks import open_masks
from onnxdrop.errors import InputError
from onnxdrop.ray import Sampler
from tests.calibration.examples import build, scenes, segmenter

CLASSES = np.arange(6, dtype=np.uint8).reshape(2, 3)
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "the", "saw", ".", "Ann", "Jo", "##han", "##na"]
TAGS = ["O", "B-PER", "I-PER"]


def read(folder, *images):
    masks = open_masks(folder, dict(enumerate(images)), len(images), [])
    return [masks.read(row).tolist() for row in range(len(images))]


def test_a_mask_holds_classes_whatever_its_mode_and_is_found_by_its_name(tmp_path):
    palette = Image.fromarray(CLASSES).convert("P")
    palette.putpalette(range(255, 0, -1))
    palette.save(tmp_path / "a.png")
    Image.fromarray(CLASSES.astype(np.uint16) * 100).save(tmp_path / "B_mask.png")
    Image.fromarray(CLASSES).convert("RGBA").save(tmp_path / "mask_c.png")
    Image.fromarray(CLASSES > 2).save(tmp_path / "d_gtFine_labelIds.png")
    for folder, values in (("day", CLASSES + 1), ("night", CLASSES + 2)):
        (tmp_path / folder).mkdir()
        np.save(tmp_path / folder / "e.npy", values)
    found = read(tmp_path, "a.jpg", "b.jpg", "c.jpg", "d_leftImg8bit.png", "in/night/e.jpg", "in/day/e.jpg")
    assert found == [
        each.tolist() for each in (CLASSES, CLASSES * np.uint16(100), CLASSES, CLASSES > 2, CLASSES + 2, CLASSES + 1)
    ]


@pytest.mark.parametrize(
    ("files", "images", "message"),
    [
        (["b.png"], ["a.jpg"], "a.jpg has no mask in"),
        (["a_mask.png", "a_gt.png"], ["a.jpg"], "could be the mask of a.jpg"),
        (["a.png"], ["a.jpg", "a.bmp"], "could be the mask of both"),
        (["a.jpg"], ["a.png"], "a.jpg is in a lossy format"),
        (["a.png"], ["a.jpg"], "a.png is in colour"),
    ],
)
def test_a_mask_that_could_be_misread_is_refused(tmp_path, files, images, message):
    for name in files:
        Image.new("RGB", (3, 2), "red").save(tmp_path / name)
    with pytest.raises(InputError, match=message):
        read(tmp_path, *images)


def test_a_mask_is_judged_where_the_model_saw_its_image(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model := segmenter(), "net.onnx")
    (x, masks), (images, folder) = scenes(26, size=(8, 16)), (tmp_path / "images", tmp_path / "masks")
    pixels = np.uint8(np.clip(30 * x + 100, 0, 255)).transpose(0, 2, 3, 1)
    images.mkdir()
    folder.mkdir()
    for row in range(26):
        Image.fromarray(pixels[row]).save(images / f"{row}.png")
        Image.fromarray(np.uint8(masks[row])).save(folder / f"{row}_mask.png")
    given = ("net.onnx", "images", "--labels", "masks", "--samples", 2, "--image-resize", 8, "--image-size", 8)
    given += ("--image-scale", "1/255")
    outcome = cli("evaluate", *given, "--json", "--report", "page.html")
    result, pair = json.loads(outcome.out), (masks[:, :, 4:12].ravel(), pixels.argmax(3)[:, :, 4:12].ravel())
    assert result["metrics"]["accuracy"]["one_pass"]["value"] == pytest.approx(accuracy_score(*pair))
    assert result["metrics"]["mean_iou"]["one_pass"]["value"] == pytest.approx(jaccard_score(*pair, average="macro"))
    assert "the rest of its mask is left out" in outcome.err
    assert result["guarantee"] in (tmp_path / "page.html").read_text()

    calibration = onnxdrop.calibrate(model, images, folder, samples=2, image_scale=1 / 255)
    columns = Sampler(calibration.monte_carlo(model), calibration=calibration)({"x": x[:2], "row": np.arange(2)})
    assert (columns["logits.prediction_set"].shape, columns["logits.abstain"].shape) == ((2, 8, 16, 3), (2, 8, 16))
    with pytest.raises(InputError, match="maks is no folder"):
        onnxdrop.calibrate(model, images, "maks", image_scale=1 / 255)
    Image.new("L", (8, 8)).save(folder / "5_mask.png")
    assert "5_mask.png is 8 x 8 pixels, but its image is 8 x 16" in cli("calibrate", *given, "-o", "c.json").err


def test_a_word_is_judged_by_its_first_piece(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # It tags each piece by itself: a name's first piece begins an entity, and the others are inside one.
    tagger = build(
        "net (int64[batch, length] input_ids) => (float[batch, length, 3] logits) {"
        " scores = Gather(table, input_ids)\n logits = Dropout(scores, ratio) }",
        table=3 * np.eye(3)[[2, 2, 2, 2, 0, 0, 0, 1, 1, 2, 2]],
        ratio=0.1,
    )
    onnx.save(tagger, "net.onnx")
    (tmp_path / "vocab.txt").write_text("\n".join(VOCABULARY))
    random = np.random.default_rng(0)
    texts = [random.choice(["the", "saw.", "Ann", "Johanna"], random.integers(1, 6)) for _ in range(26)]
    tags = [[int(word in ("Ann", "Johanna")) for word in words] for words in texts]
    lines = [{"text": " ".join(words), "tags": [TAGS[n] for n in row]} for words, row in zip(texts, tags, strict=True)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (tmp_path / "texts.txt").write_text("\n".join(line["text"] for line in lines))
    reading = ("--tokenizer", "vocab.txt", "--class-names", ",".join(TAGS), "--samples", 3)

    result = json.loads(cli("evaluate", "net.onnx", "rows.jsonl", "--labels", "tags", *reading, "--json").out)
    assert (result["over"], result["metrics"]["accuracy"]["one_pass"]["value"]) == ("words", 1)
    assert f"all {sum(map(len, texts))} labelled words" in result["notices"][-1]
    padded, cut = (
        np.array([row + [-100] * (20 - len(row)) for row in tags]),
        ReadOptions(tokenizer="vocab.txt", max_length=6),
    )
    result = onnxdrop.evaluate(tagger, "texts.txt", padded, read_options=cut, samples=2)
    assert (result.over, result.metrics["accuracy"].one_pass.value) == ("words", 1)
    with pytest.raises(InputError, match=r"row 0 \(counting from 0\) has 30 labels, but \d+ tokens and \d words"):
        onnxdrop.calibrate(tagger, "texts.txt", [[0] * 30, *tags[1:]], read_options=cut)

    cli("calibrate", "net.onnx", "rows.jsonl", "--labels", "tags", *reading, "--task", "entities", "-o", "c.json")
    assert onnxdrop.Calibration.load("c.json").record.over == "words"
    cli("mc-infer", "net.onnx", "texts.txt", "--calibration", "c.json", "-o", "out.jsonl")
    rows = [row for row in map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()) if "row" in row]
    assert [len(row["entities"]) for row in rows] == list(map(sum, tags))
    assert all("abstain" in entity for row in rows for entity in row["entities"])
