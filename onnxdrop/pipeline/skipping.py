"""Rows that cannot be read, or that give NaN. Under `--on-error skip` they keep their place, with the reason."""

from dataclasses import replace

import numpy as np

from onnxdrop.cells import objects
from onnxdrop.data import Batch
from onnxdrop.pipeline.answers import Block
from onnxdrop.signature import Array
from onnxdrop.writers.npz import filler
from onnxdrop.writers.records import is_records

WAY_OUT = "To go on past such rows, give --on-error skip."


def not_finite(block: Block, output: str) -> Array:
    """By row. A logit of minus infinity is no fault, as long as the probabilities are numbers."""
    fields = block.fields(output)
    values = next(fields[name] for name in ("probs", "mean", "entropy") if name in fields)
    return ~np.asarray(np.isfinite(values).reshape(len(block), -1).all(axis=1))


def failed(batch: Batch, reason: str) -> Batch:
    return replace(batch, inputs={}, errors=[reason] * len(batch.rows))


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
    real = None if like.real is None else np.zeros((count, like.real.shape[1]), bool)
    return Block(columns, like.answers, None, real, like.kept)
