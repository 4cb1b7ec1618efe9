"""What an output's values say about it: on a made-up input where the graph is unclear, and on the first real rows."""

from typing import Final

import numpy as np

from onnxdrop.errors import ModelError
from onnxdrop.graph.endings import LOG_PROBABILITIES, LOGITS, PROBABILITIES
from onnxdrop.notices import Notices
from onnxdrop.signature import Array
from onnxdrop.tasks.common.task import Task

# How far from 1 a sum may be: by rounding alone, and after a softmax was also clipped or quantised.
EXACTLY, ROUGHLY = 2e-3, 0.05
TRIED_ROWS: Final = 3
_ENOUGH_ROWS, _BEYOND_CHANCE = 3, 1e-6
_UNNORMALISED: Final = "unnormalised"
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


def check_means(name: str, task: Task, mean: Array, axis: int | None, notices: Notices) -> None:
    """Whether the means of some rows, which come first, bear out the task. `axis` holds the classes."""
    mean = mean[: _MOST_VALUES // max(mean[0].size, 1) + 1]
    if task.normalised and task.kind == PROBABILITIES and axis and not sums_to_one(mean, axis, 2 * ROUGHLY):
        if mean.shape[axis] > 1 and not notices.has(_UNNORMALISED):
            sums = mean.sum(axis)
            notices.add(
                _UNNORMALISED,
                f"{name!r} comes from a softmax, but what the graph does after it leaves sums from {sums.min():.3g} "
                f"to {sums.max():.3g}. They are taken as they are; --outputs can name the scores before the softmax.",
            )
        return
    if task.kind != LOGITS and not task.assumed:
        return
    for each in [axis] if axis else range(1, mean.ndim):
        # A row or two of logits can come near a sum of 1 by chance.
        if sums_to_one(mean, each, EXACTLY if mean.size >= _ENOUGH_ROWS * mean.shape[each] else _BEYOND_CHANCE):
            found = f"the values of {name!r} are probabilities that sum to 1, but it is read as"
            if task.kind == LOGITS:
                raise ModelError(f"{found} logits, which applies a second softmax. Give --task probabilities.")
            notices.add("probabilities-as-values", f"{found} regression. Give --task probabilities.")
