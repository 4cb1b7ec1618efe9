"""Saving a segmentation's maps, a map of values, or a detector's boxes, as pictures."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Final, NamedTuple

import numpy as np

from onnxdrop.errors import InputError, OutputError
from onnxdrop.fits.dense import classes_last, target_axis
from onnxdrop.origins import Frame, frame_of
from onnxdrop.predict.block import Block
from onnxdrop.predict.fields import Answer, Fields
from onnxdrop.signature import Array
from onnxdrop.tasks.common.task import CLASSES, VALUES
from onnxdrop.writers.overlays import write_abstentions, write_boxes, write_classes, write_heat
from onnxdrop.writers.records import is_records

_DOUBTS: Final = {"entropy": "entropy, in nats", "mutual_information": "mutual information, in nats"}
_OF_VALUES: Final = ("mean", "std", "predictive_std")


class _Drawing(NamedTuple):
    """One picture of a map of this `shape`. `write` takes its path, then `frame` and `picture` by name."""

    field: str
    shape: tuple[int, ...]
    write: Callable[..., None]
    suffix: str = ""


def write_maps(block: Block, folder: Path, covers: str | None, wanted: Fields) -> int:
    """Write ROW-NAME.OUTPUT.FIELD.png for each map that is wanted, or ROW-NAME.objects.png, and return how many."""
    lists = {name: v for name, v in block.columns.items() if is_records(v) and "box" in v[0].dtype.names}
    count = 0
    for at in np.flatnonzero(~block.failed()):
        drawings = {
            f"{_safe(output)}.{each.field}{each.suffix}": each
            for output, answer in block.answers.items()
            for each in _drawings(answer, {name: v[at] for name, v in block.fields(output).items()})
            if wanted.shows(output, each.field)
        }
        if not (drawings or lists):
            raise InputError(
                "--overlays needs --task boxes, an output such as [batch, classes, height, width] with --task "
                "segmentation, or a map of up to four values for each pixel, but the model has none."
                if wanted.wanted is None
                else f"--overlays draws boxes, and of maps prediction, {', '.join((*_DOUBTS, *_OF_VALUES))} and "
                "abstain, but the results have none of them. Add one to --fields."
            )
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise OutputError(f"cannot create the folder {folder}: {error.strerror}. Choose another.") from error
        row = block.columns["row"][at]
        stem = f"{row}-{_safe(Path(block.columns['id'][at]).stem)}" if "id" in block.columns else row
        if block.frames is not None:
            frame: Frame = block.frames[at]
        else:
            blank = (np.zeros((1, *each.shape)) for each in drawings.values())
            frame = frame_of(next(blank) if block.picture is None else block.picture[at])
        picture = frame.picture()
        for listing, cells in lists.items():
            write_boxes(folder / f"{stem}.{listing}.png", cells[at], picture)
        for name, each in drawings.items():
            each.write(folder / f"{stem}.{name}.png", frame=frame.of_map(each.shape, covers), picture=picture)
        count += len(lists) + len(drawings)
    return count


def _drawings(answer: Answer, fields: Mapping[str, Array]) -> Iterator[_Drawing]:
    """For one row's fields."""
    if answer.task.calibrator == CLASSES:
        yield from _of_classes(answer, {name: values for name, values in fields.items() if np.ndim(values) == 2})
    elif answer.task.calibrator == VALUES and "mean" in fields:
        yield from _of_values(fields)
    if "abstain" in fields and fields["abstain"].ndim == 2:
        yield _Drawing("abstain", fields["abstain"].shape, partial(write_abstentions, abstain=fields["abstain"]))


def _of_classes(answer: Answer, maps: Mapping[str, Array]) -> Iterator[_Drawing]:
    """Every map of doubt has the same scale, up to the entropy of an even guess, so they can be compared."""
    if "prediction" in maps:
        write = partial(write_classes, classes=maps["prediction"], names=answer.task.class_names)
        yield _Drawing("prediction", maps["prediction"].shape, write)
    span = 0, math.log(2 if answer.class_axis is None else answer.shape[answer.class_axis - 1])
    for field in filter(maps.__contains__, _DOUBTS):
        yield _Drawing(field, maps[field].shape, partial(write_heat, heat=maps[field], span=span, title=_DOUBTS[field]))


def _of_values(fields: Mapping[str, Array]) -> Iterator[_Drawing]:
    """The scale of a spread reaches up to the values' own standard deviation over the map."""
    axis = target_axis(fields["mean"][None].shape)
    planes = {
        name: np.moveaxis(classes_last(fields[name][None], axis)[0], -1, 0) for name in _OF_VALUES if name in fields
    }
    if planes["mean"].ndim != 3 or min(planes["mean"].shape[1:]) < 2:
        return
    for target, mean in enumerate(planes["mean"]):
        known = mean[np.isfinite(mean)] if np.isfinite(mean).any() else np.zeros(1)
        for field, each in planes.items():
            span = (known.min(), known.max()) if field == "mean" else (0, known.std() or 1)
            write = partial(write_heat, heat=each[target], span=span, title=field.replace("_", " "))
            yield _Drawing(field, mean.shape, write, f".{target}" * (len(each) > 1))


def _safe(name: str) -> str:
    return re.sub(r"[^\w-]+", "_", name).encode()[:80].decode(errors="ignore")
