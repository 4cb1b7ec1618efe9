"""Choosing sites and a rate for a model without dropout of its own, on few rows and few samples."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnxdrop.errors import ModelError
from onnxdrop.fits.stored import Trial
from onnxdrop.notices import Notices
from onnxdrop.passes.sites import Share
from onnxdrop.predict import survey
from onnxdrop.tasks.common.estimate import Floats

MOST_ROWS = 256
# An image costs more than a row of a table, and its many pixels tell more.
MOST_IMAGES = 32
MOST_SAMPLES = 12
RATES = (0.02, 0.05, 0.1, 0.2, 0.35, 0.5)
DEFAULT_COST = 10.0


class Placement(NamedTuple):
    """A value for `sites`, its cost in plain passes if that is known, and the same sites with their trained rates."""

    sites: str
    passes: float | None
    as_trained: str | None = None

    def trial(self, rate: float, at_trained_rates: bool) -> Trial:
        if at_trained_rates and self.as_trained:
            return Trial(self.as_trained, None, self.passes, None)
        return Trial(self.sites, rate, self.passes, None)


def cost(work: float | None, samples: int) -> float:
    """In plain passes. An unknown share of the work counts as the whole model, which is the most that it can be."""
    return round(1 + (samples - 1) * (1 if work is None else work), 2)


def sure_within(probs: Floats, passes: float, max_cost: float, notices: Notices) -> float:
    """The highest `sure` at which rows like these cost at most `max_cost`: a pass each, and `passes` if sampled."""
    sureness = np.sort(probs.max(axis=1) if probs.shape[1] > 1 else np.maximum(probs, 1 - probs)[:, 0])
    # Rounded down, so that rows which tie at the limit stay unsampled on every machine.
    sure = math.floor(float(sureness[int(len(sureness) * (max_cost - 1) / passes)]) * (1e6 - 0.5)) / 1e6
    notices.add(
        "cost",
        f"sampling every row costs about {passes:g} plain passes, so to keep to {max_cost:g} only rows under a "
        f"confidence of {sure:g} are sampled: {np.mean(sureness < sure):.0%} of the tuning rows.",
    )
    return sure


def placements(
    shares: Sequence[Share], samples: int, max_cost: float | None, notices: Notices, may_skip: bool = False
) -> tuple[list[Placement], list[Placement]]:
    """The head, the last blocks and the whole model, cheapest first: those within the limit, and those over it.

    With `may_skip`, the cheapest is always within it.
    """
    nested = [share for share in shares if share.spec in ("head", "auto") or "last=" in share.spec]
    # Nested placements of one size are the same placement. The shortest name for it comes last, and stays.
    distinct = {share.sites: share for share in sorted(nested, key=lambda share: (-len(share.spec), share.spec))}
    costs = [(cost(share.work, samples), share.spec) for _, share in sorted(distinct.items())]
    cheapest, spec = min(costs)
    if max_cost is None and cheapest > DEFAULT_COST:
        notices.add("cost", f"even the cheapest sites, {spec}, cost about {cheapest:.1f} plain passes.")
    elif max_cost is not None and cheapest > max_cost and not may_skip:
        raise ModelError(
            f"the cheapest sites, {spec}, cost about {cheapest:g} plain passes at {samples} samples, but the limit is "
            f"{max_cost:g}. Raise --max-cost, or lower --samples."
        )
    limit = max(max_cost or DEFAULT_COST, cheapest)
    return (
        [Placement(spec, passes) for passes, spec in costs if passes <= limit],
        [Placement(spec, passes) for passes, spec in costs if passes > limit],
    )


def search(
    candidates: Sequence[Placement], first: float, climb: bool, losses_of: Callable[[str, float | None], Floats]
) -> tuple[Trial, list[Trial]]:
    """The winner, and every trial. `candidates` come cheapest first, and `losses_of` gives each row's log loss.

    The sites are compared at the rate `first`, or with `climb` at their trained rates if they have any. The cheapest
    within a standard error of the best wins, because on so few rows the best is often luck. With `climb`, it then
    climbs RATES, or descends them, while the loss falls.
    """
    planned = [candidate.trial(first, at_trained_rates=climb) for candidate in candidates]
    losses = [losses_of(trial.sites, trial.rate) for trial in planned]
    trials = [replace(trial, log_loss=float(each.mean())) for trial, each in zip(planned, losses, strict=True)]
    lowest = min(losses, key=lambda each: each.mean())
    at = next(at for at, each in enumerate(losses) if _close(each - lowest))
    best, sites = trials[at], candidates[at].sites
    if climb:
        above = sorted({rate for rate in (*RATES, *survey.RATES) if rate > first})
        for ladder in (above, [rate for rate in RATES[::-1] if rate < first]):
            for step in ladder:
                loss = float(losses_of(sites, step).mean())
                trials.append(Trial(sites, step, best.passes, loss))
                if best.log_loss is None or loss >= best.log_loss:
                    break
                best = trials[-1]
            if best is not trials[at]:
                break
    return best, trials


def _close(excess: Floats) -> bool:
    return bool(excess.mean() <= excess.std(ddof=1) / math.sqrt(len(excess)))
