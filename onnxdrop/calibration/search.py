"""Choosing sites and a rate for a model without dropout of its own, on few rows and few samples."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from onnxdrop.calibration.stored import Trial
from onnxdrop.engine.estimate import Floats
from onnxdrop.errors import ModelError
from onnxdrop.passes.sites import Share

MOST_ROWS = 256
MOST_SAMPLES = 12
RATES = (0.02, 0.05, 0.1, 0.2, 0.35, 0.5)
FIRST_RATE = 0.1
DEFAULT_COST = 10.0


class Placement(NamedTuple):
    """A value for `sites`, and its cost in plain passes, if that is known."""

    sites: str
    passes: float | None


def placements(
    shares: Sequence[Share], samples: int, max_cost: float | None, notices: list[str]
) -> tuple[list[Placement], list[Placement]]:
    """The head, the last blocks and the whole model, cheapest first: those within the limit, and those over it."""
    nested = [share for share in shares if share.spec in ("head", "auto") or "last=" in share.spec]
    # Nested placements of one size are the same placement. The shortest name for it comes last, and stays.
    distinct = {share.sites: share for share in sorted(nested, key=lambda share: (-len(share.spec), share.spec))}
    # An unknown share counts as the whole model, which is the most that it can be.
    costs = [
        (round(1 + (samples - 1) * (1 if share.work is None else share.work), 2), share.spec)
        for _, share in sorted(distinct.items())
    ]
    cheapest, spec = min(costs)
    if max_cost is None and cheapest > DEFAULT_COST:
        notices.append(f"even the cheapest sites, {spec}, cost about {cheapest:.1f} plain passes.")
    elif max_cost is not None and cheapest > max_cost:
        raise ModelError(
            f"the cheapest sites, {spec}, cost about {cheapest:g} plain passes at {samples} samples, but the limit is "
            f"{max_cost:g}. Raise --max-cost, or lower --samples."
        )
    limit = max(DEFAULT_COST, cheapest) if max_cost is None else max_cost
    return (
        [Placement(spec, cost) for cost, spec in costs if cost <= limit],
        [Placement(spec, cost) for cost, spec in costs if cost > limit],
    )


def search(
    candidates: Sequence[Placement], rate: float | None, losses_of: Callable[[str, float], Floats]
) -> tuple[Trial, list[Trial]]:
    """The winner, and every trial. `candidates` come cheapest first, and `losses_of` gives each row's log loss.

    The sites are compared at one rate. The cheapest within a standard error of the best wins, because on so few rows
    the best is often luck. Unless `rate` is given, it then climbs RATES, or descends them, while the loss falls.
    """
    first = FIRST_RATE if rate is None else rate
    losses = [losses_of(candidate.sites, first) for candidate in candidates]
    trials = [
        Trial(candidate.sites, first, candidate.passes, float(each.mean()))
        for candidate, each in zip(candidates, losses, strict=True)
    ]
    lowest = min(losses, key=lambda each: each.mean())
    best = next(trial for trial, each in zip(trials, losses, strict=True) if _close(each - lowest))
    if rate is None:
        start = RATES.index(FIRST_RATE)
        for ladder in (RATES[start + 1 :], RATES[start - 1 :: -1]):
            for step in ladder:
                loss = float(losses_of(best.sites, step).mean())
                trials.append(Trial(best.sites, step, best.passes, loss))
                if best.log_loss is None or loss >= best.log_loss:
                    break
                best = trials[-1]
            if best.rate != FIRST_RATE:
                break
    return best, trials


def _close(excess: Floats) -> bool:
    return bool(excess.mean() <= excess.std(ddof=1) / math.sqrt(len(excess)))
