"""Whatever is decided from the data is decided here, once for a run, on rows from all over its input.

The rows that are sampled for that are handed back, so that the run need not sample them again.
"""

import bisect
import contextlib
import hashlib
import math
import pickle
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Final

import numpy as np

from onnxdrop.batch import Batch
from onnxdrop.data.source import Source, spread_ranks
from onnxdrop.engine.engine import Engine, Estimates, Feeds
from onnxdrop.engine.layout import TOGETHER
from onnxdrop.errors import ModelError, NotANumberError
from onnxdrop.notices import Notices
from onnxdrop.options.sampling import AUTO
from onnxdrop.predict import batching
from onnxdrop.predict.accuracy import CHECKED_ROWS, Rounding
from onnxdrop.predict.loop import Loop, Stretch
from onnxdrop.predict.predictor import Outcome, Predictor, Request
from onnxdrop.predict.tiles.cutting import surveyed_tiles
from onnxdrop.runtime.providers import EXACT
from onnxdrop.signature import Array, token_mask_of
from onnxdrop.tasks.common.damage import Damage
from onnxdrop.tasks.common.task import Passes

RATES: Final = (0.2, 0.1, 0.05, 0.02, 0.01, 0.005, 0.002, 0.001)
# A small model's rows cost little, so it gets more of them: as many as make so many weights.
FEWEST_ROWS, _MOST_ROWS, _WEIGHTS = 16, 256, 1 << 28
# Large rows hold many answers each, so fewer of them are enough.
_MOST_VALUES: Final = 1 << 20

Surveyed = tuple[Predictor, list[Outcome]]


class WreckedError(ModelError):
    """No usual rate leaves the answers standing."""


def has_questions(predictor: Predictor) -> bool:
    task = predictor.whole_task
    return _checks_rate(predictor) or _checks_precision(predictor) or bool(task and not task.is_reduced)


def survey(predictor: Predictor, source: Source, request: Request) -> Surveyed:
    """The predictor for a run over this source."""
    # A few more rows add little to those that a sampler has seen.
    is_known = source.total < FEWEST_ROWS <= predictor.decided.rate_rows and not predictor.whole_task
    if is_known or not has_questions(predictor):
        return decide(predictor, [], request)
    engine = predictor.engine
    first, layout = batching.first_rows(engine, source)
    if batching.is_inseparable(layout):
        batches = next(batching.windows(engine, source, Notices(), predictor.options.runtime.batch_size))
    else:
        spread = source.spread(rows_to_survey(predictor, first)) or [first]
        batches = [part for batch in spread for part in batching.cut(engine, batch, Notices())]
    return decide(predictor, [batch for batch in batches if not batch.errors], request)


