"""Estimates as result columns: rows first, with the prediction beside the statistics."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Final

import numpy as np

from onnxdrop.batch import Batch
from onnxdrop.cells import objects
from onnxdrop.origins import Frame, images_in
from onnxdrop.predict.fields import ALL_FIELDS, Answer, Decoded, Fields
from onnxdrop.predict.predictor import Outcome, Predictor
from onnxdrop.signature import Array
from onnxdrop.tasks.common.findings import RowList, as_records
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

    def shown(self, fields: Fields) -> "Block":
        """With only the fields that are wanted. A list keeps those of its records."""
        if fields.wanted is None:
            return self
        columns, answers = self.keys(), {}
        for output, answer in self.answers.items():
            kept = {name: values for name, values in self.fields(output).items() if fields.shows(output, name)}
            if (listing := answer.task.listing) and listing in answer.row_axes and listing not in kept:
                cells = self.columns[listing]
                if names := [name for name in cells[0].dtype.names if fields.shows(listing, name)]:
                    kept = {
                        listing: objects([as_records(**{name: each[name] for name in names}) for each in cells])
                    } | kept
            answers[output] = answer._replace(row_axes={name: answer.row_axes[name] for name in kept})
            columns |= {column(output, name): values for name, values in kept.items()}
        return replace(self, columns=columns, answers=answers)

    def emptied(self) -> "Block":
        """With no more than `blank` reads of it, so that it holds on to no large result."""
        columns = {n: v if is_records(v) else np.empty((0, *v.shape[1:]), v.dtype) for n, v in self.columns.items()}
        return replace(self, columns=columns, picture=None, frames=None)

    def add(self, output: str, found: Decoded) -> None:
        self.answers[output] = found.answer
        self.columns.update({column(output, name): values for name, values in found.fields.items()})

    def add_lists(self, task: Task, found: Sequence[RowList]) -> None:
        fields = {str(task.listing): objects([each.records for each in found])}
        for name, first in found[0].fields.items():
            cells = [each.fields[name] for each in found]
            fields[name] = objects(cells) if isinstance(first, str) else np.array(cells)
        self.answers[WHOLE] = Answer(task, dict.fromkeys(fields, 0), None)
        self.columns.update(fields)


def block_of(predictor: Predictor, outcome: Outcome, fields: Fields = ALL_FIELDS) -> Block:
    """Calibrated and decoded. Rows that have one result between them become one row."""
    batch = outcome.batch
    if outcome.lists is not None:
        assert predictor.whole_task is not None
        block = _start(
            predictor, batch, len(outcome.lists), {str(predictor.whole_task.listing), *outcome.lists[0].fields}, ()
        )
        block.add_lists(predictor.whole_task, outcome.lists)
        of_records = ((str(predictor.whole_task.listing), name) for name in outcome.lists[0].records.dtype.names or ())
        fields.check([*((WHOLE, name) for name in block.answers[WHOLE].row_axes), *of_records])
        block = replace(block, token_mask=None)
    else:
        count = 1 if all(estimate.row_axis is None for estimate in outcome.estimates.values()) else len(batch.rows)
        outputs = outcome.maps or predictor.decode(outcome.estimates, count, fields)
        block = _start(predictor, batch, count, set(), tuple(f"{name}." for name in outputs))
        for name, found in outputs.items():
            block.add(name, found)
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
