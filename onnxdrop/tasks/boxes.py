"""The objects in an image.

Where a head's candidates keep their places, the reducer takes the statistics of each, and their means are suppressed
once. Where the graph sorts them, each sample is read as boxes, which are matched.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Final, Self

import numpy as np
from onnx import TensorProto

from onnxdrop.batch import Batch
from onnxdrop.cells import objects
from onnxdrop.errors import InputError, ModelError, OptionError
from onnxdrop.graph import flow
from onnxdrop.graph.detectors import NMS, DetectorFacts, keeps_centres
from onnxdrop.graph.endings import PROBABILITIES
from onnxdrop.notices import Notices
from onnxdrop.origins import Frame, image_inputs, implied_sizes, size_of_image
from onnxdrop.signature import Array, InputSpec
from onnxdrop.tasks.common.damage import CLEAR, Evidence, lost
from onnxdrop.tasks.common.estimate import Estimate, rows_first
from onnxdrop.tasks.common.findings import RowList, as_records, misfit
from onnxdrop.tasks.common.task import OBJECTS, Passes, Sample, Scoring, Study, Task, TilePart, Written
from onnxdrop.tasks.detection import decoding, lists, tiles
from onnxdrop.tasks.detection.detections import Detections, by_row
from onnxdrop.tasks.detection.formats import BOX_FORMATS, CENTRES, Geometry
from onnxdrop.tasks.detection.heads import Head, find_head
from onnxdrop.tasks.detection.hints import (
    EXPECTED,
    FAINT_SCORE,
    NAME,
    ROTATED,
    USUAL_SCORE,
    Hints,
    NeedsNamesError,
    Size,
)
from onnxdrop.tasks.detection.matching import Detected, gather, partners
from onnxdrop.tasks.multilabel import Multilabel
from onnxdrop.tasks.regression import Regression

_WAITING_BYTES: Final = 1 << 23
# The fields of an object, and those of which a row has its highest.
_RECORD: Final = (
    "box",
    "box_std",
    "margin",
    "prediction",
    "label",
    "confidence",
    "share",
    "mutual_information",
    "probs",
    "score",
)
_OF_ROW: Final = ("entropy", "mutual_information")


@dataclass(frozen=True)
class Boxes(Task):
    """
    Attributes:
        head: how its candidates are read, unless the model lists its detections. `geometry` is that of such a list.
        is_sorted: a place of the outputs can hold another candidate in each sample.
        is_stated: the model says what it is, so that its reading needs no notice.
        keeps_faint: objects under the least score are listed too, for a calibration to judge.
        refusal: why it cannot run without class names, which a later call on the same sampler may bring.
    """

    name, listing, is_reduced = NAME, OBJECTS, False
    shown, fewest_surveyed = 10, 8
    config_beside, calibrator = "preprocessor", OBJECTS

    min_score: float | None = None
    box_format: str | None = None
    hints: Hints = field(default_factory=Hints)
    head: Head | None = None
    geometry: Geometry | None = None
    is_sorted: bool = True
    is_stated: bool = False
    keeps_faint: bool = False
    refusal: str | None = None

    def __post_init__(self) -> None:
        if self.box_format not in (None, *BOX_FORMATS):
            raise OptionError(f"box_format must be one of {', '.join(BOX_FORMATS)}, but is {self.box_format!r}.")

    @classmethod
    def suits(cls, nodes: flow.Nodes) -> bool:
        return _suppresses(nodes) or any("box" in name.lower() for node in nodes for name in node.output)

    @classmethod
    def pick(cls, outputs: Sequence[InputSpec]) -> list[str]:
        """Feature maps and masks have four axes. What the others hold shows only in a run."""
        tables = [each for each in outputs if len(each.shape or ()) < 4 or (each.shape or ())[1] == 1]
        if not any(each.shape is None or len(each.shape) > 1 for each in tables):
            raise misfit(cls.name, EXPECTED, outputs)
        return [each.name for each in tables]

    @classmethod
    def for_graph(cls, study: Study, notices: Notices) -> Self:
        task, facts = cls(**study.options), study.detector or DetectorFacts()
        if facts.is_rotated:
            raise ModelError(ROTATED)
        image = task.row_input(study.inputs, study.outputs)
        hints = Hints(
            suppresses=_suppresses(study.nodes),
            is_list=facts.is_list,
            has_boxes=facts.family is not None,
            box_format=task.box_format or (CENTRES if keeps_centres(study.nodes, study.outputs) else facts.box_format),
            min_score=task.min_score,
            classes=study.classes,
            overlap=facts.overlap,
        )
        tried = None if hints.suppresses or hints.is_list else study.trial(image)
        try:
            head = tried and find_head(tried[1], tried[0], hints)
        except NeedsNamesError as error:
            return replace(task, hints=hints, refusal=str(error))
        is_stated = study.detector is not None
        task = replace(task, hints=hints, head=head, is_stated=is_stated, keeps_faint=study.is_calibrated)
        if head and not is_stated:
            notices.add("detector", f"{head.describe()}, from a score of {task.least:g} (--min-score).")
        return replace(task, is_sorted=study.is_sorted or not head)

    @property
    def least(self) -> float:
        """The score from which an object counts as found."""
        return self.hints.least(self.head.least) if self.head else lists.least_score(self.hints)

    def write_sampled(self, tape: flow.Tape, rows: str) -> dict[str, Task]:
        if self.head is None:
            return {}
        decoding.write_candidates(tape, self.head, rows, self.least)
        if self.is_sorted:
            return dict.fromkeys((decoding.BOXES, decoding.SCORES), self)
        return {decoding.BOXES: Regression(), decoding.SCORES: Multilabel(PROBABILITIES)}

    def write_list(self, tape: flow.Tape, fields: Mapping[str, Mapping[str, str]], sides: str) -> dict[str, str]:
        assert self.head is not None
        boxes, scores = fields[decoding.BOXES], fields[decoding.SCORES]
        return decoding.write_objects(tape, boxes, scores, sides, self.head, self._least_listed)

    def write_records(self, tape: flow.Tape, found: Mapping[str, str], frame: str | None) -> Written:
        assert self.head is not None
        found = decoding.write_in_photo(tape, found, frame) if frame else found
        found = {**found, "box": found["mean"], "box_std": found["std"], "confidence": found["score"]}
        shapes = dict.fromkeys(("box", "box_std", "margin"), (4,)) | {"probs": (len(self.head.classes),)}
        fields: dict[str, tuple[str, int, tuple[int, ...]]] = {
            name: (found[name], TensorProto.INT64 if name == "prediction" else TensorProto.FLOAT, shapes.get(name, ()))
            for name in _RECORD
            if name in found
        }
        if self.class_names:
            names = tape.constant(np.array(self.class_names, object), object)
            fields["label"] = tape.op("Gather", names, found["prediction"]), TensorProto.STRING, ()
        return Written(found["row"], fields, {name: found[name] for name in _OF_ROW})

    def listed(self, found: Mapping[str, Array], samples_used: Array) -> Detections:
        std, drawn = found["std"], np.maximum(samples_used, 1)[found["row"], None]
        fields = {name: found[name] for name in ("mean", "std", "probs", "share", "entropy", "mutual_information")}
        fields |= {"variance": std**2, "stderr": std / np.sqrt(drawn), "score": found["score"]}
        return self._detections(by_row(fields, found["row"], len(samples_used)), samples_used)

    def decided(self, plain_passes: Iterable[Passes]) -> Self:
        if self.refusal:
            raise ModelError(self.refusal)
        if self.head or self.geometry:
            return self
        images = ((lists.read_lines(next(passes), self.hints), _size(image)) for image, passes in plain_passes)
        return replace(self, geometry=lists.geometry_of(images, self.hints))

    def row_input(self, specs: Sequence[InputSpec], outputs: Sequence[str]) -> InputSpec:
        for image in image_inputs(specs):
            return image
        takes = ", ".join(f"{spec.name!r} ({spec.describe()})" for spec in specs)
        raise ModelError(
            f"the task {self.name} expects an image as input, and as outputs {EXPECTED}. The model takes {takes}, and "
            f"returns {', '.join(map(repr, outputs))}. Choose another --task."
        )

    def gather(self, rows: Iterable[Passes], samples: int, notices: Notices) -> dict[str, Estimate]:
        images = [gather(self._detected(passes, _size(image), notices)) for image, passes in rows]
        fields: dict[str, Any] = {name: _padded([each[name] for each in images]) for name in images[0]}
        fields["probs"][fields["share"] > 0] = np.nan_to_num(fields["probs"][fields["share"] > 0])
        return {str(self.listing): self._detections(fields, np.full(len(images), samples, np.int64))}

    def aligned(self, found: Estimate, wanted: Estimate) -> dict[str, Array]:
        """The fields are NaN for an object that `found` lacks."""
        ours, theirs = rows_first(wanted), rows_first(found)
        by_object = [name for name, values in theirs.items() if values.ndim > 1]
        aligned = theirs | {
            name: np.full((*ours["share"].shape, *theirs[name].shape[2:]), np.nan) for name in by_object
        }
        for row in range(len(ours["share"])):
            sides = (
                Detected(each["mean"][row], each["probs"][row] * each["share"][row, :, None]) for each in (ours, theirs)
            )
            at = partners(*sides)
            for name in by_object:
                aligned[name][row, at >= 0] = theirs[name][row, at[at >= 0]]
        return aligned

    def joined(self, parts: Sequence[TilePart], size: Size) -> Detections:
        fields = {name: values[None] for name, values in tiles.joined(parts, size, self.least).items()}
        return self._detections(fields, parts[0].estimate.samples_used)

    def compare(self, plain: Estimate, sampled: Estimate, token_mask: Array | None) -> list[Evidence]:
        before, after = rows_first(plain)["probs"], self.aligned(sampled, plain)
        best, sure = before.argmax(-1), before.max(-1)
        kept = (after["probs"].argmax(-1) == best) & (after["score"] >= sure / 2)
        return [Evidence(_lost_objects, np.stack([best, sure, kept], -1))]

    def scoring(self) -> Scoring:
        return Scoring(
            faint=replace(self, keeps_faint=True),
            # A graph's own least score holds for each sample, and so lets through what only one of them finds.
            least=self.hints.least(self.least or USUAL_SCORE),
            least_listed=0 if self.is_sorted else self.least,
            classes=len(self.head.classes) if self.head else self.hints.classes,
            decided={"box_format": self.geometry.box_format} if self.geometry else {},
        )

    def decode(self, fields: Mapping[str, Array], axis: int | None) -> dict[str, Array]:
        probs = fields["probs"]
        return {"prediction": np.where(np.isnan(probs[..., 0]), -1, probs.argmax(-1)), "confidence": probs.max(-1)}

    def answer(self, batch: Batch, specs: Sequence[InputSpec], sample: Sample) -> list[RowList]:
        frames: list[Any] = [None] * len(batch.rows) if batch.origins is None else list(batch.origins)
        for name, size in implied_sizes(frames[0].given).items() if frames[0] else ():
            if (np.asarray(batch.inputs.get(name, size)) != size).any():
                raise InputError(f"boxes are scaled to each image already, so leave out {name}: it is filled in.")
        (estimate,) = sample(batch.inputs, batch.rows, False).values()
        fields = rows_first(estimate)
        return [self._objects({name: v[at] for name, v in fields.items()}, frame) for at, frame in enumerate(frames)]

    @property
    def _least_listed(self) -> float:
        # Among boxes that are matched, faint ones would take the partners of clear ones.
        return min(self.least, FAINT_SCORE) if self.keeps_faint and not self.is_sorted else self.least

    def _detections(self, fields: Mapping[str, Any], samples_used: Array) -> Detections:
        return Detections(task=self.name, row_axis=0, class_axis=2, samples_used=samples_used, **fields)

    def _detected(self, passes: Iterator[dict[str, Array]], size: Size, notices: Notices) -> list[Detected]:
        """What each pass of one image finds."""
        if self.head:
            return [Detected(each["mean"], each["probs"]) for each in passes]
        read = _read(passes, self.hints)
        # The surveyed images may have been empty.
        if (geometry := self.geometry or lists.geometry_of(((lines, size) for lines in read), self.hints)) is None:
            return [Detected(np.zeros((0, 4)), lines.scores[:0]) for lines in read]
        if not (self.hints.has_boxes and self.hints.box_format):
            lists.check_geometry(read, size, geometry)
        if not self.is_stated:
            notices.add(
                "detector",
                f"{read[0].name} is read as a list of detections, as {geometry.describe()} (--box-format), from a "
                f"score of {self.least:g} (--min-score).",
            )
        return [lists.detected(lines, size, geometry, self.hints) for lines in read]

    def _objects(self, image: Mapping[str, Array], frame: Frame | None) -> RowList:
        """From one image's statistics, which may end in padding."""
        boxes = frame.objects(image["mean"]) if frame else image["mean"]
        is_listed, scale = (boxes[:, 2:] > boxes[:, :2]).all(axis=1), frame.scale if frame else 1
        fields = {name: values[is_listed] for name, values in image.items() if values.ndim}
        fields |= self.decode(fields, None) | {"box": boxes[is_listed], "box_std": fields["std"] * scale}
        if "margin" in fields:
            fields["margin"] *= scale
        if self.class_names:
            fields["label"] = objects([self.class_names[at] for at in fields["prediction"]])
        records = as_records(**{name: fields[name] for name in _RECORD if name in fields})
        of_row = {name: fields[name].max(initial=0) for name in _OF_ROW}
        return RowList(records, of_row | {"samples_used": image["samples_used"]})


