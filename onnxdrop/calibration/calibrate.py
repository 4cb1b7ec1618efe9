"""Fitting a calibration to labelled rows."""

import functools
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from onnxdrop import model_io
from onnxdrop.calibration import fingerprints, fits, search
from onnxdrop.calibration.calibration import Calibration
from onnxdrop.calibration.conformal import DEFAULT_COVERAGE, check_coverage
from onnxdrop.calibration.labels import check_class_names
from onnxdrop.calibration.observing import (
    Problem,
    Progress,
    chance_notices,
    idle_notices,
    in_order,
    observe,
    only_output,
    piece_size,
    pose,
)
from onnxdrop.calibration.outputs import Raw, from_estimate
from onnxdrop.calibration.rows import Inputs, PathLike
from onnxdrop.calibration.search import Placement
from onnxdrop.calibration.stored import Record, Sampling, Trial
from onnxdrop.data import ReadOptions
from onnxdrop.errors import OptionError
from onnxdrop.mc.estimate import Floats
from onnxdrop.mc.monte_carlo import MonteCarlo
from onnxdrop.passes.find import has_dropout
from onnxdrop.passes.sites import choose_sites, survey_sites

# What one trial of the search moves the progress by, as a share of the work that is left.
TRIAL_SHARE = 0.08
DEFAULT_MIN_SAMPLES = 6
FEW_EMPTY = 0.02


def calibrate(
    model: model_io.Source,
    inputs: Inputs,
    labels: ArrayLike | PathLike,
    *,
    coverage: float = DEFAULT_COVERAGE,
    max_cost: float | None = None,
    samples: int = 30,
    sites: str | None = None,
    rate: float | None = None,
    task: str | Mapping[str, str] = "auto",
    output: str | None = None,
    tolerance: float | None = None,
    min_samples: int | None = None,
    class_names: Sequence[str] | None = None,
    read_options: ReadOptions | None = None,
    seed: int | None = 0,
    threads: int | None = None,
    device: str = "cpu",
    progress: Progress | None = None,
) -> Calibration:
    """Fit MC dropout's uncertainty to rows that the model was not trained on.

    A random half of the rows chooses the sites and the rate, where the model and the arguments leave them open, and
    fits a temperature or a variance model. The other half sets the conformal thresholds.

    Args:
        inputs: arrays by input name, or the files that `onnxdrop.data.Source` reads with `read_options`.
        labels: an array, a file, or the name of a column of `inputs`. Classes are indices, or are in `class_names`.
        coverage: the default for `Calibration.apply`. The rows must be enough for it.
        max_cost: the most that the chosen sites may cost, in plain passes. By default 10, or the cheapest sites' cost.
        output: the output that the labels belong to, if there are several.
        progress: gets the share of the work done since its last call.

    The other arguments are MonteCarlo's. `seed` also splits the rows.
    """
    coverage, class_names = check_coverage(coverage), check_class_names(class_names)
    if max_cost is not None and not (isinstance(max_cost, Real) and max_cost >= 1):
        raise OptionError(f"the cost limit counts plain passes, so it must be at least 1, but is {max_cost!r}.")
    if not isinstance(sites, str | None):
        raise OptionError(f"sites must be one string, such as 'ffn=0.1,head', but is {sites!r}.")
    loaded = model_io.load(model)
    make = functools.partial(MonteCarlo, loaded, threads=threads, device=device)
    notices = idle_notices(tolerance, min_samples)
    min_samples = DEFAULT_MIN_SAMPLES if min_samples is None else min_samples
    adaptive: dict[str, Any] = {"tolerance": tolerance, "min_samples": min_samples}
    outputs = only_output(output)
    sampler = make(samples=samples, seed=seed, sites=sites, rate=rate, task=task, outputs=outputs, **adaptive)
    seed = sampler.seed

    sites, candidates, dearer = _open_choices(loaded, sites, rate, samples, max_cost, notices)
    problem = pose(sampler, inputs, labels, read_options, class_names, notices)
    fits.check_rows(problem.rows.count, fits.fewest_rows(coverage), coverage)
    tuning, held_out = fits.split(np.arange(problem.rows.count), seed)
    task = task if isinstance(task, str) else task.get(problem.output, "auto")
    task = sampler.tasks[problem.output] if task == "auto" else task
    make = functools.partial(make, seed=seed, task=task, outputs=[problem.output])

    advance, left = progress or (lambda _: None), 1.0
    trials: list[Trial] = []
    if candidates:
        del sampler  # Its sessions hold a copy of the weights.

        def losses_of(sites: str, rate: float) -> Floats:
            nonlocal left
            share, left = left * TRIAL_SHARE, left * (1 - TRIAL_SHARE)
            trial = make(samples=min(samples, search.MOST_SAMPLES), sites=sites, rate=rate)
            return _tuned_losses(trial, problem, tuning[: search.MOST_ROWS], lambda done: advance(done * share))

        best, trials = search.search(candidates, rate, losses_of)
        trials += [Trial(each.sites, trials[0].rate, each.passes, None) for each in dearer]
        sites, rate = best.sites, best.rate
        sampler = make(samples=samples, sites=sites, rate=rate, **adaptive)

    seen = observe(sampler, problem, problem.rows, lambda done: advance(done * left))
    fit = fits.fit(problem.task, seen.sampled, problem.labels, tuning, held_out, seen.plain)
    notices += [*problem.rows.notices, *sampler.notices, *chance_notices(problem, seen.plain)]
    notices += _fit_notices(fit, seen.sampled.take(tuning), problem.labels[tuning])
    notices += _set_notices(fit, seen.sampled, coverage)
    return Calibration(
        Record(
            model_hash=sampler.model_hash,
            output=problem.output,
            columns=problem.columns,
            rows=problem.rows.count,
            seed=seed,
            coverage=coverage,
            sampling=Sampling(
                task=task,
                samples=int(samples),
                sites=sites,
                rate=None if rate is None else float(rate),
                tolerance=None if tolerance is None else float(tolerance),
                min_samples=int(min_samples),
            ),
            search=tuple(trials),
            notices=tuple(dict.fromkeys(notices)),
            monte_carlo=fit,
            one_pass=fits.fit(problem.task, seen.plain, problem.labels, tuning, held_out, seen.sampled),
            fingerprints=fingerprints.pack(problem.rows.prints),
        )
    )


