"""Estimates as result columns: rows first, with the prediction beside the statistics."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Final, NamedTuple

import numpy as np

from onnxdrop.cells import listing, objects
from onnxdrop.engine.estimate import Estimate, rows_first
from onnxdrop.engine.program import classes_after_rows
from onnxdrop.errors import InputError
from onnxdrop.signature import Array
from onnxdrop.tasks import TASKS, Task
from onnxdrop.tasks.findings import Found
from onnxdrop.writers.records import is_records

# Stands for an output's name where the answer is that of the whole model, as a list of entities is.
WHOLE: Final = ""


def column(output: str, field: str) -> str:
    return f"{output}.{field}" if output else field


class Answer(NamedTuple):
    """How to read one output's columns.

    Attributes:
        row_axes: its fields, and where the model had the rows of each.
        class_axis: with the rows first. None for a one-logit head, and for what is not a classifier.
    """

    task: type[Task]
    row_axes: dict[str, int]
    class_axis: int | None
    class_names: Sequence[str] | None


@dataclass(frozen=True)
class Block:
    """The results of some rows, which have one shape.

    Attributes:
        columns: `row`, then `id`, `text`, the kept columns and `error` where there are any, then each OUTPUT.FIELD.
        picture: the rows' input, if it is an image.
        real: bool [rows, tokens], false for padding.
        kept: the names of the columns that were copied from the input.
        frames: for each row that came from an image file, its Frame.
    """

    columns: dict[str, Array]
    answers: dict[str, Answer]
    picture: Array | None
    real: Array | None = None
    kept: tuple[str, ...] = ()
    frames: Array | None = None

    def __len__(self) -> int:
        return len(self.columns["row"])

    @property
    def nbytes(self) -> int:
        arrays = (each for values in self.columns.values() for each in (values if is_records(values) else [values]))
        return sum(each.nbytes for each in arrays)

    def fields(self, output: str) -> dict[str, Array]:
        return {name: self.columns[column(output, name)] for name in self.answers[output].row_axes}

    def keys(self) -> dict[str, Array]:
        """The columns that belong to no output."""
        fields = {column(output, name) for output, answer in self.answers.items() for name in answer.row_axes}
        return {name: values for name, values in self.columns.items() if name not in fields}

    def take(self, rows: Array | slice) -> "Block":
        picture, real, frames = (None if v is None else v[rows] for v in (self.picture, self.real, self.frames))
        columns = {name: values[rows] for name, values in self.columns.items()}
        return replace(self, columns=columns, picture=picture, real=real, frames=frames)

    def failed(self) -> Array:
        return self.columns["error"] != "" if "error" in self.columns else np.zeros(len(self), bool)

    def add(self, output: str, estimate: Estimate, class_names: Sequence[str] | None) -> None:
        """An output without a row axis is the answer of each row."""
        task, axis, rows = TASKS[estimate.task], classes_after_rows(estimate.class_axis, estimate.row_axis), len(self)
        fields = {name: np.broadcast_to(v[:rows], (rows, *v.shape[1:])) for name, v in rows_first(estimate).items()}
        axes = {name: int(name == "samples") if (at := estimate.row_axis_of(name)) is None else at for name in fields}
        decided = task.decode(fields, axis, class_names)
        axis = None if axis is None or (task.exclusive and fields["mean"].shape[axis] == 1) else axis
        self.answers[output] = Answer(task, dict.fromkeys(decided, axes.get("entropy", 0)) | axes, axis, class_names)
        self.columns.update({f"{output}.{name}": values for name, values in (decided | fields).items()})

    def add_lists(self, task: type[Task], found: Sequence[Found]) -> None:
        fields = {str(task.listing): objects([each.records for each in found])}
        for name, first in found[0].fields.items():
            cells = [each.fields[name] for each in found]
            fields[name] = objects(cells) if isinstance(first, str) else np.array(cells)
        self.answers[WHOLE] = Answer(task, dict.fromkeys(fields, 0), None, None)
        self.columns.update(fields)


def in_order(blocks: list[Block]) -> Iterator[Block]:
    """The same rows, sorted: as one block if they have one shape, else one by one."""
    shapes = {
        tuple(
            v[0].dtype if is_records(v) else v.shape[1:] for v in (*each.columns.values(), each.real) if v is not None
        )
        for each in blocks
    }
    if len(blocks) == 1:
        yield blocks[0]
    elif len(shapes) == 1 and all(block.picture is None and block.frames is None for block in blocks):
        joined = {name: np.concatenate([block.columns[name] for block in blocks]) for name in blocks[0].columns}
        real = [block.real for block in blocks if block.real is not None]
        yield replace(blocks[0], columns=joined, real=np.concatenate(real) if real else None).take(
            np.argsort(joined["row"])
        )
    else:
        places = ((row, at, block) for block in blocks for at, row in enumerate(block.columns["row"]))
        for _, at, block in sorted(places, key=lambda place: place[0]):
            yield block.take(slice(at, at + 1))


def named_outputs(estimates: dict[str, Estimate], class_names: Sequence[str]) -> set[str]:
    """The outputs that have as many classes as there are names."""
    sizes = {name: 1 if e.class_axis is None else e.mean.shape[e.class_axis] for name, e in estimates.items()}
    counts = {name: count for name, e in estimates.items() if (count := TASKS[e.task].class_count(sizes[name]))}
    if not counts:
        raise InputError("--class-names is given, but no output is a classifier's. Give --task classification.")
    named = {name for name, count in counts.items() if count == len(class_names)}
    if not named:
        found = ", ".join(f"{name!r} has {count}" for name, count in counts.items())
        raise InputError(
            f"--class-names gives {len(class_names)} names ({listing(class_names, 3)}), but {found} classes."
        )
    return named
