"""Sampling a detector. Its outputs have no mean, so each sample is read as boxes, and those are matched."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Final

import numpy as np

from onnxdrop.engine.estimate import Detections, Estimate, rows_first
from onnxdrop.engine.layout import INDEPENDENT, Layout, Place, Surveyor
from onnxdrop.engine.plan import FOLDED, Plan
from onnxdrop.engine.running import Indices, Machine
from onnxdrop.engine.sampling import Progress, Run
from onnxdrop.engine.settings import NO_ROWS, Settings
from onnxdrop.engine.subject import Subject
from onnxdrop.errors import ModelError
from onnxdrop.origins import frame_of, image_inputs
from onnxdrop.signature import Array, InputSpec, row_axes, take_rows
from onnxdrop.tasks.boxes import EXPECTED, Boxes, Detected, gather, partners
from onnxdrop.tasks.detectors import CENTRES, Detector, Hints
from onnxdrop.tasks.findings import misfit

_WAITING_BYTES: Final = 1 << 23


class ImageSurveyor(Surveyor):
    """A detector's row is an image, and each runs by itself. So nothing about its lists needs a trial."""

    def layout(self, plan: Plan, feeds: Mapping[str, Array], cache: bool = True) -> Layout:
        axes, places = row_axes(self.inputs), dict.fromkeys(plan.results, Place(0, ()))
        return Layout(axes, places, INDEPENDENT if axes else NO_ROWS, "each image runs by itself", plan.group)

    def _find_rows(self, specs: list[InputSpec]) -> tuple[InputSpec, ...]:
        image = next(iter(image_inputs(specs)), None)
        if image is None:
            outputs = ", ".join(map(repr, self._tasks))
            takes = ", ".join(f"{spec.name!r} ({spec.describe()})" for spec in specs)
            raise ModelError(
                f"the task boxes expects an image as input, and as outputs {EXPECTED}. The model takes {takes}, and "
                f"returns {outputs}. Choose another --task."
            )
        if len(image.shape or range(4)) == 3:
            return tuple(specs)
        batch = (image.shape or (None,))[0]

        def has_rows(spec: InputSpec) -> bool:
            return spec is image or bool(
                spec.shape and not spec.optional and spec.shape[0] in (batch, str(spec.shape[0]))
            )

        return tuple(replace(spec, row_axis=0) if has_rows(spec) else spec for spec in specs)


class DetectorRun(Run):
    """How the outputs were read is added to `notices`."""

    def __init__(
        self,
        subject: Subject,
        notices: dict[str, None],
        machine: Machine,
        settings: Settings,
        specs: Sequence[InputSpec],
        feeds: dict[str, Array],
        ids: Indices,
    ) -> None:
        super().__init__(machine, settings, specs, feeds, ids)
        form = settings.box_format or (CENTRES if subject.keeps_centres else None)
        self._hints, self._notices = Hints(subject.suppresses, form, settings.min_score, settings.classes), notices

    def plain(self) -> dict[str, Array]:
        """The outputs of one image after another, joined on their first axis."""
        passes = [next(self._passes(row, range(1), False)) for row in range(len(self._ids))]
        if any(len({each[name].shape[1:] for each in passes}) > 1 for name in passes[0]):
            raise ModelError("the detector's outputs differ in shape from image to image. Give one image at a time.")
        return (
            passes[0]
            if len(passes) == 1
            else {n: np.concatenate([np.atleast_1d(p[n]) for p in passes]) for n in passes[0]}
        )

    def estimates(self, keep: bool = False, progress: Progress = float) -> dict[str, Estimate]:
        if keep:
            raise ModelError("the task boxes keeps no samples, since each has boxes of its own. Leave that option out.")
        return self._objects(range(self._settings.samples), True, progress)

    def unsampled(self) -> dict[str, Estimate]:
        return self._objects(range(1), False, float)

    def _objects(self, samples: range, active: bool, progress: Progress) -> dict[str, Estimate]:
        image = image_inputs(self._specs)[0]
        if (given := np.asarray(self._feeds[image.name])).ndim not in (3, 4):
            raise misfit(Boxes.name, "an image as input", {image.name: given})
        size, rows = frame_of(given if given.ndim == 3 else given[0]).size, []
        for row in range(len(self._ids)):
            detector = Detector(self._hints, size)
            # Each run of the model empties the caches. So passes are read several at a time, and matched at the end.
            found, waiting = list[Detected](), list[dict[str, Array]]()
            for outputs in self._passes(row, samples, active):
                waiting.append(outputs)
                if len(waiting) * sum(each.nbytes for each in outputs.values()) > _WAITING_BYTES:
                    found, waiting = [*found, *map(detector.read, waiting)], []
            rows.append(gather([*found, *map(detector.read, waiting)]))
            self._notices |= detector.told
            progress(1.0)
        fields: dict[str, Any] = {name: _padded([each[name] for each in rows]) for name in rows[0]}
        fields["probs"][fields["share"] > 0] = np.nan_to_num(fields["probs"][fields["share"] > 0])
        used = np.full(len(rows), len(samples) * active, np.int64)
        return {str(Boxes.listing): Detections(task=Boxes.name, row_axis=0, class_axis=2, samples_used=used, **fields)}

    def _passes(self, row: int, samples: range, active: bool) -> Iterator[dict[str, Array]]:
        """Each sample's outputs, as for a batch of one image."""
        plan, rows = self._program.plan, np.full(self._layout.group or 1, row)
        feeds = self._feeds if len(rows) == len(self._ids) == 1 else take_rows(self._feeds, self._specs, rows)
        shared = self._machine.share(feeds, self._ids[rows])
        for part in self._machine.parts(samples):
            drawn = self._machine.draw(shared, part, active)
            if plan.kind == FOLDED:
                axes = {name: held.axis if (held := plan.rows[plan.results[name]]) else 0 for name in drawn}
                drawn = {
                    name: np.moveaxis(values, axes[name], 0) if axes[name] else values for name, values in drawn.items()
                }
            elif len(rows) == 1:
                yield drawn
                continue
            elif any(values.shape[:1] != rows.shape for values in drawn.values()) or all(
                values.ndim < 3 for values in drawn.values()
            ):
                raise ModelError(
                    f"the detector takes exactly {len(rows)} images, and lists their boxes together. Export it for one "
                    "image, or for any number."
                )
            yield from ({name: values[at : at + 1] for name, values in drawn.items()} for at in range(len(part)))


def beside(found: Estimate, wanted: Estimate) -> dict[str, Array]:
    """The fields of `found`, rows first, for the rows and the objects of `wanted`. They are NaN for one it lacks."""
    ours = rows_first(wanted)
    fields = {name: values[: len(ours["mean"])] for name, values in rows_first(found).items()}
    if not isinstance(wanted, Detections):
        return fields
    aligned = {}
    for name, values in fields.items():
        aligned[name] = np.full((*wanted.share.shape, *values.shape[2:]), np.nan) if values.ndim > 1 else values
    for row in range(len(wanted.share)):
        at = partners(
            *(Detected(each["mean"][row], each["probs"][row] * each["share"][row, :, None]) for each in (ours, fields))
        )
        for name in (name for name, values in fields.items() if values.ndim > 1):
            aligned[name][row, at >= 0] = fields[name][row, at[at >= 0]]
    return aligned


def _padded(rows: list[Array]) -> Array:
    stacked = np.full((len(rows), *np.max([each.shape for each in rows], axis=0)), np.nan)
    for row, values in zip(stacked, rows, strict=True):
        row[tuple(map(slice, values.shape))] = values
    return stacked
