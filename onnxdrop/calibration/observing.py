"""Running the model over the rows, with dropout and without, and keeping what the fits and metrics need."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np

from onnxdrop.calibration.classifier import of_labels, scores
from onnxdrop.calibration.examples import Examples
from onnxdrop.calibration.features import MOST_FEATURES
from onnxdrop.calibration.fits import Ints, Raw
from onnxdrop.calibration.places import Places, Tally, class_axis_of, classes_last
from onnxdrop.calibration.problem import Problem
from onnxdrop.calibration.tables import centers, from_estimate
from onnxdrop.engine.estimate import Estimate, Floats, rows_first
from onnxdrop.engine.layout import Layout
from onnxdrop.engine.monte_carlo import MonteCarlo, layout_of, plain_with_taps, sampler_for, settings_of, task_of
from onnxdrop.engine.settings import Settings
from onnxdrop.errors import InputError, ModelError
from onnxdrop.model_io import Model
from onnxdrop.pipeline.rows import Rows
from onnxdrop.signature import Array
from onnxdrop.tasks import Task

Progress = Callable[[float], None]


@dataclass(frozen=True)
class Observed:
    """Both kinds of prediction, in the rows' order, and the seconds that each took.

    Attributes:
        convergence: the uncalibrated log loss or RMSE, by the number of samples used. Empty unless asked for.
        features: the mean of the sampler's first tap, if it has one of a fixed, bounded size.
        energy: minus the log of the sum of the exponentials of a plain pass's logits, if those can be had.
        tallies: for pixels or tokens, the exact counts of the sampled and of the plain answers.
    """

    sampled: Raw
    plain: Raw
    seconds: Floats
    convergence: dict[int, float]
    features: Array | None
    energy: Floats | None
    tallies: tuple[Array, ...] = ()

    def before(self, other: "Observed") -> "Observed":
        """With the other's rows after these."""

        def joined(one: Array | None, two: Array | None) -> Array | None:
            return None if one is None or two is None or one.shape[1:] != two.shape[1:] else np.concatenate([one, two])

        raws = Raw.join([self.sampled, other.sampled]), Raw.join([self.plain, other.plain])
        return Observed(
            *raws, self.seconds, {}, joined(self.features, other.features), joined(self.energy, other.energy)
        )


@dataclass
class _Passes:
    """Runs the rows, or those at the positions `only`, and gives each batch's positions, estimate and plain outputs.

    Attributes:
        row_bytes: what the caller holds for a row, which sizes the batches.
        seconds: what sampling and the plain passes took, if there are both.
    """

    sampler: MonteCarlo
    examples: Examples
    only: Ints | None
    plain_too: bool
    progress: Progress
    row_bytes: int = 0
    seconds: Floats = field(default_factory=lambda: np.zeros(2))

    def __len__(self) -> int:
        return self.examples.count if self.only is None else len(self.only)

    def of(self, output: str, keep_samples: bool = False) -> Iterator[tuple[Ints, Estimate, dict[str, Array]]]:
        sampler, source = self.sampler, self.examples.source
        windows = Rows(sampler, []).windows(source, held=lambda rows: rows * self.row_bytes, only=self.only)
        for batch in chain.from_iterable(windows):
            start, passed = time.perf_counter(), {}
            found = sampler.run(batch.inputs, batch.rows, keep_samples, lambda done: self.progress(done / len(self)))
            middle = time.perf_counter()
            if self.plain_too:
                passed = plain_with_taps(sampler, batch.inputs)
                self.seconds += (middle - start, time.perf_counter() - middle)
            yield batch.rows, found[output], passed


def with_taps(model: Model, settings: Settings, problem: Problem, taps: tuple[str, ...]) -> MonteCarlo:
    """A sampler with these taps, or with those of `settings` if they would change what a row is."""

    def outline(layout: Layout) -> object:
        return layout.inputs, layout.rows, bool(layout.whole)

    with contextlib.suppress(ModelError, InputError):
        sampler = sampler_for(model, replace(settings, taps=taps))
        if outline(layout_of(sampler, problem.first)) == outline(problem.layout):
            return sampler
    return sampler_for(model, settings)


