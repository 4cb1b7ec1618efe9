"""How unlike the calibration's rows a row is, by the model's last features and its logits."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Final, Self, TypeVar

import numpy as np
from msgspec import Meta
from onnx import TensorProto

from onnxdrop.errors import InputError
from onnxdrop.fits.conformal import ROUNDING, Amount, Conformal, Count, Finite
from onnxdrop.fits.features import Features
from onnxdrop.fits.fit import Ints, run_live
from onnxdrop.fits.pooling import POOLED_ROWS, clipped, main_axes
from onnxdrop.graph.flow import Tape
from onnxdrop.signature import Array
from onnxdrop.tasks.common.estimate import Floats

# The statistics are of at most so many rows and values.
_MOST_ROWS, _MOST_VALUES = 4096, 1 << 22
# A share of the usual length. It keeps the direction and the logarithm of a short vector steady.
_SOFTENING: Final = 0.1
_CHUNK: Final = 512
_STORED: Final = np.dtype("<f4")
# A spread under this share of the values' size is rounding.
_LEAST_SPREAD: Final = 1e-4
# The order of `Statistics.usual` and `Statistics.spread`. Without logits there is only the first two.
_SCORES: Final = ("distance", "size", "cosine", "energy", "entropy")
_WITHOUT_LOGITS: Final = 2
# The size counts only from so many standard deviations on, and then steeply, since the distance dilutes it.
_FAR_SIZE, _SIZE_UNIT = 3.0, 0.5
_Positive = Annotated[float, Meta(gt=0, le=1e300)]
_T = TypeVar("_T")


@dataclass(frozen=True)
class Statistics:
    """All that is kept of the rows. Each is over at least POOLED_ROWS, and the arrays are little-endian float32.

    Attributes:
        centre: the mean point, and `axes` [axes, width + 1] the directions in which a gap from it counts less.
        features: [2, width], their mean and their unit. That is 1, unless they are the input's own columns.
        logits: [2, classes], the mean and the standard deviation of each, once a row's own mean is taken off.
        usual: what is taken off each score, and `spread` what it is then divided by.
    """

    centre: bytes
    axes: bytes
    features: bytes
    usual: tuple[Finite, ...]
    spread: tuple[_Positive, ...]
    logits: bytes | None = None


@dataclass(frozen=True)
class Novelty:
    """Features f, of length r, are the point [f / (r + floor), log(1 + r / floor)]: a direction and a size.

    The direction alone would miss a row that is far out of range. Novelty is the sum of the softplus of some
    standardised scores. Two are the point's Mahalanobis distance, and how far off its size is. A classifier adds its
    logits' energy and entropy, and how little the features' departure from their mean speaks for any class.

    Attributes:
        tensor: where the model has the features, and `logits` where it has those.
        threshold: a row is novel beyond it, which a row like the calibration's is with the chance `false_alarm`.
        bank: a calibration 2 has points in place of `statistics`, as little-endian float16 [rows, width + 1]. Its
            novelty is the plain distance to the nearest.
    """

    tensor: str
    width: Count
    floor: _Positive
    false_alarm: Annotated[float, Meta(gt=0, lt=1)]
    threshold: Amount
    logits: str | None = None
    statistics: Statistics | None = None
    bank: bytes | None = None

    def __post_init__(self) -> None:
        kept = self.statistics
        scores = len(_SCORES) if self.logits else _WITHOUT_LOGITS
        if (kept is None) == (self.bank is None) or bool(self.logits) != bool(kept and kept.logits):
            raise ValueError("novelty should have either statistics, with those of its logits, or a bank")
        try:
            is_sound = all(each.size and np.isfinite(each).all() for each in self._parameters.values())
        except ValueError:
            is_sound = False
        if not is_sound or (kept and not len(kept.usual) == len(kept.spread) == scores):
            raise ValueError(f"the {'statistics of novelty are' if kept else 'bank is'} cut short, or not finite")

    @classmethod
    def fit(cls, where: Features, taps: Sequence[Array], halves: tuple[Ints, Ints], false_alarm: float) -> Self | None:
        """The tuning rows give the statistics, and the held-out rows the threshold. None: too few rows differ."""
        (tuning, held_out), width = halves, taps[0].shape[1]
        tuning = tuning[: min(_MOST_ROWS, _MOST_VALUES // width)]
        # Copies of one row would make a mean of many that is that row.
        tuning = tuning[np.sort(np.unique(taps[0][tuning], axis=0, return_index=True)[1])]
        if len(tuning) < POOLED_ROWS:
            return None
        # Rows lie closer to a summary that they are part of, so spare ones give the usual distance if they can.
        spare = len(tuning) // 4 if len(tuning) >= 4 * POOLED_ROWS else 0
        features = taps[0][tuning[spare:]].astype(np.float64)
        mean = clipped(features).mean(axis=0)
        unit = np.ones(width) if where.is_hidden else _spread(clipped(features))
        features = features if where.is_hidden else (features - mean) / unit
        floor = _SOFTENING * float(clipped(np.linalg.norm(features, axis=1)).mean()) or 1.0
        points = clipped(run_live(_write_points, {"features": features, "floor": floor})["points"])
        logits = None
        if len(taps) > 1:
            centred = clipped(run_live(_write_logits, {"logits": taps[1][tuning]}, taps[1].shape[1] == 1)["centred"])
            logits = _packed([centred.mean(axis=0), _spread(centred)])
        scores = len(_SCORES) if logits else _WITHOUT_LOGITS
        centre, axes = _packed(points.mean(axis=0)), _packed(main_axes(points))
        kept = Statistics(centre, axes, _packed([mean, unit]), (0.0,) * scores, (1.0,) * scores, logits)
        novelty = cls(where.tensor, width, floor, false_alarm, 0, where.logits if logits else None, kept)

        found = novelty._run([tap[tuning] for tap in taps])["scores"]
        usual, spread = found.mean(axis=0), _spread(found)
        usual[0], spread[0] = found[: spare or None, 0].mean(), _spread(found[: spare or None])[0]
        usual[1], spread[1] = np.multiply([_FAR_SIZE, _SIZE_UNIT], math.hypot(usual[1], spread[1]))
        kept = replace(kept, usual=tuple(usual.tolist()), spread=tuple(spread.tolist()))
        novelty = replace(novelty, statistics=kept)
        false_alarm = max(false_alarm, math.ceil(1e4 / (len(held_out) + 1)) / 1e4)
        ordinary = Conformal.fit(novelty.measure([tap[held_out] for tap in taps])["novelty"])
        return replace(novelty, false_alarm=false_alarm, threshold=ordinary.threshold(round(1 - false_alarm, 12)))

    @property
    def taps(self) -> tuple[str, ...]:
        """The tensors whose means `measure` and `write` take."""
        return (self.tensor, self.logits) if self.logits else (self.tensor,)

    def measure(self, taps: Sequence[Array]) -> dict[str, Array]:
        """`novelty` and `novel`, by row."""
        if taps[0].shape[1] != self.width:
            raise InputError(
                f"the calibration knows {self.width} features in {self.tensor!r}, but these rows give "
                f"{taps[0].shape[1]}. Give rows of the calibrated shape, or calibrate with --no-novelty."
            )
        found = self._run(taps)
        return {name: found[name] for name in ("novelty", "novel")}

    def write(self, tape: Tape, taps: Sequence[str]) -> dict[str, str]:
        given = self._fed(taps)
        for name, values in self._parameters.items():
            stored = {"points": np.float16 if self.bank else np.float32, "axes": np.float32}.get(name, np.float64)
            given[name] = tape.op("Cast", tape.constant(values, stored), to=TensorProto.DOUBLE)
        found = _write(tape, given, self._has_one_logit)
        return {name: found[name] for name in ("novelty", "novel")}

    def _fed(self, taps: Sequence[_T]) -> dict[str, _T]:
        return {"features": taps[0], "logits": taps[1]} if self.logits else {"features": taps[0]}

    def _run(self, taps: Sequence[Array]) -> dict[str, Array]:
        chunks = ([tap[at : at + _CHUNK] for tap in taps] for at in range(0, len(taps[0]), _CHUNK))
        parts = [run_live(_write, self._fed(chunk) | self._parameters, self._has_one_logit) for chunk in chunks]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    @property
    def _has_one_logit(self) -> bool:
        return self._parameters.get("logit_mean", np.empty(0)).size == 1

    @functools.cached_property
    def _parameters(self) -> dict[str, Array]:
        """ValueError: an array is cut short."""
        found = {"floor": np.array(self.floor), "limit": np.array(self.threshold * (1 + ROUNDING) + ROUNDING)}
        if (kept := self.statistics) is None:
            points = np.frombuffer(self.bank or b"", "<f2").reshape(-1, self.width + 1).astype(np.float64)
            return found | {"points": points, "halves": (points**2).sum(axis=1) / 2}
        mean, unit = _unpacked(kept.features, 2, self.width)
        found |= {"points": _unpacked(kept.centre, 1, self.width + 1), "axes": _unpacked(kept.axes, -1, self.width + 1)}
        found |= {"mean": mean, "usual": np.array(kept.usual), "spread": np.array(kept.spread)}
        if (unit != 1).any():
            found["unit"] = unit
        if kept.logits:
            found["logit_mean"], found["logit_spread"] = _unpacked(kept.logits, 2, -1)
        return found


def _packed(values: Array | Sequence[Array]) -> bytes:
    return np.asarray(values, _STORED).tobytes()


def _unpacked(data: bytes, *shape: int) -> Floats:
    return np.frombuffer(data, _STORED).reshape(shape).astype(np.float64)


def _spread(table: Floats) -> Floats:
    """Each column's standard deviation. One that hardly varies gets a small part of its size, and one of zeros 1."""
    size = np.abs(table).mean(axis=0)
    return np.where(size > 1e-30, np.maximum(table.std(axis=0), _LEAST_SPREAD * size), 1)


