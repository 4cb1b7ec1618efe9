"""What the tasks share whose answer is a list of records: entities, spans or objects."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxdrop.errors import ModelError
from onnxdrop.signature import Array, InputSpec


class RowList(NamedTuple):
    """One row's list, as a structured array, and the fields of the row as a whole."""

    records: Array
    fields: dict[str, Any]


def as_records(**fields: Array) -> Array:
    records = np.empty(len(next(iter(fields.values()))), [(n, v.dtype, v.shape[1:]) for n, v in fields.items()])
    for name, values in fields.items():
        records[name] = values
    return records


def misfit(task: str, expected: str, outputs: Sequence[InputSpec] | Mapping[str, Array], why: str = "") -> ModelError:
    """`outputs` are as the model declares them, or as a run gave them."""
    if isinstance(outputs, Mapping):
        outputs = [InputSpec(name, values.dtype, values.shape, None) for name, values in outputs.items()]
    has = ", ".join(f"{each.name!r} ({each.describe()})" for each in outputs)
    return ModelError(
        f"the task {task} expects {expected}, but the model has {has}.{f' {why}' if why else ''} "
        "Choose another --task, or name the right tensors with --outputs."
    )


def entropy(probs: Array) -> Array:
    """In nats, along the last axis."""
    return np.asarray(0.0 - (probs * np.log(np.where(probs > 0, probs, 1))).sum(-1))


def with_rest(probs: Array) -> Array:
    """A distribution along the last axis: what is left of 1 becomes one more entry, and an excess is scaled off."""
    total = probs.sum(-1, keepdims=True)
    return np.concatenate([probs / np.maximum(total, 1), np.maximum(1 - total, 0)], -1)


def disagreement(samples: Array) -> Array:
    """The mutual information of distributions that have the samples on their first axis."""
    return np.asarray(np.maximum(entropy(samples.mean(0)) - entropy(samples).mean(0), 0))
