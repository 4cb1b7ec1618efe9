"""Abstaining so that the error among answered rows is at most a chosen risk, by Learn then Test.

The tuning rows give limits on a row's doubt that would answer 1%, 2%, ... of rows. The held-out rows test each: is its
error rate under the risk? The tests run from strict to lenient. A few limits start with an equal share of the chance
of a false pass, and a test that passes hands its share on to the next (the fallback procedure). No share depends on the
risk, so a lower risk never answers more rows.
"""

import functools
import math
from dataclasses import dataclass
from typing import Annotated, Final, Self

import numpy as np
from msgspec import Meta

from onnxdrop.errors import InputError
from onnxdrop.fits.conformal import ROUNDING, Amount
from onnxdrop.signature import Array
from onnxdrop.tasks.common.estimate import Floats

CONFIDENCE: Final = 0.9
STEPS: Final = 100
STARTS: Final = (9, 29, 49, 69, 89)
LEVEL: Final = (1 - CONFIDENCE) / len(STARTS)
_NO_LIMIT: Final = 1e30
_Tally = Annotated[int, Meta(ge=0, le=2**27)]


@dataclass(frozen=True)
class RiskTable:
    """For each limit, the held-out rows under it that are not novel, and the wrong ones among those.

    Attributes:
        max_error: a regressor's answer is wrong if some target is off by more.
    """

    rows: _Tally
    limits: tuple[Amount, ...]
    answered: tuple[_Tally, ...]
    wrong: tuple[_Tally, ...]
    max_error: Amount | None = None

    def __post_init__(self) -> None:
        if {len(self.limits), len(self.answered), len(self.wrong)} != {STEPS}:
            raise ValueError(f"a table of risks should hold {STEPS} limits")
        if not all(wrong <= count <= self.rows for wrong, count in zip(self.wrong, self.answered, strict=True)):
            raise ValueError("a table of risks counts more rows than it has")

    @classmethod
    def fit(cls, tuning: Floats, held_out: Floats, wrong: Array, max_error: float | None) -> Self:
        """From the doubts of each half, which are infinite for novel rows, and whether each held-out row is wrong."""
        shares = np.arange(1, STEPS + 1) / STEPS
        limits = np.quantile(np.minimum(tuning, _NO_LIMIT), shares, method="higher") * (1 + ROUNDING) + 1e-300
        limits[-1] = _NO_LIMIT
        limits = np.minimum(limits, _NO_LIMIT)
        answered, errors = (np.searchsorted(np.sort(each), limits).tolist() for each in (held_out, held_out[wrong]))
        return cls(len(held_out), tuple(limits.tolist()), tuple(answered), tuple(errors), max_error)

    def step(self, risk: float) -> int | None:
        """The most lenient limit that passes."""
        return _step(self.wrong, self.answered, risk)

    def limit(self, risk: float) -> float:
        """Rows with less doubt are answered. None is, if no limit passes."""
        return 0.0 if (step := self.step(risk)) is None else self.limits[step]

    def check(self, risk: float) -> None:
        if self.step(risk) is not None:
            return
        hopeful = [at for at in STARTS if self.wrong[at] < risk * self.answered[at]]
        factor = min((_factor(self.wrong[at], self.answered[at], risk) for at in hopeful), default=math.inf)
        cause = (
            f"{2 * self.rows:,} labelled rows are too few to show it: at their error rate, it takes about "
            f"{float(f'{2 * self.rows * factor * 1.05:.2g}'):,.0f}"
            if factor < math.inf
            else "even the rows that the model is surest of are wrong about that often, so more rows would not help"
        )
        lowest = next((each / 200 for each in range(1, 200) if self.step(each / 200) is not None), None)
        raise InputError(
            f"a risk of {risk:g} cannot be guaranteed. {cause[0].upper()}{cause[1:]}. "
            + (f"These rows support --risk {lowest:g} or more." if lowest else "Leave out --risk.")
        )


def rows_needed(risk: float) -> int:
    """The fewest labelled rows, which are enough only if the model is right on all of them."""
    return 2 * math.ceil(math.log(LEVEL) / math.log1p(-risk) * STEPS / (STARTS[-1] + 1))


def at_most(wrong: int, rows: int, risk: float) -> float:
    """The chance of so few errors, or fewer, if each row is wrong with the chance `risk`."""
    counts = np.arange(wrong)
    steps = np.log((rows - counts) / (counts + 1) * (risk / (1 - risk)))
    return float(np.exp(rows * math.log1p(-risk) + np.append(0, steps.cumsum())).sum())


@functools.lru_cache(64)
def _step(wrong: tuple[int, ...], answered: tuple[int, ...], risk: float) -> int | None:
    best, level = None, 0.0
    for at in range(STEPS):
        level += LEVEL * (at in STARTS)
        if level and wrong[at] < risk * answered[at] and at_most(wrong[at], answered[at], risk) <= level:
            best = at
        else:
            level = 0.0
    return best


def _factor(wrong: int, answered: int, risk: float) -> float:
    """How many times as many rows, with the same error rate, would pass."""
    factors = (1.05**power for power in range(1, 140))
    return next((k for k in factors if at_most(round(wrong * k), round(answered * k), risk) <= LEVEL), math.inf)
