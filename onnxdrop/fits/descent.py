"""Minimising a smooth function of many numbers, by L-BFGS."""

from collections import deque
from collections.abc import Callable
from typing import Final

import numpy as np

from onnxdrop.tasks.common.estimate import Floats

_MOST_STEPS, _MOST_HALVINGS, _REMEMBERED = 60, 20, 8
_LONGEST_STEP: Final = 2.0
# The search ends when a step gains less than this share of the value.
_TOLERANCE: Final = 1e-6


def minimise(value_and_slope: Callable[[Floats], tuple[float, Floats]], start: Floats) -> Floats:
    """A local minimum, for a positive function of numbers that vary on a scale of about 1."""
    point, (value, slope) = start, value_and_slope(start)
    history = deque[tuple[Floats, Floats]](maxlen=_REMEMBERED)
    for _ in range(_MOST_STEPS):
        step = -_over_curvature(slope, history)
        if not (longest := np.abs(step).max()) > 0:
            break
        step *= min(1, _LONGEST_STEP / longest) if history else 0.5 / longest
        for _ in range(_MOST_HALVINGS):
            new_value, new_slope = value_and_slope(point + step)
            if new_value <= value + 1e-4 * (slope @ step):
                break
            step /= 2
        else:
            break
        if step @ (new_slope - slope) > 0:
            history.append((step, new_slope - slope))
        else:
            history.clear()
        gain, point, value, slope = value - new_value, point + step, new_value, new_slope
        if gain <= _TOLERANCE * value:
            break
    return point


def _over_curvature(slope: Floats, history: deque[tuple[Floats, Floats]]) -> Floats:
    """The slope times the inverse Hessian that the steps, and the changes of slope along them, imply."""
    weights = []
    for step, change in reversed(history):
        weights.append(step @ slope / (step @ change))
        slope = slope - weights[-1] * change
    if history:
        step, change = history[-1]
        slope = slope * (step @ change / (change @ change))
    for (step, change), weight in zip(history, reversed(weights), strict=True):
        slope = slope + step * (weight - change @ slope / (step @ change))
    return slope
