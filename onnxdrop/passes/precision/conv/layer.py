"""One fused operator, while it can still take in the nodes that follow it.

It computes `(activation(sums * scale + bias + addend) * gain + shift) * factors + last`. Each `take` says whether its
step comes after those that the layer already has, and adds it if so.
"""

import enum
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from onnxdrop.passes.precision.conv.kernels import Window
from onnxdrop.reference.conv import Activation, Row
from onnxdrop.reference.int8 import Floats


class Map(NamedTuple):
    """A tensor whose channels are last.

    Attributes:
        rank: counts all its axes.
        is_pooled: it seems to have one pixel. Only speed depends on this.
        batch: tensors whose first sizes, when broadcast, are its own. Most maps share them, and so the nodes that
            measure them. If there are none, it must be measured itself.
    """

    name: str
    rank: int
    channels: int | None
    is_pooled: bool = False
    batch: frozenset[str] = frozenset()

    @property
    def measured(self) -> frozenset[str]:
        return self.batch or frozenset([self.name])


class Affine(NamedTuple):
    scale: ArrayLike = 1
    shift: ArrayLike = 0


class Curve(NamedTuple):
    """An activation, with its rows of the table."""

    kind: Activation
    low: ArrayLike = -np.inf
    high: ArrayLike = np.inf
    slope: ArrayLike = 0
    offset: ArrayLike = 0

    @property
    def keeps_scale(self) -> bool:
        """Whether multiplying its input by a positive number multiplies its output by the same."""
        is_relu = self.kind == Activation.CLIP and not np.any(self.low) and np.all(np.equal(self.high, np.inf))
        return bool(is_relu or self.kind == Activation.LEAKY)


class _Stage(enum.IntEnum):
    SUMMED = 0
    ADDED = 1
    ACTIVATED = 2
    SCALED = 3


@dataclass
class Layer:
    """`weights` names the operator's further inputs, and `result` is its output so far."""

    op_type: str
    sources: list[str]
    result: Map
    window: Window
    weights: list[str]
    addend: str | None = None
    factors: str | None = None
    activation: Activation = Activation.CLIP
    table: Floats = field(init=False)
    _stage: _Stage = _Stage.SUMMED
    _is_masked: bool = False

    def __post_init__(self) -> None:
        self.table = np.zeros((len(Row), self.result.channels or 0), np.float32)
        self.table[[Row.SCALE, Row.GAIN]] = 1
        self.table[[Row.LOW, Row.HIGH]] = [[-np.inf], [np.inf]]

    @property
    def attributes(self) -> dict[str, Any]:
        return self.window | {"activation": int(self.activation)}

    def take(self, step: Affine | Curve) -> bool:
        return self._take_affine(step) if isinstance(step, Affine) else self._take_curve(step)

    def takes_addend(self) -> bool:
        return self._stage == _Stage.SUMMED and self.takes_factors()

    def takes_factors(self) -> bool:
        return not self.factors

    def take_addend(self, addend: Map) -> None:
        self.addend, self._stage = self._operand(addend), _Stage.ADDED

    def take_factors(self, factors: Map) -> None:
        self.factors = self._operand(factors)

    def take_mask(self, mask: str) -> None:
        self.factors, self._is_masked = mask, True

    def _operand(self, other: Map) -> str:
        self.result = self.result._replace(batch=self.result.batch | other.measured)
        return other.name

    def _take_affine(self, step: Affine) -> bool:
        if self._stage == _Stage.SUMMED and not self.factors:
            rows = [Row.SCALE, Row.BIAS]
        else:
            rows = [Row.GAIN, Row.SHIFT, Row.LAST] if self.factors else [Row.GAIN, Row.SHIFT]
            self._stage = _Stage.SCALED
        self.table[rows] *= np.asarray(step.scale)
        self.table[rows[-1]] += np.asarray(step.shift)
        return True

    def _take_curve(self, step: Curve) -> bool:
        if self._stage > _Stage.ADDED or (self.factors and not (self._is_masked and step.keeps_scale)):
            return False
        self.activation, self._stage = step.kind, _Stage.ACTIVATED
        for row, value in zip((Row.LOW, Row.HIGH, Row.SLOPE, Row.OFFSET), step[1:], strict=True):
            self.table[row] = value
        return True
