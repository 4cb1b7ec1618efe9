"""What an output's values say about it: on a made-up input where the graph is unclear, and on the first real rows."""

from typing import Final

import numpy as np

from onnxdrop.graph.endings import LOG_PROBABILITIES, LOGITS, PROBABILITIES
from onnxdrop.signature import Array
from onnxdrop.tasks.values import Task

# How far from 1 a sum may be: by rounding alone, and after a softmax was also clipped or quantised.
EXACTLY, ROUGHLY = 2e-3, 0.05
TRIED_ROWS: Final = 3
_MOST_VALUES: Final = 1 << 16


def sums_to_one(values: Array, axis: int, slack: float) -> bool:
    if values.shape[axis] < 2 or not values.size or not values.min() >= -slack:
        return False
    return bool(np.abs(values.sum(axis, np.float64) - 1).max() <= slack)


def distribution(values: Array, slack: float) -> tuple[str, int] | None:
    """The kind of the values of TRIED_ROWS rows, and the axis along which they are distributions, from the end."""
    with np.errstate(over="ignore"):
        readings = ((PROBABILITIES, values), (LOG_PROBABILITIES, np.exp(values)))
    axes = range(-1, (values.shape[:1] == (TRIED_ROWS,)) - values.ndim - 1, -1)
    return next(((kind, axis) for kind, each in readings for axis in axes if sums_to_one(each, axis, slack)), None)


def doubts(name: str, task: Task, mean: Array, axis: int | None) -> list[str]:
    """Notices, if the means of some rows, which come first, do not bear out the task. `axis` holds the classes."""
    mean = mean[: _MOST_VALUES // max(mean[0].size, 1) + 1]
    if task.normalised and task.kind == PROBABILITIES and axis and not sums_to_one(mean, axis, 2 * ROUGHLY):
        sums = mean.sum(axis)
        return [
            f"{name!r} comes from a softmax, but what the graph does after it leaves sums from {sums.min():.3g} to "
            f"{sums.max():.3g}. They are taken as they are; --outputs can name the scores before the softmax."
        ] * (mean.shape[axis] > 1)
    if task.kind == LOGITS or task.assumed:
        axes = [axis] if axis else range(1, mean.ndim)
        if any(sums_to_one(mean, each, EXACTLY) for each in axes):
            read = "logits, which applies a second softmax" if task.kind == LOGITS else "regression"
            return [
                f"the values of {name!r} are probabilities that sum to 1, but it is read as {read}. "
                "Give --task probabilities."
            ]
    return []
