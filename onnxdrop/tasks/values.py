"""Plain values. Every other task adds to their moments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from onnxdrop.graph.flow import Tape
from onnxdrop.schema import Reading
from onnxdrop.signature import Array, InputSpec


@dataclass(frozen=True)
class Task:
    """The meaning of one output.

    Attributes:
        exclusive: the classes exclude each other, so a measure such as entropy is one number for all of them.
        listing: the result column, if the answer is a list of records for each row.
        texts: how many texts a row must hold, if the answer is told in the words of the last.
        is_reduced: a place of the output means the same in every sample, so that it has a mean.
        kind: what the graph ends in: logits, probabilities, their logarithms, or plain values.
        axis: the classes' axis, counted from the end.
        normalised: the graph itself makes the classes sum to 1 along that axis.
        assumed: nothing said what the output holds.
    """

    name: ClassVar[str]
    exclusive: ClassVar[bool] = True
    listing: ClassVar[str | None] = None
    texts: ClassVar[int] = 0
    is_reduced: ClassVar[bool] = True
    kind: str = "values"
    axis: int = -1
    normalised: bool = False
    assumed: bool = False

    @classmethod
    def pick(cls, outputs: Sequence[InputSpec]) -> list[str]:
        """The outputs that the task reads, of those that the model declares. ModelError: it has none that fit."""
        return [each.name for each in outputs]

    def class_axis(self, rank: int, row_axis: int | None) -> int | None:
        """The axis of the classes, or of an embedding's features. A one-logit head shaped [rows] has none."""
        axis = self.axis + rank
        return axis if axis >= 0 and axis != row_axis else None

    def reading(self, classes: int | None) -> Reading:
        """How the reducer takes the samples. `classes` is the length of the class axis, 0 for none, or unknown."""
        return Reading.VALUES

    @classmethod
    def class_count(cls, columns: int) -> int | None:
        """How many names an output with so many columns takes."""
        return None

    @classmethod
    def decode(cls, fields: Mapping[str, Array], axis: int | None, names: Sequence[str] | None) -> dict[str, Array]:
        """The answers in some rows' statistics, which have their classes on `axis`."""
        return {}

    @classmethod
    def write_decode(cls, tape: Tape, probs: str, axis: int | None, classes: int | None) -> dict[str, str]:
        """`decode` for an export, without the names. `classes` is the length of `axis`, if that is known."""
        return {}


class Regression(Task):
    name = "regression"

    def class_axis(self, rank: int, row_axis: int | None) -> None:
        return None