def _open_choices(
    model: model_io.Model,
    sites: str | None,
    rate: float | None,
    samples: int,
    max_cost: float | None,
    notices: list[str],
) -> tuple[str | None, list[Placement], list[Placement]]:
    """The sites as far as they are settled, the placements to search, and those that cost too much."""
    own = has_dropout(model)
    if sites is None and not own:
        shares = survey_sites(model.proto, own).shares
        within, over = (
            [each._replace(sites=_spelled_out(model, each.sites)) for each in group]
            for group in search.placements(shares, samples, max_cost, notices)
        )
        return None, within, over
    if max_cost is not None:
        notices.append(f"the cost limit has no effect: {'the sites are given' if sites else 'the model has dropout'}.")
    if sites is None:
        return "existing", [], []
    sites = sites if own else _spelled_out(model, sites)
    low, high = (choose_sites(model.proto, sites, each, own) for each in search.RATES[:2])
    # The model was trained with its own rates, and one `rate` would replace those too.
    is_open = rate is None and not low.existing and low.sites != high.sites
    return sites, [Placement(sites, None)] if is_open else [], []


def _spelled_out(model: model_io.Model, sites: str) -> str:
    """`auto` as the kinds that it stands for today, so that a stored calibration does not follow a later default."""
    limits = [item for item in sites.split(",") if item != "auto"]
    if not all(item.startswith("last=") for item in limits):
        return sites
    chosen = choose_sites(model.proto, sites, None, False).sites
    explicit = ",".join([*dict.fromkeys(site.kind for site in chosen), *limits])
    return explicit if choose_sites(model.proto, explicit, None, False).sites == chosen else sites


def _tuned_losses(sampler: MonteCarlo, problem: Problem, rows: fits.Ints, progress: Callable[[float], None]) -> Floats:
    parts, positions = [], []
    for piece in problem.rows.pieces(piece_size(sampler, problem), rows):
        estimates = sampler.run(piece.inputs, row_ids=piece.rows, progress=lambda done: progress(done / len(rows)))
        parts.append(from_estimate(estimates[problem.output], problem.output))
        positions.append(piece.rows)
    return fits.tuned_losses(problem.task, in_order(parts, positions, problem.output), problem.labels[np.sort(rows)])


def _set_notices(fit: fits.Fit, raw: Raw, coverage: float) -> list[str]:
    """An empty set for a row that the model is nearly sure of looks like a fault, unless it is announced."""
    if isinstance(fit, fits.RegressorFit):
        return []
    empty = float(np.mean(~fit.sets(fit.log_probs(raw), coverage).any(axis=1)))
    if empty < FEW_EMPTY:
        return []
    return [
        f"at a coverage of {coverage:g}, {empty:.0%} of the rows get an empty set, and abstain. "
        "For sets of several classes, ask for a coverage above the model's accuracy."
    ]


def _fit_notices(fit: fits.Fit, tuning: Raw, labels: fits.Labels) -> list[str]:
    if isinstance(fit, fits.RegressorFit):
        if any(fit.scale):
            return []
        return ["the samples' spread does not predict the errors, so all rows get intervals of one width."]
    errors = int((tuning.center.argmax(axis=1) != labels).sum())
    if errors >= fits.FEW_ERRORS:
        return []
    effect = "stays at 1" if fit.temperature == 1 else "is rough"
    return [f"the model is wrong on {errors} of the {len(labels)} tuning rows, so the temperature {effect}."]
