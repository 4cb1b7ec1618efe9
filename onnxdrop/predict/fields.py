"""An estimate as the fields of a result, of which `--fields` may want only some."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

import numpy as np

from onnxdrop.engine.sampling import SPREADS
from onnxdrop.errors import OptionError
from onnxdrop.signature import Array
from onnxdrop.tasks.common.estimate import Estimate, class_axis_of, rows_first
from onnxdrop.tasks.common.task import Task

# They belong to the row, and are always there.
_KEYS: Final = ("row", "id", "text", "truncated", "error")
# A calibration leaves these as they are.
_AS_SAMPLED: Final = ("mean", "variance", "std", "stderr", "mutual_information", "samples", "samples_used")


class Answer(NamedTuple):
    """How to read one output's columns.

    Attributes:
        row_axes: its fields, and where the model had the rows of each.
        class_axis: with the rows first. None for a one-logit head, and for what is not a classifier.
        shape: that of one row of the output.
        left_out: the further fields that it has, as far as they came up.
    """

    task: Task
    row_axes: dict[str, int]
    class_axis: int | None
    shape: tuple[int, ...] = ()
    left_out: tuple[str, ...] = ()


class Decoded(NamedTuple):
    """One output's fields, with the rows first."""

    answer: Answer
    fields: dict[str, Array]


@dataclass(frozen=True)
class Fields:
    """Each name is FIELD or OUTPUT.FIELD.

    Attributes:
        wanted: what the results are to have. None is all.
        needed: what the run reads besides, such as what it ranks rows by.
    """

    wanted: Sequence[str] | None = None
    needed: Sequence[str] = ()

    def shows(self, output: str, field: str) -> bool:
        return self.wanted is None or field in self.wanted or f"{output}.{field}" in self.wanted

    def holds(self, output: str, field: str) -> bool:
        return (
            self.shows(output, field) or field in (*self.needed, "samples_used") or f"{output}.{field}" in self.needed
        )

    def reach_past(self, fields: Iterable[str]) -> bool:
        """Whether any other field is called for. An unknown name is, so that its error can list all that there are."""
        names = (*(self.wanted or ()), *self.needed)
        return self.wanted is None or not {name.rpartition(".")[2] for name in names} <= set(fields)

    @property
    def are_calibrated(self) -> bool:
        return self.reach_past(_AS_SAMPLED)

    def idle_spreads(self, outputs: Sequence[str], read: Sequence[str]) -> list[str]:
        """Those that no output needs, unless they are among what a calibration will `read`."""
        return [field for field in SPREADS if field not in read and not any(self.holds(o, field) for o in outputs)]

    def check(self, offered: Iterable[tuple[str, str]]) -> None:
        """`offered` holds each field after its output or list."""
        pairs = list(offered) if self.wanted else []
        known = {*_KEYS, *(field for _, field in pairs), *(f"{output}.{field}" for output, field in pairs)}
        for name in (name for name in self.wanted or () if name not in known):
            fields = ", ".join(dict.fromkeys(field for _, field in pairs))
            raise OptionError(f"--fields names {name!r}, but the results have these fields: {fields}.")


ALL_FIELDS: Final = Fields()


def decoded(output: str, estimate: Estimate, task: Task, rows: int, chosen: Fields) -> Decoded:
    """An output without a row axis is the answer of each row."""
    axis = class_axis_of(estimate)
    fields = {name: np.broadcast_to(v[:rows], (rows, *v.shape[1:])) for name, v in rows_first(estimate).items()}
    axes = {name: int(name == "samples") if (at := estimate.row_axis_of(name)) is None else at for name in fields}
    decided = task.decode(fields, axis) if chosen.reach_past(fields) else {}
    axis = None if axis is None or (task.exclusive and fields["mean"].shape[axis] == 1) else axis
    axes = dict.fromkeys(decided, axes.get("entropy", 0)) | axes
    held = {name: values for name, values in (decided | fields).items() if chosen.holds(output, name)}
    left_out = tuple(name for name in axes if name not in held)
    return Decoded(Answer(task, {name: axes[name] for name in held}, axis, fields["mean"].shape[1:], left_out), held)
