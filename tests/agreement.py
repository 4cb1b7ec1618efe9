"""A job for each task, which every way in must do alike."""

import functools
import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxdrop
from tests.calibration import scenes as detected
from tests.calibration import splits
from tests.calibration.examples import scenes, segmenter
from tests.mc.graphs import model, normal
from tests.mc.test_watching import deep
from tests.predict.models import tagger
from tests.tasks import detectors, test_texts

ROWS = 40


@dataclass
class Job:
    """`labelled` holds other rows and their labels, if the task can be calibrated. `labels` are those of `columns`."""

    model: Path
    columns: dict
    options: dict = field(default_factory=dict)
    labels: object = None
    labelled: tuple | None = None
    fitting: dict = field(default_factory=dict)
    calibration: Path | None = None

    @property
    def keywords(self):
        """Only the command draws a seed, and a calibration needs nothing beside it."""
        return {"calibration": self.calibration} if self.calibration else self.options

    @property
    def flags(self):
        keywords = self.keywords if self.calibration else {"seed": 0} | self.keywords
        return [word for name, value in keywords.items() for word in (f"--{name.replace('_', '-')}", value)]

    @functools.cached_property
    def file(self):
        if "tokenizer" not in self.options:
            np.savez(path := self.model.with_name("rows.npz"), **self.columns)
            return path
        lines = (
            json.dumps(dict(zip(self.columns, row, strict=True))) for row in zip(*self.columns.values(), strict=True)
        )
        (path := self.model.with_name("rows.jsonl")).write_text("\n".join(lines))
        return path

    def command(self, cli):
        done = cli("mc-infer", self.model, self.file, *self.flags, "--json")
        assert done.status == 0, done.err
        return json.loads(done.out)["rows"]


def dense(folder, ending, output, columns=4, dropout="d = Dropout(h, r)", **options):
    body = f"a = MatMul(x, w) h = Relu(a) {dropout} z = MatMul(d, v) {output} = {ending}(z)"
    signature = f"g (float[N,6] x) => (float[N,{columns}] {output})"
    proto = model(f"{signature} {{ {body} }}", w=(6, 16), v=normal(16, columns) / 2, r=np.float32(0.2))
    onnx.save(proto, folder / "m.onnx")
    return Job(folder / "m.onnx", {"x": normal(ROWS, 6)}, options)


def with_labels(job, classes=True):
    def label(x):
        (plain,) = onnxdrop.MonteCarlo(job.model, **job.options).run_plain({"x": x}).values()
        noisy = plain + normal(*plain.shape, seed=3) * plain.std() / 3
        return noisy.argmax(1) if classes else noisy

    other = normal(200, 6, seed=2)
    job.labels, job.labelled = label(job.columns["x"]), ({"x": other}, label(other))
    return job


def narrow_and_deep(folder):
    """The usual rate wrecks it, so every way in must find the same lower one."""
    onnx.save(deep(30), folder / "m.onnx")
    return Job(folder / "m.onnx", {"x": np.float32(normal(270, 1, 8, 8) > 0.5)})


def pixels(folder):
    onnx.save(segmenter(), folder / "m.onnx")
    (x, masks), (other, its_masks) = scenes(26), scenes(30, seed=1)
    return Job(folder / "m.onnx", {"x": x}, {}, masks, ({"x": other}, its_masks))


def drawn(folder, proto, draw, rows, options=(), **fitting):
    onnx.save(proto, folder / "m.onnx")
    (x, labels), (other, its_labels) = draw(ROWS, 0), draw(rows, 1)
    return Job(folder / "m.onnx", {"x": x}, dict(options), labels, ({"x": other}, its_labels), fitting)


def labelled_boxes(folder):
    columns, labels = detected.arrays(ROWS, 0)
    return Job(detected.detector(folder), columns, {}, labels, detected.arrays(100, 1), {"recall": 0.8})