def _length(tape: Tape, rows: str) -> str:
    return tape.op("Sqrt", _squared_length(tape, rows))


def _squared_length(tape: Tape, rows: str) -> str:
    return tape.reduce("ReduceSum", tape.op("Mul", rows, rows), 1, keep=True)


def _write_points(tape: Tape, given: Mapping[str, str]) -> dict[str, str]:
    op, features, floor = tape.op, given["features"], given["floor"]
    length = op("Add", _length(tape, features), floor)
    return {"points": op("Concat", op("Div", features, length), op("Log", op("Div", length, floor)), axis=1)}


def _write_logits(tape: Tape, given: Mapping[str, str], single: bool) -> dict[str, str]:
    """One logit is the difference of two."""
    op, logits = tape.op, given["logits"]
    both = op("Mul", logits, tape.constant([-0.5, 0.5], np.float64)) if single else logits
    top = tape.reduce("ReduceMax", both, 1, keep=True)
    gaps = op("Sub", both, top)
    total = tape.reduce("ReduceSum", op("Exp", gaps), 1, keep=True)
    expected_gap = op("Div", tape.reduce("ReduceSum", op("Mul", op("Exp", gaps), gaps), 1, keep=True), total)
    return {
        "centred": logits if single else op("Sub", logits, tape.reduce("ReduceMean", logits, 1, keep=True)),
        "energy": op("Neg", op("Add", top, op("Log", total))),
        "entropy": op("Sub", op("Log", total), expected_gap),
    }


