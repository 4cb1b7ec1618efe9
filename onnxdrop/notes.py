"""What a reader knows of a row beyond the model's inputs, so that results can be given in the user's terms."""

from dataclasses import dataclass
from pathlib import Path

from onnxdrop.signature import Array


@dataclass(frozen=True)
class Frame:
    """An image of `size`, height first, was `resized`, and the model saw `box` of that: left, top, right, bottom."""

    path: Path
    size: tuple[int, int]
    resized: tuple[int, int]
    box: tuple[int, int, int, int]


@dataclass(frozen=True)
class Passage:
    """A text, or a pair. `real` is false for the padding among its tokens."""

    parts: tuple[str, ...]
    real: Array
