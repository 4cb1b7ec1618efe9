"""Every fit is tuned on half the rows, takes conformal scores from the rest, and is applied as a graph."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx import TensorProto

from onnxdrop.calibration.conformal import Conformal, rows_needed
from onnxdrop.engine.estimate import Floats
from onnxdrop.engine.sessions import compiled
from onnxdrop.errors import InputError
from onnxdrop.graph.flow import Tape
from onnxdrop.signature import Array

Ints = NDArray[np.int64]
# Class indices [rows], or target values [rows, targets].
Labels = NDArray[Any]

FEWEST_TUNING_ROWS = 10
# Many rows can tie at a limit, as saturated probabilities do. Rounding elsewhere must not push them all past it.
ROUNDING = 1e-6


class Raw(NamedTuple):
    """Uncalibrated predictions: the two fields that a fit `reads`, as [rows, columns]. One pass has a spread of 0."""

    center: Floats
    spread: Floats

    def take(self, rows: NDArray[Any]) -> "Raw":
        return Raw(self.center[rows], self.spread[rows])


@dataclass(frozen=True)
class Fit(ABC):
    """A calibration of one task, with one label a row. Live runs, exports and evaluation all apply it by `write`."""

    task: ClassVar[str]
    reads: ClassVar[tuple[str, str]]
    conformal: Conformal

    @classmethod
    @abstractmethod
    def fit(cls, raw: Raw, labels: Labels, tuning: Ints, held_out: Ints, rival: Raw | None = None) -> Self:
        """`rival` is the method that `raw` is compared with."""

    @classmethod
    @abstractmethod
    def tuned_losses(cls, raw: Raw, labels: Labels) -> Floats:
        """Each row's log loss, under the fit that suits these same rows best."""

    @classmethod
    @abstractmethod
    def against_chance(cls, raw: Raw, labels: Labels) -> str | None:
        """What shows that the model knows nothing of these labels, if anything does."""

    @abstractmethod
    def notices(self, raw: Raw, labels: Labels, tuning: Ints, coverage: float) -> list[str]: ...

    @abstractmethod
    def parameters(self, coverage: float) -> dict[str, ArrayLike]: ...

    @staticmethod
    @abstractmethod
    def write(tape: Tape, given: Mapping[str, str], single: bool) -> dict[str, str]:
        """The calibrated fields as tables, from `center`, `spread` and the parameters. `single` is for one column."""

    def apply(self, raw: Raw, coverage: float) -> dict[str, Array]:
        return self.run(raw, self.parameters(coverage))

    @classmethod
    def run(cls, raw: Raw, parameters: Mapping[str, ArrayLike]) -> dict[str, Array]:
        feeds = {name: np.asarray(value, np.float64) for name, value in {**raw._asdict(), **parameters}.items()}
        return _session(cls.write, tuple(feeds), raw.center.shape[1] == 1)(feeds)


@functools.cache
def _session(write: Any, names: tuple[str, ...], single: bool) -> Callable[[Mapping[str, Array]], dict[str, Array]]:
    given = {name: name for name in names}
    return compiled(lambda tape: write(tape, given, single), dict.fromkeys(names, TensorProto.DOUBLE))


def count_true(tape: Tape, flags: str) -> str:
    return tape.reduce("ReduceSum", tape.op("Cast", flags, to=TensorProto.INT64), 1)


def fewest_rows(coverage: float) -> int:
    """The fewest rows that `split` leaves enough of on both sides."""
    return 2 * max(FEWEST_TUNING_ROWS, rows_needed(coverage))


def check_rows(rows: int, needed: int, coverage: float) -> None:
    if rows < needed:
        advice = " or ask for a lower --coverage" if rows_needed(coverage) > FEWEST_TUNING_ROWS else ""
        raise InputError(
            f"{rows} labelled rows are too few: a coverage of {coverage} needs at least {needed}, since the rows that "
            f"tune the fit cannot also set its threshold. Give more rows{advice}; a few hundred give steady results."
        )


def split(rows: Ints, seed: int) -> tuple[Ints, Ints]:
    """Random, disjoint halves: the tuning rows and the held-out rows."""
    shuffled = np.random.default_rng(seed % 2**64).permutation(rows)
    return shuffled[: len(rows) // 2], shuffled[len(rows) // 2 :]