def _write_scores(tape: Tape, given: Mapping[str, str], single: bool) -> list[str]:
    """The first so many of _SCORES, each shaped [rows, 1]."""
    op, features = tape.op, given["features"]
    departure = op("Sub", features, given["mean"]) if "mean" in given else features
    if "unit" in given:
        features = departure = op("Div", departure, given["unit"])
    points = _write_points(tape, {**given, "features": features})["points"]
    nearest = given["points"]
    if "halves" in given:
        # The product finds the neighbour, and a difference then gives its distance without cancellation.
        closeness = op("Sub", op("Gemm", points, nearest, transB=1), given["halves"])
        nearest = op("Gather", nearest, op("ArgMax", closeness, axis=1, keepdims=0))
    gap = op("Sub", points, nearest)
    squared = _squared_length(tape, gap)
    if "axes" not in given:
        return [op("Sqrt", squared)]
    squared = op("Abs", op("Sub", squared, _squared_length(tape, op("Gemm", gap, given["axes"], transB=1))))
    found = [op("Sqrt", squared), op("Abs", op("Gather", gap, tape.size(features, 1), axis=1))]
    if "logits" not in given:
        return found
    read = _write_logits(tape, given, single)
    leads = op("Div", op("Sub", read["centred"], given["logit_mean"]), given["logit_spread"])
    lead = op("Abs", leads) if single else tape.reduce("ReduceMax", leads, 1, keep=True)
    # Up to a factor, the cosine between the departure and the last layer's weights for the class that it favours.
    cosine = op("Div", lead, op("Add", _length(tape, departure), op("Mul", given["floor"], tape.constant(0.01, float))))
    return [*found, op("Neg", cosine), read["energy"], read["entropy"]]


def _write(tape: Tape, given: Mapping[str, str], single: bool) -> dict[str, str]:
    op, number = tape.op, functools.partial(tape.constant, dtype=np.float64)
    scores = terms = op("Concat", *_write_scores(tape, given, single), axis=1)
    if "usual" in given:
        standard = op("Div", op("Sub", scores, given["usual"]), given["spread"])
        size = op("Abs", standard)
        # The softplus, with no exponential that can overflow.
        rounded = op("Log", op("Add", op("Exp", op("Neg", size)), number(1)))
        terms = op("Add", op("Mul", op("Add", standard, size), number(0.5)), rounded)
    novelty = tape.reduce("ReduceSum", terms, 1)
    return {"scores": scores, "novelty": novelty, "novel": op("Not", op("Less", novelty, given["limit"]))}
