"""Running the model over the rows, with dropout and without, and keeping what the fits and metrics need."""

import time
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from onnxdrop.calibration import labels as label_forms
from onnxdrop.calibration import outputs
from onnxdrop.calibration.fits import Ints, Labels
from onnxdrop.calibration.outputs import Raw
from onnxdrop.calibration.rows import Inputs, PathLike, Piece, Rows, open_labelled
from onnxdrop.data import ReadOptions
from onnxdrop.errors import ModelError, OptionError
from onnxdrop.mc.estimate import Estimate, Floats
from onnxdrop.mc.monte_carlo import MonteCarlo

Progress = Callable[[float], None]

# Bounds the rows in a piece, so that its kept samples stay small.
MOST_SAMPLED_VALUES = 2**22
# A whole run that is this brief is timed again: one stall would swamp it.
BRIEF_SECONDS = 0.1


@dataclass(frozen=True, kw_only=True)
class Problem:
    """One output of a model, and labelled rows that fit it. `columns` counts its classes or targets."""

    output: str
    task: str
    columns: int
    rows: Rows
    labels: Labels


@dataclass(frozen=True, kw_only=True)
class Observed:
    """Both kinds of prediction, in the rows' order, and the seconds that each took.

    Attributes:
        convergence: the uncalibrated log loss or RMSE, by the number of samples used. Empty unless asked for.
    """

    sampled: Raw
    plain: Raw
    sampled_seconds: float
    plain_seconds: float
    convergence: dict[int, float]


def only_output(output: str | None) -> list[str] | None:
    """`output` as MonteCarlo's `outputs`."""
    if not isinstance(output, str | None):
        raise OptionError(f"output must be the name of one output, but is {output!r:.60}.")
    return None if output is None else [output]


def choose_output(sampler: MonteCarlo) -> str:
    """The only output, or else the only one that is a classifier's."""
    classifiers = [name for name in sampler.outputs if sampler.tasks[name] == "classification"]
    for names in (list(sampler.outputs), classifiers):
        if len(names) == 1:
            return names[0]
    raise ModelError(f"the model has the outputs {list(sampler.outputs)}. Name the labelled one with --output-name.")


def pose(
    sampler: MonteCarlo,
    inputs: Inputs,
    labels: ArrayLike | PathLike,
    options: ReadOptions | None,
    class_names: Sequence[str] | None,
    notices: list[str],
) -> Problem:
    """Read and check everything, at the cost of sampling one row."""
    output = choose_output(sampler)
    task = outputs.check_task(sampler.tasks[output], output)
    rows, written = open_labelled(inputs, labels, sampler.inputs, options, notices)
    first = next(rows.pieces(1))
    columns = outputs.from_estimate(sampler.run(first.inputs)[output], output).center.shape[1]
    encoded = label_forms.encode(written, rows.count, task, columns, class_names, notices)
    return Problem(output=output, task=task, columns=columns, rows=rows, labels=encoded)


def observe(
    sampler: MonteCarlo, problem: Problem, rows: Rows, progress: Progress, *, converge: bool = False
) -> Observed:
    """`progress` gets the share of `rows` done since its last call. `converge` needs the problem's own rows."""
    output, kind = problem.output, sampler.output_kind(problem.output)
    counts = _sample_counts(sampler.samples) if converge else []
    positions, sampled, plain, seconds, totals = [], [], [], np.zeros(2), np.zeros(len(counts))
    # Sessions are built on first use, which is no part of what a row costs.
    first = next(rows.pieces(1))
    sampler.run(first.inputs)
    sampler.run_plain(first.inputs)
    for piece in rows.pieces(piece_size(sampler, problem)):
        start = time.perf_counter()
        estimate = sampler.run(
            piece.inputs, row_ids=piece.rows, keep_samples=converge, progress=lambda done: progress(done / rows.count)
        )[output]
        middle = time.perf_counter()
        one_pass = sampler.run_plain(piece.inputs)[output]
        seconds += (middle - start, time.perf_counter() - middle)
        if converge and len(piece.rows) == rows.count and seconds.sum() < BRIEF_SECONDS:
            seconds = np.array([_least_seconds(run, piece) for run in (sampler.run, sampler.run_plain)])
        positions.append(piece.rows)
        sampled.append(outputs.from_estimate(estimate, output))
        plain.append(outputs.from_pass(outputs.as_table(one_pass, estimate.row_axis, output), problem.task, kind))
        if converge:
            totals += _running_losses(estimate, problem, kind, piece.rows, counts).sum(axis=1)
    means = totals / rows.count if problem.task == "classification" else np.sqrt(totals / rows.count)
    return Observed(
        sampled=in_order(sampled, positions, output),
        plain=in_order(plain, positions, output),
        sampled_seconds=float(seconds[0]),
        plain_seconds=float(seconds[1]),
        convergence=dict(zip(counts, means.tolist(), strict=True)),
    )