def rows_to_survey(predictor: Predictor, like: Batch) -> int:
    engine = predictor.engine
    given = (math.prod(value.shape) // len(like.rows) for value in like.inputs.values())
    made = (math.prod(size or 1 for size in each.shape) for each in engine.layout(like.inputs).outputs.values())
    by_cost = min(max(_WEIGHTS // max(engine.weights, 1), FEWEST_ROWS), _MOST_ROWS)
    fewest = max(task.fewest_surveyed for task in engine.tasks.values())
    return max(min(_MOST_VALUES // max(1, *given, *made), by_cost), fewest)


def spread_of(predictor: Predictor, batch: Batch, most: int | None = None) -> Batch:
    """Rows from all over one batch, if they can run without the others."""
    layout, most = predictor.engine.layout(batch.inputs), most or rows_to_survey(predictor, batch)
    if layout.rows == TOGETHER or layout.whole or len(batch.rows) <= most:
        return batch
    chosen = np.argpartition(spread_ranks(np.arange(len(batch.rows))), most - 1)[:most]
    return batch.take(np.sort(chosen), predictor.engine.inputs)


def first_of(predictor: Predictor, batches: Sequence[Batch], most: int) -> list[Batch]:
    """About so many rows of the first of these batches."""
    chosen = []
    for batch in batches:
        if most > 0:
            chosen.append(spread_of(predictor, batch, most))
            most -= len(chosen[-1].rows)
    return chosen


def decide(predictor: Predictor, batches: Sequence[Batch], request: Request) -> Surveyed:
    """The predictor that these rows call for, and their outcomes under it, as far as it took any."""
    if any(batch.scenes is not None for batch in batches):
        fewest = predictor.whole_task.fewest_surveyed if predictor.whole_task else 1
        tiles = list(surveyed_tiles(predictor.engine, batches, fewest)) if has_questions(predictor) else []
        return decide(predictor, tiles, request)[0], []
    decided = replace(predictor.decided, is_final=True)
    outcomes: list[Outcome] = []
    notices = Notices(decided.notices)
    if predictor.whole_task and not predictor.whole_task.is_reduced and batches:
        passes = (each for batch in batches for each in _plain_passes(predictor.engine, batch))
        decided = replace(decided, whole_task=predictor.whole_task.decided(passes))
    predictor = predictor.with_decided(decided)
    if _checks_rate(predictor) and batches:
        rate, outcomes = _find_rate(predictor, batches, request, notices)
        decided = replace(decided, rate=rate, rate_rows=decided.rate_rows + sum(len(batch.rows) for batch in batches))
        predictor = predictor.with_decided(decided)
    predictor = predictor.with_decided(replace(decided, notices=tuple(notices)))
    return with_precision_checked(predictor, batches, request), outcomes


def with_precision_checked(predictor: Predictor, batches: Sequence[Batch], request: Request) -> Predictor:
    if not (_checks_precision(predictor) and batches):
        return predictor
    batches = list(surveyed_tiles(predictor.engine, batches, 1))
    decided, notices = predictor.decided, Notices(predictor.decided.notices)
    rows = decided.precision_rows + _check_precision(predictor, batches, request, notices)
    if rows >= CHECKED_ROWS:
        # The engine in float32 is kept from call to call only until so many rows are checked.
        predictor.engine.keep(None)
    return predictor.with_decided(replace(decided, precision_rows=rows, notices=tuple(notices)))


def _plain_passes(engine: Engine, batch: Batch) -> list[Passes]:
    """Without those that hold NaN, which are the run's to report."""
    passes = [(given, next(outputs)) for given, outputs in engine.plain_passes(batch.inputs, len(batch.rows))]
    return [(given, iter([outputs])) for given, outputs in passes if all(np.all(v < np.inf) for v in outputs.values())]


def _sample(
    predictor: Predictor,
    batches: Sequence[Batch],
    request: Request,
    estimator: Callable[[Feeds, Array, bool], Estimates],
) -> list[Outcome]:
    loop, stretch = Loop(predictor, replace(request, estimator=estimator, plain_too=False), skips=True), Stretch()
    for batch in batches:
        with contextlib.suppress(NotANumberError):
            loop.run(batch, stretch)
    # What is left of rows that mix could not be completed.
    return [] if stretch.failed else stretch.outcomes


def _compare(predictor: Predictor, damage: Damage, feeds: Feeds, before: Estimates, after: Estimates) -> None:
    mask = token_mask_of(feeds, predictor.engine.inputs)
    for name in before:
        damage.add(name, predictor.task_of(name).compare(before[name], after[name], mask))


def _try(
    predictor: Predictor, batches: Sequence[Batch], request: Request, plains: dict[bytes, Estimates], **changes: Any
) -> tuple[str | None, list[Outcome]]:
    """What dropout does to the answers under these other settings, and the rows' outcomes if a run would give them.

    `plains` keeps the plain passes for the next try, by the digest of their inputs.
    """
    base, task, damage = predictor.engine, predictor.whole_task, Damage()
    settings = replace(base.asked, **changes)
    if not base.prepared.noise:
        engine = base.with_settings(settings)

        def beside_plain(feeds: Feeds, ids: Array, keep_samples: bool) -> Estimates:
            if (key := _digest(feeds)) in plains:
                sampled = engine.estimate(feeds, ids, task, keep_samples=keep_samples)
            else:
                sampled, plains[key] = engine.estimate_beside_plain(feeds, ids, task, keep_samples=keep_samples)
            _compare(predictor, damage, feeds, plains[key], sampled)
            return sampled

        outcomes = _sample(predictor, batches, request, beside_plain)
        return damage.describe(), outcomes

    # Two new engines draw the same noise in the same runs, so that only dropout tells them apart.
    on, off = (
        Engine(base.model, replace(settings, fixed_noise=True, sure=None, tolerance=None), base) for _ in range(2)
    )

    def under_the_same_noise(feeds: Feeds, ids: Array, keep_samples: bool) -> Estimates:
        sampled = on.estimate(feeds, ids, task, keep_samples=keep_samples)
        _compare(predictor, damage, feeds, off.estimate_plain(feeds, ids, task), sampled)
        return sampled

    _sample(predictor, batches, request, under_the_same_noise)
    return damage.describe(), []


def _digest(feeds: Feeds) -> bytes:
    return hashlib.sha256(pickle.dumps([np.asarray(values) for values in feeds.values()])).digest()


def _checks_rate(predictor: Predictor) -> bool:
    """A caller's rate is checked too, if the sites are not theirs."""
    return predictor.rate_is_open or (predictor.engine.prepared.placed and not predictor.options.sampling.calibrated)


def _find_rate(
    predictor: Predictor, batches: Sequence[Batch], request: Request, notices: Notices
) -> tuple[float | None, list[Outcome]]:
    """The present rate if the answers stand, and else the largest of RATES at which they do."""
    plains: dict[bytes, Estimates] = {}
    damage, outcomes = _try(predictor, batches, request, plains)
    if not damage:
        if predictor.options.sampling.rate == AUTO and predictor.decided.rate is None:
            notices.add("rate", "--rate auto keeps each site's usual rate: the answers stand.")
        return predictor.decided.rate, outcomes

    if not predictor.rate_is_open:
        notices[:] = [each for each in notices if each.code != "wrecked"]
        notices.add("wrecked", f"at this --rate, {damage}. Without the option, one is chosen at which they stand.")
        return None, outcomes

    base, sites = predictor.engine, predictor.engine.prepared.sites
    standing: list[tuple[Engine, list[Outcome]]] = []
    lower = [rate for rate in RATES if any(site.rate is None or rate < site.rate for site in sites)]

    def stands(rate: float) -> bool:
        found, outcomes = _try(predictor, batches, request, plains, rate=rate)
        if not found:
            standing[:] = [(base.with_settings(replace(base.asked, rate=rate)), outcomes)]
        return not found

    # Less dropout is taken to do less harm.
    if (at := bisect.bisect_left(lower, True, key=stands)) == len(lower):
        way_out = _fewer_sites(predictor, batches, request, plains)
        raise WreckedError(f"dropout wrecks the model's answers: {damage}. {way_out}")
    notices[:] = [each for each in notices if each.code != "rate"]
    # For a model that had no dropout, any rate is a choice. The metadata has it.
    if not base.prepared.basis.had_no_dropout or predictor.options.sampling.rate == AUTO:
        notices.add("rate", f"chose {lower[at]:g} as the rate. At a higher one, {damage}. --rate sets another.")
    # The last rate that stood is the highest.
    [(engine, outcomes)] = standing
    base.keep(engine)
    return lower[at], outcomes


def _fewer_sites(
    predictor: Predictor, batches: Sequence[Batch], request: Request, plains: dict[bytes, Estimates]
) -> str:
    for fewer in ("head", "auto,last=1"):
        with contextlib.suppress(ModelError):
            if not _try(predictor, batches, request, plains, sites=fewer, rate=None)[0]:
                return f"No usual rate saves them, but they stand with --sites {fewer}."
    return (
        "No usual rate saves them. Choose other --sites, which `onnxdrop inspect` lists, or do without dropout: "
        "`onnxdrop calibrate --method one-pass`."
    )


def _checks_precision(predictor: Predictor) -> bool:
    """A calibration has fitted what its precision does. A model's own noise would hide it."""
    engine = predictor.engine
    is_reduced = engine.device.precision != EXACT and not engine.settings.calibrated and not engine.prepared.noise
    return is_reduced and predictor.decided.precision_rows < CHECKED_ROWS


def _check_precision(predictor: Predictor, batches: Sequence[Batch], request: Request, notices: Notices) -> int:
    """Sample a quarter of a survey in float32 too, under the same masks, and return the number of those rows."""
    engine, task = predictor.engine, predictor.whole_task
    exact = engine.with_settings(replace(engine.asked, precision=EXACT, sure=None, tolerance=None))
    rounding, damage = Rounding(engine.device.precision), Damage()

    def beside_exact(feeds: Feeds, ids: Array, keep_samples: bool) -> Estimates:
        wanted = exact.estimate(feeds, ids, task, keep_samples=keep_samples)
        found = engine.estimate_in_full(feeds, ids, task)
        _compare(predictor, damage, feeds, wanted, found)
        for name in wanted:
            rounding.add(name, predictor.task_of(name), found[name], wanted[name])
        return wanted

    rows = sum(len(batch.rows) for batch in batches)
    chosen = first_of(predictor, batches, max(min(rows, rows_to_survey(predictor, batches[0])) // 4, CHECKED_ROWS))
    _sample(predictor, chosen, request, beside_exact)
    if found := damage.describe():
        raise ModelError(
            f"{engine.device.precision} changes the model's answers: beside float32, {found}. Give --precision exact."
        )
    notices.merge(rounding.notices())
    return sum(len(batch.rows) for batch in chosen)