def tokens(folder):
    path, (ids, other) = tagger(folder), np.random.default_rng(0).integers(0, 64, (2, 30, 7))
    labels = [onnxdrop.MonteCarlo(path).run_plain({"input_ids": each})["logits"].argmax(2) for each in (ids, other)]
    return Job(path, {"input_ids": ids}, {}, labels[0], ({"input_ids": other}, labels[1]))


def texts(folder, task):
    contexts = ["Ada Love met Koln.", "met", "Ada Lovelace in New York", "in New York Ada Love", "Koln Koln"]
    columns = {"text": contexts} if task == "entities" else {"question": ["who"] * 5, "context": contexts}
    return Job(test_texts.save(folder, task), columns, {"task": task, "tokenizer": str(folder)})


MAKERS = {
    "classification": lambda folder: with_labels(dense(folder, "Identity", "logits")),
    "placed sites": lambda folder: with_labels(dense(folder, "Identity", "logits", dropout="d = Identity(h)")),
    "lowered rate": narrow_and_deep,
    "probabilities": lambda folder: with_labels(dense(folder, "Softmax", "y", task="probabilities")),
    "multilabel": lambda folder: drawn(folder, splits.MULTILABEL, splits.label_sets, 600, recall=0.8),
    "regression": lambda folder: with_labels(dense(folder, "Identity", "y", 2), classes=False),
    "embedding": lambda folder: dense(folder, "Identity", "embedding"),
    "segmentation": pixels,
    "masks at a recall": lambda folder: drawn(folder, splits.SEGMENTER, splits.small_objects, 60, recall=0.9),
    "depth": lambda folder: drawn(folder, splits.DEPTH, splits.depths, 40, {"task": "regression"}),
    "tokens": tokens,
    "boxes": lambda folder: Job(
        detectors.detector(folder, "yolo"), {"image": detectors.images(0.5, 0.4, 0.45)}, {"task": "boxes"}
    ),
    "labelled boxes": labelled_boxes,
    "listed boxes": lambda folder: Job(
        detectors.detector(folder, "one list"), {"image": detectors.images(0.5, 0.4, 0.45)}, {"task": "boxes"}
    ),
    "entities": lambda folder: texts(folder, "entities"),
    "answers": lambda folder: texts(folder, "answers"),
}
BY_ROW = ["classification", "placed sites", "probabilities", "regression", "multilabel"]
LABELLED = [*BY_ROW, "segmentation", "masks at a recall", "depth", "tokens", "labelled boxes"]
LISTS = ["listed boxes", "entities", "answers"]


def cases(names=tuple(MAKERS), plain=True):
    """For a fixture `job`: each task without a calibration, and with one where it can have one."""
    return [
        pytest.param(
            (name, calibrated),
            id=f"{name}{', calibrated' * calibrated}",
            marks=[pytest.mark.real] * (name in ("entities", "answers")),
        )
        for name in names
        for calibrated in [False] * plain + [True] * (name in LABELLED)
    ]


def make(case, folder):
    name, calibrated = case
    job = MAKERS[name](folder)
    if calibrated:
        job.calibration = folder / "calibration.json"
        onnxdrop.calibrate(job.model, *job.labelled, seed=7, **job.options, **job.fitting).save(job.calibration)
    return job


def assert_same(found, wanted, place=""):
    """Up to the rounding of float32."""
    if isinstance(wanted, dict):
        assert wanted.keys() == found.keys(), place
        for name, value in wanted.items():
            assert_same(found[name], value, f"{place}/{name}")
    elif isinstance(wanted, list) and (not wanted or isinstance(wanted[0], dict | list | str)):
        assert len(found) == len(wanted), place
        for at, value in enumerate(wanted):
            assert_same(found[at], value, f"{place}/{at}")
    elif isinstance(wanted, str):
        assert found == wanted, place
    else:
        np.testing.assert_allclose(np.array(found, float), np.array(wanted, float), 2e-4, 2e-5, err_msg=place)


def without_keys(rows):
    return [
        {name: value for name, value in row.items() if name not in ("row", "text", "question", "context")}
        for row in rows
    ]
