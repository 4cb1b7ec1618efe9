"""What a model can state about itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Final

from onnxdrop.graph.detectors import DetectorFacts
from onnxdrop.signature import Feature

# The output holds the scores of classes, and the graph says whether for rows or pixels, and how they are squashed.
CLASS_SCORES: Final = "class_scores"
# The model reads pairs of texts. Or it may: a table's two texts are then a pair if they are named as one.
ANY_PAIR, NAMED_PAIR = "any", "named"


@dataclass(frozen=True)
class ModelCard:
    """A field that is None or empty was not stated.

    Attributes:
        task: the name of a task of the whole model, which answers with a list.
        problem_type: what its outputs hold: the value of that name in a config of transformers, or CLASS_SCORES.
        features: by input, what the graph does with each column of a table.
        reading: the reading options that its inputs need.
    """

    class_names: Sequence[str] | None = None
    task: str | None = None
    problem_type: str | None = None
    detector: DetectorFacts | None = None
    features: Mapping[str, tuple[Feature, ...]] = field(default_factory=dict)
    reading: Mapping[str, Any] = field(default_factory=dict)

    def over(self, other: "ModelCard") -> "ModelCard":
        """This card, with its gaps filled from `other`."""
        values = {}
        for name in (each.name for each in fields(self)):
            own = getattr(self, name)
            values[name] = getattr(other, name) if own is None or own == {} or own == () else own
        return ModelCard(**values)
