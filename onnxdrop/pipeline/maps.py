"""Saving a segmentation's uncertainty maps as pictures."""

import math
import re
from pathlib import Path

from onnxdrop.errors import InputError, OutputError
from onnxdrop.pipeline.answers import Block
from onnxdrop.signature import Array
from onnxdrop.writers.overlays import write_overlay


def write_maps(block: Block, folder: Path) -> int:
    """Write ROW-NAME.OUTPUT.FIELD.png for each map, and return how many.

    Every picture has the same scale, up to the entropy of an even guess, so they can be compared.
    """
    outputs = {output: block.fields(output) for output in block.answers}
    answers = {output: each for output, each in outputs.items() if "confidence" in each and each["entropy"].ndim == 3}
    if not answers:
        raise InputError(
            "--overlays needs an output such as [batch, classes, height, width], with --task segmentation, "
            "but the model has none."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OutputError(f"cannot create the folder {folder}: {error.strerror}. Choose another.") from error
    block = block.take(~block.failed())
    for at, row in enumerate(block.columns["row"]):
        name = f"-{_safe(Path(block.columns['id'][at]).stem)}" if "id" in block.columns else ""
        picture = None if block.picture is None else _grey(block.picture[at])
        for output, fields in answers.items():
            classes = 2 if (axis := block.answers[output].class_axis) is None else fields["probs"].shape[axis]
            for field in ("entropy", "mutual_information"):
                heat = fields[field][at] / math.log(classes)
                write_overlay(folder / f"{row}{name}.{_safe(output)}.{field}.png", heat, picture)
    return 2 * len(answers) * len(block)


def _grey(image: Array) -> Array:
    channels_last = image.shape[2] <= 4 < image.shape[0]
    grey: Array = image.mean(axis=2 if channels_last else 0)
    return grey


def _safe(name: str) -> str:
    return re.sub(r"[^\w-]+", "_", name).encode()[:80].decode(errors="ignore")
