"""What is known of a detector before its outputs are read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

from onnxdrop.errors import InputError, ModelError
from onnxdrop.signature import Array
from onnxdrop.tasks.common.findings import misfit

NAME: Final = "boxes"
EXPECTED: Final = (
    "boxes [batch, count, 4] with scores or logits, a list [count, 6] of boxes, scores and classes, or YOLO's raw head "
    "[batch, 4 + classes, candidates] or [batch, candidates, 5 + classes]"
)
USUAL_SCORE: Final = 0.25
# A calibration judges the objects from this score on, as COCO's average precision is usually measured.
FAINT_SCORE: Final = 0.001
MOST_OBJECTS: Final = 1000
ROTATED: Final = (
    "the detector gives rotated boxes, whose angle the task boxes cannot hold. Export one of upright boxes, or give "
    "--task regression with --outputs for the statistics of its raw values."
)

Size = tuple[int, int]  # height, width


class NeedsNamesError(ModelError):
    """The outputs may be readable once the number of classes is known."""


@dataclass(frozen=True)
class Hints:
    """What the graph, the model's card and the caller say.

    Attributes:
        suppresses: the graph holds a NonMaxSuppression.
        is_list: the model states that it returns its best detections, and not every candidate.
        has_boxes: its family is known to decode them. Those of its faint candidates may still be nonsense.
        overlap: from which its own package suppresses a box.
    """

    suppresses: bool = False
    is_list: bool = False
    has_boxes: bool = False
    box_format: str | None = None
    min_score: float | None = None
    classes: int | None = None
    overlap: float | None = None

    def least(self, usual: float) -> float:
        return usual if self.min_score is None else self.min_score

    def check_classes(self, count: int) -> None:
        if self.classes and count != self.classes:
            raise InputError(f"--class-names gives {self.classes} names, but the detector has {count} classes.")


def unreadable(outputs: Mapping[str, Array], why: str = "") -> ModelError:
    return misfit(NAME, EXPECTED, outputs, why)
