"""An estimate as result fields: rows first, with the prediction beside the statistics."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxdrop.data.feed import listing
from onnxdrop.engine.estimate import Estimate, rows_first
from onnxdrop.errors import InputError
from onnxdrop.signature import Array
from onnxdrop.tasks import TASKS, Task


@dataclass(frozen=True)
class Answer:
    """What is known about one output, for some rows.

    Attributes:
        fields: rows first.
        row_axes: where the model had each field's rows.
        class_axis: in `fields`. None for a one-logit head, and for what is not a classifier.
    """

    task: type[Task]
    fields: dict[str, Array]
    row_axes: dict[str, int]
    class_axis: int | None


def make_answer(estimate: Estimate, class_names: Sequence[str] | None, rows: int) -> Answer:
    """An output without a row axis is the answer of each of the `rows`."""
    task, fields, axis = TASKS[estimate.task], rows_first(estimate), estimate.class_axis
    fields = {name: np.broadcast_to(values[:rows], (rows, *values.shape[1:])) for name, values in fields.items()}
    row_axes = {name: int(name == "samples") if (at := estimate.row_axis_of(name)) is None else at for name in fields}
    if axis is not None:
        axis += estimate.row_axis is None or axis < estimate.row_axis
    decided = task.decode(fields, axis, class_names)
    row_axes |= dict.fromkeys(decided, row_axes.get("entropy", 0))
    axis = None if axis is None or (task.exclusive and fields["mean"].shape[axis] == 1) else axis
    return Answer(task, decided | fields, row_axes, axis)


def class_count(estimate: Estimate) -> int | None:
    return TASKS[estimate.task].class_count(
        1 if estimate.class_axis is None else estimate.mean.shape[estimate.class_axis]
    )


def named_outputs(estimates: dict[str, Estimate], class_names: Sequence[str]) -> set[str]:
    """The outputs that have as many classes as there are names."""
    counts = {name: count for name, estimate in estimates.items() if (count := class_count(estimate))}
    if not counts:
        raise InputError("--class-names is given, but no output is a classifier's. Give --task classification.")
    named = {name for name, count in counts.items() if count == len(class_names)}
    if not named:
        found = ", ".join(f"{name!r} has {count}" for name, count in counts.items())
        raise InputError(
            f"--class-names gives {len(class_names)} names ({listing(class_names, 3)}), but {found} classes."
        )
    return named