def observe(
    sampler: MonteCarlo,
    problem: Problem,
    examples: Examples,
    progress: Progress,
    *,
    converge: bool = False,
    only: Ints | None = None,
    logits: str | None = None,
    plain_too: bool = True,
) -> Observed:
    """For all rows, or just the samples of those at the positions `only`. `converge` needs the problem's own rows.

    `progress` gets the share of the rows done since its last call. `logits` is the output or tap that has them.
    Without `plain_too`, the samples stand for the plain pass. For pixels or tokens, the predictions are those of the
    problem's sample, and `converge` asks for the tallies in its stead: every sample of every pixel is too much to hold.
    """
    passes = _Passes(sampler, examples, only, plain_too and only is None, progress)
    if problem.places:
        return _observe_places(passes, problem, problem.places, converge)
    output, settings = problem.output, settings_of(sampler)
    task, features, energies = task_of(sampler, output), [], []
    counts = sorted({round(each) for each in np.geomspace(1, sampler.samples, 16).tolist()}) if converge else []
    positions, sampled, plain, totals = [], [], [], np.zeros(len(counts))
    passes.row_bytes = 8 * problem.columns * (sampler.samples if converge else 8)
    for rows, estimate, passed in passes.of(output, keep_samples=converge):
        positions.append(rows)
        sampled.append(from_estimate(estimate, output, problem.fit.head))
        features += [tap.astype(np.float32) for tap in estimate._taps[:1] if tap.shape[1] <= MOST_FEATURES]
        if passed:
            axis, whole = estimate.row_axis, from_estimate(estimate, output)
            center = centers(_as_table(passed[output], axis, whole), task)
            plain.append(sampled[-1] if settings.one_pass else problem.fit.read(center, np.zeros_like(whole.spread)))
            if logits:
                values = _as_table(passed[logits], axis, whole).astype(np.float64)
                # One logit is the difference of two.
                values = values if values.shape[1] > 1 else values * [-0.5, 0.5]
                energies.append(-np.logaddexp.reduce(values, axis=1))
        if converge:
            totals += _running_losses(estimate, problem, task, rows, counts)
    rows = np.concatenate(positions)
    order = np.argsort(rows) if only is None else np.argsort(rows)[np.isin(np.sort(rows), only)]
    joined = [_joined(parts, rows, output).take(order) for parts in (sampled, plain or sampled)]
    means = totals / len(passes) if problem.classes else np.sqrt(totals / len(passes))
    table = np.concatenate(features) if len({each.shape[1] for each in features}) == 1 else None
    table = table[order] if table is not None and len(table) == len(rows) and np.isfinite(table).all() else None
    energy = np.concatenate(energies)[order] if energies else None
    convergence = dict(zip(counts, means.tolist(), strict=True))
    return Observed(joined[0], joined[1], passes.seconds, convergence, table, energy)


