"""Fitting a calibration to labelled rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from onnxdrop import model_io
from onnxdrop.calibration import fingerprints, fits, reference, search
from onnxdrop.calibration.calibration import Calibration
from onnxdrop.calibration.conformal import DEFAULT_COVERAGE, check_coverage
from onnxdrop.calibration.examples import Examples, Inputs, PathLike
from onnxdrop.calibration.features import find_inner
from onnxdrop.calibration.novelty import DEFAULT_FALSE_ALARM
from onnxdrop.calibration.observing import Progress, idle_notices, observe, with_taps
from onnxdrop.calibration.places import PIXELS, check_ignore_index
from onnxdrop.calibration.problem import load_problem, only_output
from onnxdrop.calibration.recipe import MC, ONE_PASS, Recipe
from onnxdrop.calibration.search import Placement
from onnxdrop.calibration.stored import Record, Sampling, Trial
from onnxdrop.data import ReadOptions
from onnxdrop.data.labels import check_class_names, problem_of
from onnxdrop.data.source import how_read
from onnxdrop.engine import standing
from onnxdrop.engine.estimate import Floats
from onnxdrop.engine.keys import content_of
from onnxdrop.engine.monte_carlo import sampler_for, settings_of
from onnxdrop.engine.settings import AUTO, CONTENT, Settings
from onnxdrop.errors import ModelError, OptionError
from onnxdrop.passes.find import has_dropout
from onnxdrop.passes.sites import choose_sites, survey_sites
from onnxdrop.passes.sites.site import DEFAULT_RATE
from onnxdrop.passes.sites.survey import share_of_work
from onnxdrop.pipeline.opening import names_for
from onnxdrop.pipeline.rate import settle_rate

# What one trial of the search moves the progress by, as a share of the work that is left.
TRIAL_SHARE = 0.08
# A copy in the bank makes its row seem usual, so this share of repeated rows draws a notice.
FEW_REPEATS = 0.1
# Every row is this sure, so none is sampled.
_ANY = 1e-9


def calibrate(
    model: model_io.Source,
    inputs: Inputs,
    labels: ArrayLike | PathLike,
    *,
    coverage: float = DEFAULT_COVERAGE,
    max_cost: float | None = None,
    samples: int = 30,
    sites: str | None = None,
    rate: float | str | None = None,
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
    rows: int | str | None = None,
    row_keys: str | None = None,
    shared_masks: bool = False,
    sure: float | None = None,
    precision: str | None = None,
    method: str = MC,
    risk: float | None = None,
    max_error: float | None = None,
    sets: str = "lac",
    head: str | None = None,
    novelty: bool = True,
    false_alarm: float = DEFAULT_FALSE_ALARM,
    ignore_index: int | None = None,
) -> Calibration:
    """Fit MC dropout's uncertainty to rows that the model was not trained on.

    A random half of the rows chooses the sites and the rate, where the model and the arguments leave them open, and
    fits a temperature or a variance model. The other half sets the conformal thresholds.

    Args:
        inputs: arrays by input name, or the files that `onnxdrop.data.Source` reads with `read_options`.
        labels: an array, a file, or the name of a column of `inputs`. Classes are indices, or are in `class_names`.
            A model with a class for each pixel takes masks: a folder, or [rows, height, width]. One with a class for
            each token takes a list for each row, by token or by word.
        coverage: the default for `Calibration.apply`. The rows must be enough for it.
        max_cost: the most that the chosen sites may cost, in plain passes. By default 10, or the cheapest sites' cost.
            Where a classifier's sites cost more, `sure` is chosen so that the rows cost this on average.
        output: the output that the labels belong to, if there are several.
        progress: gets the share of the work done since its last call.
        method: "mc", or "one-pass" for a plain pass with no dropout.
        risk: the default for `Calibration.apply`: rows abstain so that the error among the others is at most this.
        max_error: a regressor's answer is wrong if it is off by more. A risk needs it.
        sets: "lac" for the smallest sets of classes, or "aps" for sets that are never empty.
        head: "mean-variance" or "quantiles", for a regressor whose output also tells of its noise.
        novelty: store a bank of the rows' features, to find unusual rows at the rate `false_alarm`.
        ignore_index: pixels or tokens with this label do not count, nor do negative ones. By default 255, if that
            is no class.

    The other arguments are MonteCarlo's. `seed` also splits the rows.
    """
    coverage, told, class_names = check_coverage(coverage), problem_of(class_names), check_class_names(class_names)
    ignore_index = check_ignore_index(ignore_index)
    if max_cost is not None and not (isinstance(max_cost, Real) and max_cost >= 1):
        raise OptionError(f"the cost limit counts plain passes, so it must be at least 1, but is {max_cost!r}.")
    if not isinstance(sites, str | None):
        raise OptionError(f"sites must be one string, such as 'ffn=0.1,head', but is {sites!r}.")
    recipe = Recipe(risk=risk, max_error=max_error, sets=sets, head=head, false_alarm=false_alarm)
    if method not in (MC, ONE_PASS):
        raise OptionError(f"method must be {MC} or {ONE_PASS}, but is {method!r}.")
    sampling = {"sites": sites, "rate": rate, "tolerance": tolerance, "sure": sure, "max-cost": max_cost}
    sampling |= {"samples": None if samples == Settings.samples else samples, "shared-masks": shared_masks or None}
    for flag in (flag for flag, value in sampling.items() if method == ONE_PASS and value is not None):
        raise OptionError(f"--method {ONE_PASS} draws no samples, so --{flag} has no effect. Leave one of them out.")
    task = "regression" if head and task == "auto" else task
    loaded = model_io.load(model)
    notices = idle_notices(tolerance, min_samples)
    settings = Settings.of(
        samples=samples, seed=seed, sites=sites, rate=rate, task=task, outputs=only_output(output), rows=rows,
        threads=threads, tolerance=tolerance, min_samples=min_samples, row_keys=row_keys, shared_masks=shared_masks,
        device=device, sure=sure, precision=precision, problem_type=told, watched=False, one_pass=method == ONE_PASS,
    )  # fmt: skip
    sampler = sampler_for(loaded, settings)
    class_names = names_for(settings.listed, class_names, read_options)
    problem = load_problem(sampler, inputs, labels, read_options, class_names, notices, head, ignore_index)
    recipe.check(problem)
    settings = settings_of(sampler)
    sites, rate = sites and str(settings.sites), None if isinstance(settings.rate, str) else settings.rate
    examples, truth, places = problem.examples, problem.labels, problem.places
    # A classifier can meet any limit above one pass, by sampling fewer rows.
    may_skip = problem.classes and not places and sure is None and max_cost is not None and max_cost > 1
    sites, candidates, dearer, passes = (
        (None, [], [], None)
        if settings.one_pass
        else _open_choices(loaded, sites, rate, samples, max_cost, may_skip, notices)
    )
    fits.check_rows(len(problem.rows), fits.fewest_rows(coverage), coverage)
    tuning, held_out = fits.split(problem.rows, settings.seed)
    task = task if isinstance(task, str) else task.get(problem.output, "auto")
    task = sampler.tasks[problem.output] if task == "auto" else task
    settings = replace(settings, task=task, outputs=[problem.output])

    advance, left = progress or (lambda _: None), 1.0
    trials: list[Trial] = []
    del sampler  # Its sessions hold a copy of the weights.
    if candidates:
        first = _first_rate(loaded, replace(settings, sites=candidates[-1].sites), examples) if rate is None else rate
        few = np.sort(tuning[: search.MOST_IMAGES if problem.over == PIXELS else search.MOST_ROWS])

        def losses_of(sites: str, rate: float) -> Floats:
            nonlocal left
            share, left = left * TRIAL_SHARE, left * (1 - TRIAL_SHARE)
            brief = replace(settings, samples=min(samples, search.MOST_SAMPLES), sites=sites, rate=rate, tolerance=None)
            seen = observe(sampler_for(loaded, brief), problem, examples, lambda done: advance(done * share), only=few)
            losses = problem.fit.tuned_losses(seen.sampled, truth[problem.entries(few)])
            return places.by_row(losses, places.of(few)) if places else losses

        best, trials = search.search(candidates, first, rate is None, losses_of)
        trials += [Trial(each.sites, trials[0].rate, each.passes, None) for each in dearer]
        sites, rate = best.sites, best.rate
        settings = replace(settings, sites=sites, rate=rate)
    if may_skip and max_cost is not None and passes is not None and passes > max_cost:
        found = observe(
            sampler_for(loaded, replace(settings, sure=_ANY)), problem, examples, lambda _: None, only=np.sort(tuning)
        ).sampled
        settings = replace(settings, sure=search.sure_within(found.center, passes, max_cost, notices))

    tensor = find_inner(loaded, problem.output).features if novelty and not places else None
    sampler = with_taps(loaded, settings, problem, (tensor,) if tensor else ())
    seen = observe(sampler, problem, examples, lambda done: advance(done * left), plain_too=not settings.one_pass)
    bank = recipe.novelty(seen, tensor, tuning)
    measured = bank.measure(seen.features) if bank and seen.features is not None else {}
    fit, baseline = (
        recipe.fit(problem, raw, rival, (tuning, held_out), measured.get("novel"))
        for raw, rival in ((seen.sampled, seen.plain), (seen.plain, seen.sampled))
    )
    if recipe.risk and fit.risk:
        fit.risk.check(recipe.risk)
    if novelty and places:
        notices.append(f"a calibration of {problem.over} has no novelty, and nothing for `drift` to compare with.")
    elif novelty and not bank:
        notices.append("the model has no last features of a fixed size, so rows get no novelty.")
    if bank and bank.false_alarm > recipe.false_alarm != DEFAULT_FALSE_ALARM:
        notices.append(
            f"a bank of {bank.rows:,} rows cannot hold a false-alarm rate of {recipe.false_alarm:g}, so the rate is "
            f"{bank.false_alarm:g}."
        )
    if not novelty and recipe.false_alarm != DEFAULT_FALSE_ALARM:
        notices.append("--false-alarm has no effect with --no-novelty.")
    if (repeats := examples.count - len(np.unique(examples.prints))) > FEW_REPEATS * examples.count:
        notices.append(
            f"{repeats:,} of the {examples.count:,} rows repeat another. Unless new rows will repeat these as often, "
            "the coverage, the risk and the false-alarm rate do not hold: leave out copies, such as oversampled rows."
        )
    signals = {} if places else reference.signals(fit, seen.sampled, measured.get("novelty"))
    notices += [*examples.source.notices, *sampler.notices, *problem.warnings(seen.plain)]
    notices += (
        places.notices(fit, seen.sampled, held_out, coverage, class_names)
        if places
        else fit.notices(seen.sampled, truth, tuning, coverage, risk=recipe.risk, sampled=not settings.one_pass)
    )
    return Calibration(
        Record(
            model_hash=sampler.model_hash,
            output=problem.output,
            columns=problem.columns,
            rows=len(problem.rows),
            seed=settings.seed,
            coverage=coverage,
            sampling=Sampling(
                task=task,
                samples=settings.samples,
                sites=sites,
                rate=None if rate is None else float(rate),
                tolerance=None if tolerance is None else float(tolerance),
                min_samples=settings.min_samples,
                rows=settings.rows,
                shared_masks=bool(shared_masks) or None,
                sure=None if settings.sure is None else float(settings.sure),
                precision=settings.extras().get("precision"),
            ),
            search=tuple(trials),
            notices=tuple(dict.fromkeys(notices)),
            monte_carlo=fit,
            one_pass=baseline,
            fingerprints=fingerprints.pack(examples.prints),
            row_keys=row_keys
            or (CONTENT if content_of(sampler.inputs) and not (shared_masks or settings.one_pass) else None),
            reading=None if isinstance(inputs, Mapping) else how_read(examples.source),
            class_names=tuple(class_names) if class_names and problem.classes else None,
            method=ONE_PASS if settings.one_pass else None,
            head=head,
            risk=recipe.risk,
            reference=reference.pack({name: values[held_out] for name, values in signals.items()}) or None,
            novelty=bank,
            over=problem.over if places else None,
            ignore_index=ignore_index,
        )
    )


def _first_rate(model: model_io.Model, settings: Settings, examples: Examples) -> float:
    """What `--rate auto` finds, or the lowest usual rate if even that wrecks the answers."""
    sampler = sampler_for(model, replace(settings, rate=AUTO, samples=min(settings.samples, search.MOST_SAMPLES)))
    try:
        settle_rate(sampler, examples.source)
    except ModelError:
        return min(standing.RATES)
    return float(settings_of(sampler).rate or DEFAULT_RATE)


def _open_choices(
    model: model_io.Model,
    sites: str | None,
    rate: float | None,
    samples: int,
    max_cost: float | None,
    may_skip: bool,
    notices: list[str],
) -> tuple[str | None, list[Placement], list[Placement], float | None]:
    """The sites as far as they are settled, the placements to search, those that cost too much, and the least cost."""
    own = has_dropout(model)
    if sites is None and not own:
        shares = survey_sites(model.proto, own).shares
        within, over = (
            [each._replace(sites=_spelled_out(model, each.sites)) for each in group]
            for group in search.placements(shares, samples, max_cost, notices, may_skip)
        )
        return None, within, over, within[0].passes
    if max_cost is not None and not may_skip:
        notices.append(
            f"the cost limit has no effect: {'the sites are given' if sites else 'the model has dropout'}, and --sure "
            "is chosen only for a classifier of rows that has none, at a limit above 1."
        )
    passes = search.cost(share_of_work(model.proto, sites, own), samples) if may_skip else None
    if sites is None:
        return "existing", [], [], passes
    sites = sites if own else _spelled_out(model, sites)
    low, high = (choose_sites(model.proto, sites, each, own) for each in search.RATES[:2])
    # The model was trained with its own rates, and one `rate` would replace those too.
    is_open = rate is None and not low.existing and low.sites != high.sites
    return sites, [Placement(sites, None)] if is_open else [], [], passes


def _spelled_out(model: model_io.Model, sites: str) -> str:
    """`auto` as the kinds that it stands for today, so that a stored calibration does not follow a later default."""
    limits = [item for item in sites.split(",") if item != "auto"]
    if not all(item.startswith(("last=", "in=")) for item in limits):
        return sites
    chosen = choose_sites(model.proto, sites, None, False).sites
    explicit = ",".join([*dict.fromkeys(site.kind for site in chosen), *limits])
    return explicit if choose_sites(model.proto, explicit, None, False).sites == chosen else sites
