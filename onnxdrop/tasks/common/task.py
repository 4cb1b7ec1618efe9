"""All that can differ by task. A task's own file overrides what it needs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Final, NamedTuple, Self

from onnxdrop.batch import Batch
from onnxdrop.graph.detectors import DetectorFacts
from onnxdrop.graph.flow import Nodes, Tape
from onnxdrop.notices import Notices
from onnxdrop.schema import Reading
from onnxdrop.signature import Array, InputSpec
from onnxdrop.tasks.common.damage import Evidence, compare_values
from onnxdrop.tasks.common.estimate import Estimate, rows_first
from onnxdrop.tasks.common.findings import RowList

# What a calibration can be fitted to, and what a label can belong to.
CLASSES, LABELS, VALUES, OBJECTS = "classes", "labels", "values", "objects"
ROWS, PIXELS, TOKENS, WORDS = "rows", "pixels", "tokens", "words"
# The options that only some tasks take. Each is a field of those.
OWN_OPTIONS: Final = ("min_score", "box_format")

# Gives the estimates for some inputs and their rows' numbers, with or without the samples.
Sample = Callable[[dict[str, Array], Array, bool], dict[str, Estimate]]
# A row's input, and the model's outputs in each of its passes.
Passes = tuple[Array, Iterator[dict[str, Array]]]
# The height and width of a made-up image, and the outputs of a plain pass on it.
Tried = tuple[tuple[int, int], dict[str, Array]]


class Study(NamedTuple):
    """What a task of the whole model can learn of it before any row.

    Attributes:
        options: those of OWN_OPTIONS that were given.
        classes: the number of class names, and `detector` what the model's card states.
        is_sorted: dropout can change the order or the choice of the items in some output.
        trial: runs the model, given the input that takes its image. None if that fails.
    """

    nodes: Nodes
    inputs: Sequence[InputSpec]
    outputs: Sequence[str]
    options: Mapping[str, Any]
    classes: int | None
    detector: DetectorFacts | None
    is_sorted: bool
    is_calibrated: bool
    trial: Callable[[InputSpec], Tried | None]


class Scoring(NamedTuple):
    """What a calibration needs to know of a task that finds OBJECTS.

    Attributes:
        faint: the same task, which also lists what lies under the `least` score.
        least_listed: the score from which the objects of that are those of a run without a calibration.
        classes: their number, if it is known.
        decided: the options that say what the data decided.
    """

    faint: "Task"
    least: float
    least_listed: float
    classes: int | None
    decided: dict[str, Any]


class Written(NamedTuple):
    """The tensors of an export's lists, which run over the entries of all rows.

    Attributes:
        fields: each with its element type, and its shape for one entry.
        highest: those of which each row has the highest as a field of its own.
    """

    row: str
    fields: dict[str, tuple[str, int, tuple[int, ...]]]
    highest: dict[str, str]


class TilePart(NamedTuple):
    """What came of one tile of an image.

    Attributes:
        window: its left, top, right and bottom in the image's pixels, of which `shrink` make one of its own.
        smallest: what is shorter than this is left to the tiles that were shrunk less.
    """

    estimate: Estimate
    window: tuple[int, int, int, int]
    shrink: int
    smallest: float


@dataclass(frozen=True)
class Task:
    """The meaning of one output. A task that answers with a list is that of the whole model.

    Attributes:
        has_axis: one axis of the output holds classes or features.
        exclusive: the classes exclude each other, so a measure such as entropy is one number for all of them.
        holds_probabilities: asking for this task says that the output has had its softmax.
        calibrator: CLASSES, LABELS, VALUES or OBJECTS, if it has one. `labelled_by` says what a label must belong to.
        listing: the result column, if the answer is a list of records for each row. A terminal shows `shown` of them.
        is_ranking: the list holds rivals for one answer, so those that are not shown do not matter.
        texts: how many texts a row must hold, if the answer is told in the words of the last.
        config_beside: the reading option beside which a config.json names the classes.
        is_reduced: a place of the output means the same in every sample, so that it has a mean.
        fewest_surveyed: how many rows it takes to decide anything from the data.
        kind: what the graph ends in: logits, probabilities, their logarithms, or plain values.
        axis: the classes' axis, counted from the end.
        normalised: the graph itself makes the classes sum to 1 along that axis.
        assumed: nothing said what the output holds.
    """

    name: ClassVar[str]
    is_classifier: ClassVar[bool] = False
    has_axis: ClassVar[bool] = False
    exclusive: ClassVar[bool] = True
    holds_probabilities: ClassVar[bool] = False
    calibrator: ClassVar[str | None] = None
    labelled_by: ClassVar[str | None] = None
    listing: ClassVar[str | None] = None
    shown: ClassVar[int] = 20
    is_ranking: ClassVar[bool] = False
    texts: ClassVar[int] = 0
    config_beside: ClassVar[str | None] = None
    is_reduced: ClassVar[bool] = True
    fewest_surveyed: ClassVar[int] = 2

    kind: str = "values"
    axis: int = -1
    normalised: bool = False
    assumed: bool = False
    class_names: Sequence[str] | None = None

    # Before any row.

    @classmethod
    def suits(cls, nodes: Nodes) -> bool:
        """Whether a model with these nodes is likely to need this task, which an error then suggests."""
        return False

    @classmethod
    def pick(cls, outputs: Sequence[InputSpec]) -> list[str]:
        """The outputs that the task reads, of those that the model declares. ModelError: it has none that fit."""
        return [each.name for each in outputs]

    @classmethod
    def for_graph(cls, study: Study, notices: Notices) -> Self:
        """A task of the whole model, with what the graph says about its outputs."""
        return cls()

    def configured(self, class_names: Sequence[str] | None, notices: Notices) -> Self:
        """A task of the whole model, with the names of its classes."""
        return replace(self, class_names=class_names)

    def decided(self, plain_passes: Iterable[Passes]) -> Self:
        """For a task that is not reduced: with what only the data can tell."""
        return self

    # Statistics.

    def class_axis(self, rank: int, row_axis: int | None) -> int | None:
        """The axis of the classes, or of an embedding's features. A one-logit head shaped [rows] has none."""
        axis = self.axis + rank
        return axis if self.has_axis and axis >= 0 and axis != row_axis else None

    def reading(self, classes: int | None) -> Reading:
        """How the reducer takes the samples. `classes` is the length of the class axis, 0 for none, or unknown."""
        return Reading.VALUES

    def row_input(self, specs: Sequence[InputSpec], outputs: Sequence[str]) -> InputSpec:
        """For a task that is not reduced: the input of which each row runs by itself."""
        raise NotImplementedError

    def write_sampled(self, tape: Tape, rows: str) -> "dict[str, Task]":
        """For such a task: tensors to sample in place of the outputs, if it has any, each with its own task.

        `rows` holds their number, shaped [1].
        """
        return {}

    def write_list(self, tape: Tape, fields: Mapping[str, Mapping[str, str]], sides: str) -> dict[str, str]:
        """From those tensors' statistics: the fields of the entries of all rows' lists, and each one's `row`.

        `sides` holds the width and the height of the input.
        """
        raise NotImplementedError

    def write_records(self, tape: Tape, found: Mapping[str, str], frame: str | None) -> Written:
        """`answer` for an export, from what `write_list` gave. `frame` leads back to a photo's pixels."""
        raise NotImplementedError

    def listed(self, found: Mapping[str, Array], samples_used: Array) -> Estimate:
        """What `write_list` gave, by row."""
        raise NotImplementedError

    def gather(self, rows: Iterable[Passes], samples: int, notices: Notices) -> dict[str, Estimate]:
        """For a task that is not reduced: its own statistics of the passes."""
        raise NotImplementedError

    def aligned(self, found: Estimate, wanted: Estimate) -> dict[str, Array]:
        """The fields of `found`, rows first, with each entry where `wanted` has its counterpart."""
        return rows_first(found)

    def joined(self, parts: Sequence[TilePart], size: tuple[int, int]) -> Estimate:
        """For a task that lists what an image holds: the estimate of an image of this size, from its tiles'."""
        raise NotImplementedError

    def compare(self, plain: Estimate, sampled: Estimate, token_mask: Array | None) -> list[Evidence]:
        """What shows whether the samples still say what a plain pass says."""
        return compare_values(rows_first(plain), rows_first(sampled), token_mask)

    def scoring(self) -> Scoring:
        """For a task that finds OBJECTS."""
        raise NotImplementedError

    # Answers.

    @classmethod
    def class_count(cls, columns: int) -> int | None:
        """How many names an output with so many columns takes."""
        return None

    def decode(self, fields: Mapping[str, Array], axis: int | None) -> dict[str, Array]:
        """The answers in some rows' statistics, which have their classes on `axis`."""
        return {}

    def label_rank(self, places: Sequence[int | None]) -> int | None:
        """How many first axes of the prediction `label` has, if a row's prediction has this shape. A map has none."""
        return None

    def write_decode(self, tape: Tape, probs: str, axis: int | None, classes: int | None) -> dict[str, str]:
        """`decode` for an export, without the names. `classes` is the length of `axis`, if that is known."""
        return {}

    def answer(self, batch: Batch, specs: Sequence[InputSpec], sample: Sample) -> list[RowList]:
        """For a task with a `listing`: each row's list."""
        raise NotImplementedError
