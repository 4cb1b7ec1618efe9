"""Saving a segmentation's maps, a map of values, or a detector's boxes, as pictures."""

import math
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from onnxdrop.errors import InputError, OutputError
from onnxdrop.fits.dense import classes_last, target_axis
from onnxdrop.origins import Frame, frame_of
from onnxdrop.predict.block import Block
from onnxdrop.signature import Array
from onnxdrop.tasks.common.task import VALUES
from onnxdrop.writers.overlays import write_boxes, write_classes, write_heat
from onnxdrop.writers.records import is_records

_DOUBTS = ("entropy", "mutual_information")
_OF_VALUES = ("mean", "std", "predictive_std")


def write_maps(block: Block, folder: Path, covers: str | None) -> int:
    """Write ROW-NAME.OUTPUT.FIELD.png for each map, or ROW-NAME.objects.png, and return how many.

    Every map of doubt has the same scale, up to the entropy of an even guess, so they can be compared. For values, it
    reaches up to their own standard deviation over the map.
    """
    block = block.take(~block.failed())
    if not len(block):
        return 0
    outputs = {output: block.fields(output) for output in block.answers}
    maps = {output: each for output, each in outputs.items() if "confidence" in each and each["entropy"].ndim == 3}
    values = {
        output: planes
        for output, each in outputs.items()
        if block.answers[output].task.calibrator == VALUES and (planes := _planes(each))
    }
    lists = {
        name: cells for name, cells in block.columns.items() if is_records(cells) and "box" in cells[0].dtype.names
    }
    if not (maps or values or lists):
        raise InputError(
            "--overlays needs --task boxes, an output such as [batch, classes, height, width] with --task "
            "segmentation, or a map of up to four values for each pixel, but the model has none."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OutputError(f"cannot create the folder {folder}: {error.strerror}. Choose another.") from error
    for at, row in enumerate(block.columns["row"]):
        name = f"{row}-{_safe(Path(block.columns['id'][at]).stem)}" if "id" in block.columns else row
        if block.frames is not None:
            frame = block.frames[at]
        elif block.picture is not None:
            frame = frame_of(block.picture[at])
        else:
            grids = [*(each["entropy"] for each in maps.values()), *(each["mean"][:, 0] for each in values.values())]
            frame = frame_of(np.zeros((1, *grids[0].shape[1:])))
        picture = frame.picture()
        for listing, cells in lists.items():
            write_boxes(folder / f"{name}.{listing}.png", cells[at], picture)
        for output, fields in maps.items():
            classes = 2 if (axis := block.answers[output].class_axis) is None else fields["probs"].shape[axis]
            covered = frame.of_map(fields["entropy"].shape[1:], covers)
            write_classes(folder / f"{name}.{_safe(output)}.prediction.png", fields["prediction"][at], covered, picture)
            for field in _DOUBTS:
                heat = fields[field][at] / math.log(classes)
                write_heat(folder / f"{name}.{_safe(output)}.{field}.png", heat, covered, picture)
        for output, planes in values.items():
            covered = frame.of_map(planes["mean"].shape[2:], covers)
            _write_values(
                folder, f"{name}.{_safe(output)}", {field: each[at] for field, each in planes.items()}, covered, picture
            )
    of_values = sum(each.shape[1] for planes in values.values() for each in planes.values())
    return (len(lists) + (1 + len(_DOUBTS)) * len(maps) + of_values) * len(block)


def _planes(fields: Mapping[str, Array]) -> dict[str, Array]:
    """What is drawn of a map of values, as [rows, targets, height, width]. It is empty for anything else."""
    axis = target_axis(fields["mean"].shape)
    found = {name: np.moveaxis(classes_last(fields[name], axis), -1, 1) for name in _OF_VALUES if name in fields}
    return found if found["mean"].ndim == 4 and min(found["mean"].shape[2:]) > 1 else {}


def _write_values(folder: Path, stem: str, planes: Mapping[str, Array], frame: Frame, picture: Array) -> None:
    for target, mean in enumerate(planes["mean"]):
        known = mean[np.isfinite(mean)] if np.isfinite(mean).any() else np.zeros(1)
        for field, each in planes.items():
            heat = (mean - known.min()) / (np.ptp(known) or 1) if field == "mean" else each[target] / (known.std() or 1)
            suffix = f".{target}" * (len(each) > 1)
            write_heat(folder / f"{stem}.{field}{suffix}.png", heat, frame, picture)


def _safe(name: str) -> str:
    return re.sub(r"[^\w-]+", "_", name).encode()[:80].decode(errors="ignore")
