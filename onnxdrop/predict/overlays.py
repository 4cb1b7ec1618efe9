"""Saving a segmentation's maps, or a detector's boxes, as pictures."""

import math
import re
from pathlib import Path

import numpy as np

from onnxdrop.errors import InputError, OutputError
from onnxdrop.origins import frame_of
from onnxdrop.predict.block import Block
from onnxdrop.writers.overlays import write_boxes, write_classes, write_heat
from onnxdrop.writers.records import is_records

_DOUBTS = ("entropy", "mutual_information")


def write_maps(block: Block, folder: Path, covers: str | None) -> int:
    """Write ROW-NAME.OUTPUT.FIELD.png for each map, or ROW-NAME.objects.png, and return how many.

    Every map of doubt has the same scale, up to the entropy of an even guess, so they can be compared.
    """
    block = block.take(~block.failed())
    if not len(block):
        return 0
    outputs = {output: block.fields(output) for output in block.answers}
    maps = {output: each for output, each in outputs.items() if "confidence" in each and each["entropy"].ndim == 3}
    lists = {
        name: cells for name, cells in block.columns.items() if is_records(cells) and "box" in cells[0].dtype.names
    }
    if not maps and not lists:
        raise InputError(
            "--overlays needs --task boxes, or an output such as [batch, classes, height, width] with --task "
            "segmentation, but the model has none."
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
            frame = frame_of(np.zeros((1, *next(iter(maps.values()))["entropy"].shape[1:])))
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
    return (len(lists) + (1 + len(_DOUBTS)) * len(maps)) * len(block)


def _safe(name: str) -> str:
    return re.sub(r"[^\w-]+", "_", name).encode()[:80].decode(errors="ignore")