TASK = Boxes


def _suppresses(nodes: flow.Nodes) -> bool:
    return any(flow.is_standard(node, NMS) for node in flow.nested(nodes))


def _size(image: Array) -> Size:
    if image.ndim not in (3, 4):
        raise misfit(NAME, "an image as input", {"its input": image})
    return size_of_image(image)


def _read(passes: Iterator[dict[str, Array]], hints: Hints) -> list[lists.Lines]:
    """Each run of the model empties the caches. So passes are read several at a time, and matched at the end."""
    found: list[lists.Lines] = []
    waiting: list[dict[str, Array]] = []
    for outputs in passes:
        waiting.append(outputs)
        if len(waiting) * sum(each.nbytes for each in outputs.values()) > _WAITING_BYTES:
            found += (lists.read_lines(each, hints) for each in waiting)
            waiting = []
    return [*found, *(lists.read_lines(each, hints) for each in waiting)]


def _lost_objects(table: Array) -> str | None:
    """A detector is seldom certain, so it is enough that none of its clear objects is left."""
    clear = table[table[:, 1] >= CLEAR]
    clear[:, 1] = 1
    return lost(clear, "clear objects")


def _padded(rows: list[Array]) -> Array:
    stacked = np.full((len(rows), *np.max([each.shape for each in rows], axis=0)), np.nan)
    for row, values in zip(stacked, rows, strict=True):
        row[tuple(map(slice, values.shape))] = values
    return stacked