def _observe_places(passes: _Passes, problem: Problem, places: Places, counted: bool) -> Observed:
    output, task = problem.output, task_of(passes.sampler, problem.output)
    tallies = [Tally(places, problem.columns) for _ in range(2 * counted)]
    tables: list[Floats] = []
    spread = np.zeros((len(places.owner), 1))
    for rows, estimate, passed in passes.of(output):
        fields, axis = rows_first(estimate), class_axis_of(estimate)
        passes.row_bytes = sum(values.nbytes for values in fields.values()) // len(rows)
        # Both are [rows, *places, classes]: the mean probabilities, and what a plain pass gives.
        found = [classes_last(fields["probs"], axis)]
        if passed:
            values, rows_at = passed[output], estimate.row_axis
            found.append(classes_last(values[None] if rows_at is None else np.moveaxis(values, rows_at, 0), axis))
        tables = tables or [np.zeros((len(spread), found[0].shape[-1])) for _ in found]
        _check_places(found, tables[0].shape[1], rows, output)
        for at, row in enumerate(rows.tolist()):
            part, cells = places.located(row, found[0].shape[1:-1])
            spread[part, 0] = fields["mutual_information"][at][cells]
            for table, values in zip(tables, found, strict=True):
                table[part] = values[at][cells]
            if tallies:
                truth = places.truth.classes(row)
                tallies[0].add(row, truth, _likeliest(found[0][at], None))
                tallies[1].add(row, truth, _likeliest(found[1][at], task))
    sampled = Raw(tables[0], spread)
    differs = passes.plain_too and not settings_of(passes.sampler).one_pass
    plain = Raw(centers(tables[1], task), 0 * spread) if differs else sampled
    if passes.only is not None:
        sampled = plain = sampled.take(places.of(passes.only))
    return Observed(sampled, plain, passes.seconds, {}, None, None, tuple(each.counts for each in tallies))


def _check_places(found: Sequence[Array], columns: int, rows: Ints, output: str) -> None:
    if found[0].shape[-1] != columns:
        raise ModelError(f"the classes of output {output!r} differ between rows, so it cannot be calibrated.")
    # A logit of minus infinity is no fault.
    sound = np.all([(values < np.inf).all(axis=tuple(range(1, values.ndim))) for values in found], axis=0)
    if not sound.all():
        raise InputError(
            f"output {output!r} is NaN or infinite on row {rows[~sound].min()} (counting from 0). Check its input, "
            "or leave it out."
        )


def _likeliest(values: Array, task: Task | None) -> Array:
    """The class at each place, from probabilities or from the values of a `task`, with the classes last."""
    if values.shape[-1] > 1:
        return np.asarray(values.argmax(axis=-1))
    return np.asarray((values if task is None else centers(values, task))[..., 0] > 0.5, np.int64)


def _as_table(values: Array, row_axis: int | None, like: Raw) -> Array:
    return (values if row_axis is None else np.moveaxis(values, row_axis, 0)).reshape(like.center.shape)


def _joined(parts: Sequence[Raw], rows: Ints, output: str) -> Raw:
    if len({part.center.shape[1] for part in parts}) > 1:
        raise ModelError(f"the size of output {output!r} differs between rows, so it cannot be calibrated.")
    raw = Raw.join(parts)
    if len(bad := rows[~np.isfinite(np.hstack([each for each in raw if each is not None])).all(axis=1)]):
        raise InputError(
            f"output {output!r} is NaN or infinite on {len(bad)} of {len(rows)} rows, first on row {bad.min()} "
            "(counting from 0). Check the inputs of those rows, or leave them out."
        )
    return raw


def _running_losses(estimate: Estimate, problem: Problem, task: Task, rows: Ints, counts: Sequence[int]) -> Floats:
    """For each count, the rows' total log loss or squared error, with the mean of so many samples."""
    kept, labels = rows_first(estimate)["samples"], problem.labels[rows]
    sums = centers(np.nan_to_num(kept.reshape(*kept.shape[:2], -1)), task).cumsum(axis=1)
    used, unsampled = np.maximum(estimate.samples_used, 1), (estimate.samples_used == 0)[:, None]
    center = from_estimate(estimate, problem.output).center
    means = (np.where(unsampled, center, of_labels(sums, n - 1) / n[:, None]) for n in np.minimum.outer(counts, used))
    if problem.classes:
        return np.array([of_labels(scores(Raw(mean, mean)), labels).sum() for mean in means])
    return np.array([((problem.fit.read(mean, mean).center - labels) ** 2).mean(axis=1).sum() for mean in means])


def idle_notices(tolerance: float | None, min_samples: int | None) -> list[str]:
    return ["--min-samples has no effect without --tolerance."] if tolerance is None and min_samples else []
