"""The numbers that a caller sets for sampling, and their checks."""

import math
import numbers
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

from onnxdrop.errors import OptionError

_MOST_THREADS: Final = 1024


@dataclass(frozen=True)
class Schedule:
    seed: int
    samples: int
    tolerance: float | None
    min_samples: int

    def stages(self) -> Iterator[range]:
        """The samples between two looks at the error. The looks are fixed, so that no batching can change a result."""
        start, stop = 0, self.samples if self.tolerance is None else min(self.min_samples, self.samples)
        while start < self.samples:
            yield range(start, stop)
            start, stop = stop, min(stop + max(2, stop // 4), self.samples)


def check_samples(samples: int, what: str = "samples") -> int:
    return _integer(what, samples, 2, 2**31 - 1, " A spread needs two samples; 30 is usual." * (what == "samples"))


def check_seed(seed: int) -> int:
    return _integer("seed", seed, -(2**63), 2**63 - 1)


def check_threads(threads: int | None) -> int | None:
    return None if threads is None else _integer("threads", threads, 1, _MOST_THREADS)


def check_tolerance(tolerance: float | None) -> float | None:
    if tolerance is not None and not (isinstance(tolerance, numbers.Real) and 0 < float(tolerance) < math.inf):
        raise OptionError(f"tolerance must be a number above 0, such as 0.005, but is {tolerance!r}.")
    return tolerance


def _integer(what: str, value: object, lowest: int, highest: int, advice: str = "") -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not lowest <= int(value) <= highest:
        raise OptionError(f"{what} must be an integer from {lowest} to {highest}, but is {value!r}.{advice}")
    return int(value)