def _least_seconds(run: Callable[[Any], object], piece: Piece) -> float:
    return min(timeit.repeat(lambda: run(piece.inputs), number=1, repeat=3))


def piece_size(sampler: MonteCarlo, problem: Problem) -> int:
    return max(MOST_SAMPLED_VALUES // (sampler.samples * problem.columns), 1)


def in_order(parts: Sequence[Raw], positions: Sequence[Ints], output: str) -> Raw:
    """Join the pieces' predictions by rising position. NaN and infinity are refused."""
    if len({part.center.shape[1] for part in parts}) > 1:
        raise ModelError(f"the size of output {output!r} differs between rows, so it cannot be calibrated.")
    joined = Raw(*(np.concatenate(field) for field in zip(*parts, strict=True)))
    rows = np.concatenate(positions)
    outputs.check_finite(joined, rows, output)
    return joined.take(np.argsort(rows))


def _sample_counts(samples: int) -> list[int]:
    return sorted({round(count) for count in np.geomspace(1, samples, 16).tolist()})


def _running_losses(estimate: Estimate, problem: Problem, kind: str, rows: Ints, counts: Sequence[int]) -> Floats:
    """[counts, rows]: the log loss or squared error of the mean of each row's first samples."""
    assert estimate.samples is not None
    values = np.stack([outputs.as_table(sample, estimate.row_axis, problem.output) for sample in estimate.samples])
    labels = problem.labels[rows]
    if problem.task == "classification":
        log_probs = outputs.log_probabilities(np.nan_to_num(values), kind)
        values = np.exp(log_probs[:, np.arange(len(rows)), labels])[..., None]
    used = np.minimum(np.array(counts)[:, None], estimate.samples_used)
    means = np.take_along_axis(values.cumsum(axis=0), used[..., None] - 1, axis=0) / used[..., None]
    losses: Floats = (
        -np.log(means[..., 0]) if problem.task == "classification" else ((means - labels) ** 2).mean(axis=2)
    )
    return losses


def idle_notices(tolerance: float | None, min_samples: int | None) -> list[str]:
    return ["--min-samples has no effect without --tolerance."] if tolerance is None and min_samples else []


def chance_notices(problem: Problem, plain: Raw) -> list[str]:
    """Labels that are shifted or named in another order look like a model that knows nothing."""
    if problem.task == "classification":
        predicted = plain.center.argmax(axis=1)
        shares = [np.bincount(each, minlength=problem.columns) / len(each) for each in (predicted, problem.labels)]
        chance, accuracy = float(shares[0] @ shares[1]), float(np.mean(predicted == problem.labels))
        if accuracy >= chance + 2 * np.sqrt(chance * (1 - chance) / len(predicted)):
            return []
        finding = f"gets {accuracy:.0%} of the rows right, where chance gets {chance:.0%}"
    elif np.mean((problem.labels - plain.center) ** 2) <= problem.labels.var(axis=0).mean():
        return []
    else:
        finding = "predicts the labels worse than their mean does"
    return [f"the model {finding}. Check that the labels match the rows, and the model's classes or units."]
