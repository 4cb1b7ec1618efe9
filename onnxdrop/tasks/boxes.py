"""The objects in an image. A detector's outputs have no mean, so each sample is read as boxes, which are matched."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Final, Self

import numpy as np

from onnxdrop.batch import Batch
from onnxdrop.cells import objects
from onnxdrop.errors import InputError, ModelError, OptionError
from onnxdrop.graph import flow
from onnxdrop.graph.detectors import NMS, keeps_centres
from onnxdrop.notices import Notices
from onnxdrop.origins import Frame, frame_of, image_inputs, implied_sizes
from onnxdrop.signature import Array, InputSpec
from onnxdrop.tasks.common.damage import CLEAR, Evidence, lost
from onnxdrop.tasks.common.estimate import Estimate, Floats, rows_first
from onnxdrop.tasks.common.findings import RowList, as_records, misfit
from onnxdrop.tasks.common.task import Passes, Sample, Task
from onnxdrop.tasks.detection.detector import BOX_FORMATS, CENTRES, EXPECTED, NAME, Detector, Hints, majority
from onnxdrop.tasks.detection.matching import Detected, gather, partners

_WAITING_BYTES: Final = 1 << 23


@dataclass(frozen=True, kw_only=True)
class Detections(Estimate):
    """A detector's objects, each shaped [rows, objects, ...] with the likeliest first, and padded with NaN.

    `mean` is the box, as x1, y1, x2, y2 in the pixels of the model's input, and `std` the spread of each. Those and
    `probs` are over the samples that found the object, and `share` is the share of the samples that did.
    """

    share: Floats


@dataclass(frozen=True)
class Boxes(Task):
    """
    Attributes:
        suppresses: the graph holds a NonMaxSuppression. `graph_format` is that of the boxes which it leaves, if known.
        verdicts: how the outputs are read where only their values tell, for all images alike.
    """

    name, listing, is_reduced = NAME, "objects", False
    shown, fewest_surveyed = 10, 8
    config_beside = "preprocessor"

    min_score: float | None = None
    box_format: str | None = None
    suppresses: bool = False
    graph_format: str | None = None
    verdicts: Mapping[str, bool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.box_format not in (None, *BOX_FORMATS):
            raise OptionError(f"box_format must be one of {', '.join(BOX_FORMATS)}, but is {self.box_format!r}.")

    @classmethod
    def suits(cls, nodes: flow.Nodes) -> bool:
        has_boxes = any("box" in name.lower() for node in nodes for name in node.output)
        return has_boxes or any(flow.is_standard(node, NMS) for node in flow.nested(nodes))

    @classmethod
    def pick(cls, outputs: Sequence[InputSpec]) -> list[str]:
        """Feature maps and masks have four axes. What the others hold shows only in a run."""
        lists = [each for each in outputs if len(each.shape or ()) < 4 or (each.shape or ())[1] == 1]
        if not any(each.shape is None or len(each.shape) > 1 for each in lists):
            raise misfit(cls.name, EXPECTED, outputs)
        return [each.name for each in lists]

    @classmethod
    def for_graph(cls, nodes: flow.Nodes, outputs: Sequence[str]) -> Self:
        return cls(suppresses=cls.suits(nodes), graph_format=CENTRES if keeps_centres(nodes, outputs) else None)

    def decided(self, plain_passes: Iterable[Passes]) -> Self:
        readers = []
        for image, passes in plain_passes:
            readers.append(Detector(self._hints(None), _size(image)))
            readers[-1].read(next(passes))
        return replace(self, verdicts={**majority(readers), **self.verdicts})

    def row_input(self, specs: Sequence[InputSpec], outputs: Sequence[str]) -> InputSpec:
        for image in image_inputs(specs):
            return image
        takes = ", ".join(f"{spec.name!r} ({spec.describe()})" for spec in specs)
        raise ModelError(
            f"the task {self.name} expects an image as input, and as outputs {EXPECTED}. The model takes {takes}, and "
            f"returns {', '.join(map(repr, outputs))}. Choose another --task."
        )

    def gather(self, rows: Iterable[Passes], samples: int, notices: Notices) -> dict[str, Estimate]:
        images = []
        for image, passes in rows:
            reader = Detector(self._hints(self.verdicts), _size(image))
            images.append(gather(_read(reader, passes)))
            notices.merge(reader.notices)
        fields: dict[str, Any] = {name: _padded([each[name] for each in images]) for name in images[0]}
        fields["probs"][fields["share"] > 0] = np.nan_to_num(fields["probs"][fields["share"] > 0])
        used = np.full(len(images), samples, np.int64)
        return {str(self.listing): Detections(task=self.name, row_axis=0, class_axis=2, samples_used=used, **fields)}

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

    def compare(self, plain: Estimate, sampled: Estimate, token_mask: Array | None) -> list[Evidence]:
        before, after = rows_first(plain)["probs"], self.aligned(sampled, plain)
        best, sure = before.argmax(-1), before.max(-1)
        kept = (after["probs"].argmax(-1) == best) & (after["probs"].max(-1) * after["share"] >= sure / 2)
        return [Evidence(_lost_objects, np.stack([best, sure, kept], -1))]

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

    def _hints(self, verdicts: Mapping[str, bool] | None) -> Hints:
        classes = len(self.class_names) if self.class_names else None
        return Hints(self.suppresses, self.box_format or self.graph_format, self.min_score, classes, verdicts)

    def _objects(self, image: Mapping[str, Array], frame: Frame | None) -> RowList:
        """From one image's statistics, which may end in padding."""
        fields = {name: values[image["share"] > 0] for name, values in image.items() if values.ndim}
        decided, names = self.decode(fields, None), self.class_names
        records = as_records(
            box=frame.objects(fields["mean"]) if frame else fields["mean"],
            box_std=fields["std"] * (frame.scale if frame else 1),
            prediction=decided["prediction"],
            **{"label": objects([names[at] for at in decided["prediction"]])} if names else {},
            confidence=decided["confidence"],
            **{name: fields[name] for name in ("share", "mutual_information", "probs")},
        )
        of_row = {name: fields[name].max(initial=0) for name in ("entropy", "mutual_information")}
        return RowList(records, of_row | {"samples_used": image["samples_used"]})


TASK = Boxes


def _size(image: Array) -> tuple[int, int]:
    if image.ndim not in (3, 4):
        raise misfit(NAME, "an image as input", {"its input": image})
    return frame_of(image if image.ndim == 3 else image[0]).size


def _read(reader: Detector, passes: Iterator[dict[str, Array]]) -> list[Detected]:
    """Each run of the model empties the caches. So passes are read several at a time, and matched at the end."""
    found: list[Detected] = []
    waiting: list[dict[str, Array]] = []
    for outputs in passes:
        waiting.append(outputs)
        if len(waiting) * sum(each.nbytes for each in outputs.values()) > _WAITING_BYTES:
            found += map(reader.read, waiting)
            waiting = []
    return [*found, *map(reader.read, waiting)]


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
