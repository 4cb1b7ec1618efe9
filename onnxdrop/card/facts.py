"""What a model can state about itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any


@dataclass(frozen=True)
class ModelCard:
    """A field that is None or empty was not stated.

    Attributes:
        problem_type: what a config of transformers says of the task.
        reading: the reading options that its inputs need.
    """

    class_names: Sequence[str] | None = None
    problem_type: str | None = None
    reading: Mapping[str, Any] = field(default_factory=dict)

    def over(self, other: "ModelCard") -> "ModelCard":
        """This card, with its gaps filled from `other`."""
        values = {}
        for name in (each.name for each in fields(self)):
            own = getattr(self, name)
            values[name] = getattr(other, name) if own is None or own == {} or own == () else own
        return ModelCard(**values)
