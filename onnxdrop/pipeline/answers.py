"""An estimate as result fields: rows first, with the prediction beside the statistics."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxdrop.data.feed import listing
from onnxdrop.errors import InputError
from onnxdrop.mc.estimate import Estimate
from onnxdrop.signature import Array


@dataclass(frozen=True)
class Answer:
    """What is known about one output, for some rows.

    Attributes:
        fields: rows first.
        row_axes: where the model had each field's rows.
        class_axis: in `fields`. None for a one-logit head, and for what is not a classifier.
    """

    task: str
    fields: dict[str, Array]
    row_axes: dict[str, int]
    class_axis: int | None


def make_answer(estimate: Estimate, class_names: Sequence[str] | None) -> Answer:
    """An output without a row axis must come from a single row, whose answer it then is."""
    fields, row_axes = {}, {}
    for name, values in estimate.fields().items():
        axis = estimate.row_axis_of(name)
        fields[name] = np.asarray(values)[None] if axis is None else np.moveaxis(values, axis, 0)
        row_axes[name] = int(name == "samples") if axis is None else axis
    axis = estimate.class_axis
    if axis is not None:
        axis %= estimate.mean.ndim
        axis += estimate.row_axis is None or axis < estimate.row_axis
    if "probs" not in fields:
        return Answer(estimate.task, fields, row_axes, None)

    probs = fields["probs"]
    if estimate.task == "multilabel":
        axis = axis or probs.ndim - 1 or None
        decided = {"prediction": probs > 0.5}
    elif axis is None or probs.shape[axis] == 1:
        probs, axis = probs if axis is None else probs.squeeze(axis), None
        decided = {"prediction": (probs > 0.5).astype(np.int64), "confidence": np.maximum(probs, 1 - probs)}
    else:
        decided = {"prediction": probs.argmax(axis).astype(np.int64), "confidence": probs.max(axis)}
    if class_names and "confidence" in decided and decided["prediction"].ndim <= 2:
        decided["label"] = np.array(class_names, object)[decided["prediction"]]
    row_axes |= dict.fromkeys(decided, row_axes["entropy"])
    return Answer(estimate.task, decided | fields, row_axes, axis)


def class_count(estimate: Estimate) -> int | None:
    """How many names an output can take."""
    if estimate.probs is None:
        return None
    size = 1 if estimate.class_axis is None else estimate.probs.shape[estimate.class_axis]
    return size if estimate.task == "multilabel" else max(size, 2)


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
