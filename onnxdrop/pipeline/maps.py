"""Saving a segmentation's uncertainty maps as pictures."""

import math
import re
from pathlib import Path

from onnxdrop.data.writers.overlays import write_overlay
from onnxdrop.errors import InputError, OutputError
from onnxdrop.pipeline.stream import Block
from onnxdrop.signature import Array


def write_maps(block: Block, folder: Path) -> int:
    """Write ROW-NAME.OUTPUT.FIELD.png for each map, and return how many.

    Every picture has the same scale, up to the entropy of an even guess, so they can be compared.
    """
    answers = {
        output: answer
        for output, answer in block.answers.items()
        if "confidence" in answer.fields and answer.fields["entropy"].ndim == 3
    }
    if not answers:
        raise InputError(
            "--overlays needs an output such as [batch, classes, height, width], with --task segmentation, "
            "but the model has none."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OutputError(f"cannot create the folder {folder}: {error.strerror}. Choose another.") from error
    for at, row in enumerate(block.keys["row"]):
        name = f"-{_safe(Path(block.keys['id'][at]).stem)}" if "id" in block.keys else ""
        picture = None if block.picture is None else _grey(block.picture[at])
        for output, answer in answers.items():
            classes = 2 if answer.class_axis is None else answer.fields["probs"].shape[answer.class_axis]
            for field in ("entropy", "mutual_information"):
                heat = answer.fields[field][at] / math.log(classes)
                write_overlay(folder / f"{row}{name}.{_safe(output)}.{field}.png", heat, picture)
    return 2 * len(answers) * len(block)


def _grey(image: Array) -> Array:
    channels_last = image.shape[2] <= 4 < image.shape[0]
    grey: Array = image.mean(axis=2 if channels_last else 0)
    return grey


def _safe(name: str) -> str:
    return re.sub(r"[^\w-]+", "_", name).encode()[:80].decode(errors="ignore")
