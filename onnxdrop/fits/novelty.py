"""How far a row lies from the calibration's rows, in the model's last features."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Final, Self

import numpy as np
from msgspec import Meta
from onnx import TensorProto

from onnxdrop.errors import InputError
from onnxdrop.fits.conformal import ROUNDING, Amount, Conformal, Count
from onnxdrop.fits.fit import run_live
from onnxdrop.graph.flow import Tape
from onnxdrop.signature import Array
from onnxdrop.tasks.common.estimate import Floats

MOST_ROWS, MOST_VALUES = 2048, 1 << 21
# A share of the usual length. It keeps the direction and the logarithm of a short vector steady.
_SOFTENING: Final = 0.1
_CHUNK: Final = 512
# Each point of a pooled bank is the mean of at least so many rows.
POOLED_ROWS: Final = 10


@dataclass(frozen=True)
class Novelty:
    """Features f, of length r, are the point [f / (r + floor), log(1 + r / floor)]: a direction and a size.

    The direction alone would miss a row that is far out of range. A row's novelty is the distance to the nearest
    point of the bank.

    Attributes:
        tensor: where the model has the features.
        threshold: a row is novel beyond it, which a row like the calibration's is with the chance `false_alarm`.
        bank: little-endian float16 [rows, width + 1].
        pooled: its points are means over rows, as the features are the input in another form.
    """

    tensor: str
    width: Count
    floor: Annotated[float, Meta(gt=0, le=1e300)]
    false_alarm: Annotated[float, Meta(gt=0, lt=1)]
    threshold: Amount
    bank: bytes
    pooled: bool | None = None

    def __post_init__(self) -> None:
        if not self.bank or len(self.bank) % (2 * self.width + 2) or not np.isfinite(self._points).all():
            raise ValueError("the bank is cut short, or not finite")

    @classmethod
    def fit(cls, tensor: str, features: Array, false_alarm: float) -> Self:
        """The first rows are the bank. Their distances to each other set the threshold, so no other row is used up.

        A new row could only shorten those distances. So the rate holds, as it does in full conformal prediction.
        """
        width = features.shape[1]
        kept = features[: min(MOST_ROWS, MOST_VALUES // width)].astype(np.float64)
        floor = _SOFTENING * float(np.median(np.linalg.norm(kept, axis=1))) or 1.0
        exact = run_live(_write_points, {"features": kept, "floor": floor})["points"]
        false_alarm = _attainable(false_alarm, len(kept))
        novelty = cls(tensor, width, floor, false_alarm, 0, exact.astype("<f2").tobytes())
        bank = novelty._points
        squares = (exact**2).sum(axis=1)[:, None] + (bank**2).sum(axis=1) - 2 * exact @ bank.T
        np.fill_diagonal(squares, np.inf)
        nearest = np.linalg.norm(exact - bank[squares.argmin(axis=1)], axis=1)
        return replace(novelty, threshold=Conformal.fit(nearest).threshold(round(1 - false_alarm, 12)))

    @classmethod
    def fit_pooled(cls, tensor: str, features: Array, false_alarm: float) -> Self | None:
        """Half of the rows give the bank, in which no row can be found again, and the others the threshold."""
        width = features.shape[1]
        kept = features[: 2 * POOLED_ROWS * min(MOST_ROWS, MOST_VALUES // width)].astype(np.float64)
        pooled, tested = kept[: len(kept) // 2], kept[len(kept) // 2 :]
        if len(pooled) < POOLED_ROWS:
            return None
        floor = _SOFTENING * float(np.linalg.norm(pooled, axis=1).mean()) or 1.0
        points = run_live(_write_points, {"features": pooled, "floor": floor})["points"]
        bank = np.stack([group.mean(axis=0) for group in _neighbours(points)]).astype("<f2")
        false_alarm = _attainable(false_alarm, len(tested))
        novelty = cls(tensor, width, floor, false_alarm, 0, bank.tobytes(), pooled=True)
        distances = Conformal.fit(novelty.measure(tested)["novelty"])
        return replace(novelty, threshold=distances.threshold(round(1 - false_alarm, 12)))

    @property
    def rows(self) -> int:
        return len(self._points)

    def measure(self, features: Array) -> dict[str, Array]:
        """`novelty` and `novel`, by row."""
        if features.shape[1] != self.width:
            raise InputError(
                f"the calibration knows {self.width} features in {self.tensor!r}, but these rows give "
                f"{features.shape[1]}. Give rows of the calibrated shape, or calibrate with --no-novelty."
            )
        parts = [
            run_live(_write, {"features": features[at : at + _CHUNK], **self._parameters})
            for at in range(0, len(features), _CHUNK)
        ]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def write(self, tape: Tape, features: str) -> dict[str, str]:
        given = {name: tape.constant(value, np.float64) for name, value in self._parameters.items() if name != "bank"}
        bank = tape.op("Cast", tape.constant(self._parameters["bank"], np.float16), to=TensorProto.DOUBLE)
        return _write(tape, {"features": features, "bank": bank, **given})

    @functools.cached_property
    def _points(self) -> Floats:
        return np.frombuffer(self.bank, "<f2").reshape(-1, self.width + 1).astype(np.float64)

    @functools.cached_property
    def _parameters(self) -> dict[str, Array]:
        limit = self.threshold * (1 + ROUNDING) + ROUNDING
        halves = (self._points**2).sum(axis=1) / 2
        return {"bank": self._points, "halves": halves, "floor": np.array(self.floor), "limit": np.array(limit)}


def _attainable(false_alarm: float, rows: int) -> float:
    return max(false_alarm, math.ceil(1e4 / (rows + 1)) / 1e4)


def _neighbours(points: Floats) -> list[Floats]:
    """Groups of at least POOLED_ROWS, by halving along the axis on which the points vary most."""
    if len(points) < 2 * POOLED_ROWS:
        return [points]
    ordered = points[np.argsort(points[:, points.var(axis=0).argmax()], kind="stable")]
    return [group for half in np.array_split(ordered, 2) for group in _neighbours(half)]


def _write_points(tape: Tape, given: Mapping[str, str]) -> dict[str, str]:
    op, features, floor = tape.op, given["features"], given["floor"]
    length = op("Add", op("Sqrt", tape.reduce("ReduceSum", op("Mul", features, features), 1, keep=True)), floor)
    return {"points": op("Concat", op("Div", features, length), op("Log", op("Div", length, floor)), axis=1)}


def _write(tape: Tape, given: Mapping[str, str]) -> dict[str, str]:
    op, points = tape.op, _write_points(tape, given)["points"]
    closeness = op("Sub", op("Gemm", points, given["bank"], transB=1), given["halves"])
    # The product finds the neighbour, and a difference then gives its distance without cancellation.
    gap = op("Sub", points, op("Gather", given["bank"], op("ArgMax", closeness, axis=1, keepdims=0)))
    distance = op("Sqrt", tape.reduce("ReduceSum", op("Mul", gap, gap), 1))
    return {"novelty": distance, "novel": op("Not", op("Less", distance, given["limit"]))}
