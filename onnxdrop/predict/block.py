"""Estimates as result columns: rows first, with the prediction beside the statistics."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Final, NamedTuple

import numpy as np

from onnxdrop.batch import Batch
from onnxdrop.cells import objects
from onnxdrop.origins import Frame, images_in
from onnxdrop.predict.predictor import Outcome, Predictor
from onnxdrop.signature import Array
from onnxdrop.tasks.common.estimate import Estimate, class_axis_of, named_outputs, rows_first
from onnxdrop.tasks.common.findings import RowList
from onnxdrop.tasks.common.task import Task
from onnxdrop.writers.npz import filler
from onnxdrop.writers.records import is_records

# Stands for an output's name where the answer is that of the whole model, as a list of entities is.
WHOLE: Final = ""


def column(output: str, field: str) -> str:
    return f"{output}.{field}" if output else field


def ranking_outputs(predictor: Predictor) -> list[str]:
    """Those by which one row can be more doubtful than another."""
    return [WHOLE] if predictor.whole_task else list(predictor.engine.prepared.ranking)


class Answer(NamedTuple):
    """How to read one output's columns.

    Attributes:
        row_axes: its fields, and where the model had the rows of each.
        class_axis: with the rows first. None for a one-logit head, and for what is not a classifier.
    """

    task: Task
    row_axes: dict[str, int]
    class_axis: int | None


@dataclass(frozen=True)
class Block:
    """The results of some rows, which have one shape.

    Attributes:
        columns: `row`; any `id`, `text`, `truncated` and kept columns; `error`; and each OUTPUT.FIELD.
        picture: the rows' input, if it is an image.
        token_mask: bool [rows, tokens], false for padding.
        kept: the names of the columns that were copied from the input.
        frames: for each row that came from an image file, its Frame.
    """

    columns: dict[str, Array]
    answers: dict[str, Answer]
    picture: Array | None
    token_mask: Array | None = None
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
        picture, token_mask, frames = (
            None if v is None else v[rows] for v in (self.picture, self.token_mask, self.frames)
        )
        columns = {name: values[rows] for name, values in self.columns.items()}
        return replace(self, columns=columns, picture=picture, token_mask=token_mask, frames=frames)

    def failed(self) -> Array:
        return np.asarray(self.columns["error"] != "")

    def add(self, output: str, estimate: Estimate, task: Task) -> None:
        """An output without a row axis is the answer of each row."""
        axis, rows = class_axis_of(estimate), len(self)
        fields = {name: np.broadcast_to(v[:rows], (rows, *v.shape[1:])) for name, v in rows_first(estimate).items()}
        axes = {name: int(name == "samples") if (at := estimate.row_axis_of(name)) is None else at for name in fields}
        decided = task.decode(fields, axis)
        axis = None if axis is None or (task.exclusive and fields["mean"].shape[axis] == 1) else axis
        self.answers[output] = Answer(task, dict.fromkeys(decided, axes.get("entropy", 0)) | axes, axis)
        self.columns.update({f"{output}.{name}": values for name, values in (decided | fields).items()})

    def add_lists(self, task: Task, found: Sequence[RowList]) -> None:
        fields = {str(task.listing): objects([each.records for each in found])}
        for name, first in found[0].fields.items():
            cells = [each.fields[name] for each in found]
            fields[name] = objects(cells) if isinstance(first, str) else np.array(cells)
        self.answers[WHOLE] = Answer(task, dict.fromkeys(fields, 0), None)
        self.columns.update(fields)


def block_of(predictor: Predictor, outcome: Outcome) -> Block:
    """Calibrated and decoded. Rows that have one result between them become one row."""
    batch, names = outcome.batch, predictor.card.class_names
    if outcome.lists is not None:
        assert predictor.whole_task is not None
        block = _start(
            predictor, batch, len(outcome.lists), {str(predictor.whole_task.listing), *outcome.lists[0].fields}, ()
        )
        block.add_lists(predictor.whole_task, outcome.lists)
        return replace(block, token_mask=None)
    estimates = predictor.calibrated(outcome.estimates)
    count = 1 if all(estimate.row_axis is None for estimate in estimates.values()) else len(batch.rows)
    block = _start(predictor, batch, count, set(), tuple(f"{name}." for name in estimates))
    named = named_outputs(estimates, names) if names else ()
    for name, estimate in estimates.items():
        task = predictor.task_of(name)
        block.add(name, estimate, replace(task, class_names=names) if name in named else task)
    return block


def _start(predictor: Predictor, batch: Batch, count: int, fields: set[str], outputs: tuple[str, ...]) -> Block:
    """With no results yet. A kept column gives way to `fields`, and to names that start with `outputs`."""
    keys = {"row": batch.rows} | {
        name: objects(cells) for name, cells in (("id", batch.ids), ("text", batch.texts)) if cells
    }
    if batch.truncated is not None:
        keys["truncated"] = batch.truncated
    taken = {*keys, *fields, "error", "metadata"}
    kept = {"input." * (name in taken or name.startswith(outputs)) + name: v for name, v in batch.kept.items()}
    keys |= kept | {"error": np.full(count, "", object)}
    return Block(
        columns={name: values[:count] for name, values in keys.items()},
        answers={},
        picture=images_in(batch.inputs, predictor.engine.inputs),
        token_mask=None if batch.token_mask is None else batch.token_mask[:count],
        kept=tuple(kept),
        frames=batch.origins if batch.origins is not None and isinstance(batch.origins[0], Frame) else None,
    )


def blank(batch: Batch, like: Block) -> Block:
    """The results of rows that have `errors`: the columns of a sound block, with nothing in them."""
    count = len(batch.rows)
    columns = {
        name: np.full((count, *values.shape[1:]), filler(values.dtype), values.dtype)
        for name, values in like.columns.items()
    }
    for name in (name for name in columns if name not in like.keys()):  # noqa: SIM118
        if (field := name.rpartition(".")[2]) in ("samples_used", "abstain"):
            columns[name][:] = field == "abstain"
        elif is_records(like.columns[name]):
            columns[name] = objects([like.columns[name][0][:0]] * count)
    told = {"id": batch.ids, "text": batch.texts, "error": batch.errors}
    columns |= {name: objects(cells) for name, cells in told.items() if cells and name in columns}
    columns |= {"row": batch.rows} | dict(zip(like.kept, batch.kept.values(), strict=False))
    token_mask = None if like.token_mask is None else np.zeros((count, like.token_mask.shape[1]), bool)
    return Block(columns, like.answers, None, token_mask, like.kept)


def in_order(blocks: list[Block]) -> Iterator[Block]:
    """The same rows, sorted: as one block if they have one shape, else one by one."""
    shapes = {
        tuple(
            v[0].dtype if is_records(v) else v.shape[1:]
            for v in (*each.columns.values(), each.token_mask)
            if v is not None
        )
        for each in blocks
    }
    if len(blocks) == 1 and (np.diff(blocks[0].columns["row"]) > 0).all():
        yield blocks[0]
    elif len(shapes) == 1 and all(block.picture is None and block.frames is None for block in blocks):
        joined = {name: np.concatenate([block.columns[name] for block in blocks]) for name in blocks[0].columns}
        token_mask = [block.token_mask for block in blocks if block.token_mask is not None]
        yield replace(blocks[0], columns=joined, token_mask=np.concatenate(token_mask) if token_mask else None).take(
            np.argsort(joined["row"])
        )
    else:
        places = ((row, at, block) for block in blocks for at, row in enumerate(block.columns["row"]))
        for _, at, block in sorted(places, key=lambda place: place[0]):
            yield block.take(slice(at, at + 1))
