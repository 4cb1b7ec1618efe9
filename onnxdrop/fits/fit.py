"""Every fit is tuned on half the rows, takes conformal scores from the rest, and is applied as a graph."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx import TensorProto

from onnxdrop.engine.sessions import compiled
from onnxdrop.errors import InputError
from onnxdrop.fits.conformal import Conformal, rows_needed
from onnxdrop.fits.risk import RiskTable
from onnxdrop.graph.flow import Tape
from onnxdrop.notices import Notice
from onnxdrop.signature import Array
from onnxdrop.tasks.common.estimate import Floats

Ints = NDArray[np.int64]
# Class indices [rows], 0 or 1 for each of [rows, labels], or target values [rows, targets].
Labels = NDArray[Any]

FEWEST_TUNING_ROWS = 10


class Raw(NamedTuple):
    """Uncalibrated predictions: the two fields that a fit `reads`, as [rows, columns]. One pass has a spread of 0.

    `head` holds the columns in which a regressor tells of its own noise.
    """

    center: Floats
    spread: Floats
    head: Floats | None = None

    def take(self, rows: NDArray[Any]) -> "Raw":
        return Raw(self.center[rows], self.spread[rows], None if self.head is None else self.head[rows])

    @staticmethod
    def join(parts: Sequence["Raw"]) -> "Raw":
        return Raw(*(np.concatenate(field) for field in zip(*parts, strict=True) if field[0] is not None))


@dataclass(frozen=True)
class Fit(ABC):
    """A calibration of classes, labels or values. Runs and exports all apply it by `write`.

    Attributes:
        lenient: it is from before version 3, when a set could be empty, and a novel row was usually answered.
    """

    calibrator: ClassVar[str]
    reads: ClassVar[tuple[str, str]]
    # The value of --head, and the fields that then have fewer columns than the output.
    head: ClassVar[str | None] = None
    resized: ClassVar[tuple[str, ...]] = ()
    conformal: Conformal
    risk: RiskTable | None = field(default=None, kw_only=True)
    lenient: bool = field(default=False, kw_only=True)

    @property
    def ignores_mc_variance(self) -> bool:
        """It ignores the sampled spread, so only novelty finds a row far out of range: a head's noise need not."""
        return False

    @classmethod
    def read(cls, center: Floats, spread: Floats) -> Raw:
        """From the output's own columns."""
        return Raw(center, spread)

    @staticmethod
    def write_read(tape: Tape, given: Mapping[str, str], columns: int) -> dict[str, str]:
        """`read`, from the tensors `center` and `spread`."""
        return dict(given)

    @abstractmethod
    def wrong(self, raw: Raw, labels: Labels, max_error: float | None) -> Array | None:
        """By row, if that is defined."""

    @classmethod
    @abstractmethod
    def fit(
        cls, raw: Raw, labels: Labels, tuning: Ints, held_out: Ints, rival: Raw | None = None, owner: Ints | None = None
    ) -> Self:
        """`rival` is the method that `raw` is compared with. `owner` gives the row of each pixel or token."""

    @classmethod
    @abstractmethod
    def tuned_losses(cls, raw: Raw, labels: Labels) -> Floats:
        """Each row's log loss, under the fit that suits these same rows best."""

    @abstractmethod
    def notices(self, raw: Raw, labels: Labels, tuning: Ints, *, sampled: bool) -> list[Notice]: ...

    @abstractmethod
    def describe(self) -> str:
        """What was fitted, for the summary."""

    @abstractmethod
    def parameters(self, coverage: float) -> dict[str, ArrayLike]: ...

    @classmethod
    @abstractmethod
    def write(cls, tape: Tape, given: Mapping[str, str], single: bool) -> dict[str, str]:
        """The calibrated fields as tables, from `center`, `spread` and the parameters. `single` is for one column.

        They include `doubt`, a number for each row that is higher where the answer is likelier to be wrong.
        """

    def with_risk(
        self, raw: Raw, labels: Labels, tuning: Ints, held_out: Ints, novel: Array | None, max_error: float | None
    ) -> Self:
        if (wrong := self.wrong(raw.take(held_out), labels[held_out], max_error)) is None:
            return self
        doubt = self.doubt(raw) if novel is None else np.where(novel, np.inf, self.doubt(raw))
        return replace(self, risk=RiskTable.fit(doubt[tuning], doubt[held_out], wrong, max_error))

    def doubt(self, raw: Raw) -> Floats:
        return self.apply(raw, 0.5)["doubt"]

    def goal(self, coverage: float, risk: float | None) -> dict[str, ArrayLike]:
        """The parameters of `decide`."""
        return self.parameters(coverage) | ({"most_doubt": self.risk.limit(risk)} if risk and self.risk else {})

    def heeds_novelty(self, risk: float | None) -> bool:
        return not self.lenient or risk is not None or self.ignores_mc_variance

    @classmethod
    def decide(cls, tape: Tape, given: Mapping[str, str], single: bool) -> dict[str, str]:
        """As `write`. With `most_doubt`, that decides which rows abstain; those that are `novel` do too."""
        op, fields = tape.op, cls.write(tape, given, single)
        if "most_doubt" in given:
            fields["abstain"] = op("Not", op("Less", fields["doubt"], given["most_doubt"]))
        if "novel" in given:
            fields["abstain"] = op("Or", fields["abstain"], op("Cast", given["novel"], to=TensorProto.BOOL))
        return fields

    def apply(
        self, raw: Raw, coverage: float, risk: float | None = None, novel: Array | None = None
    ) -> dict[str, Array]:
        heeded = {"novel": novel} if novel is not None and self.heeds_novelty(risk) else {}
        return self.run(raw, self.goal(coverage, risk) | heeded)

    @classmethod
    def run(cls, raw: Raw, parameters: Mapping[str, ArrayLike]) -> dict[str, Array]:
        return run_live(cls.decide, {**raw._asdict(), **parameters}, raw.center.shape[1] == 1)


def run_live(
    write: Callable[..., Mapping[str, str]], given: Mapping[str, ArrayLike | None], *more: Hashable
) -> dict[str, Array]:
    """What `write(tape, names, *more)` would compute in an export, for these values as doubles."""
    feeds = {name: np.asarray(value, np.float64) for name, value in given.items() if value is not None}
    return _session(write, tuple(feeds), *more)(feeds)


@functools.cache
def _session(write: Any, names: tuple[str, ...], *more: Hashable) -> Callable[[Mapping[str, Array]], dict[str, Array]]:
    given = {name: name for name in names}
    return compiled(lambda tape: write(tape, given, *more), dict.fromkeys(names, TensorProto.DOUBLE))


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
