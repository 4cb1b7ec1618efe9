"""The sampling options that `calibrate` chooses itself, where the model and the caller leave them open."""

from typing import Any, Final, NamedTuple

import numpy as np

from onnxdrop import model_io
from onnxdrop.calibration import search
from onnxdrop.calibration.observing import observe
from onnxdrop.calibration.problem import STATISTICS, Problem
from onnxdrop.calibration.search import Placement
from onnxdrop.card import training_config
from onnxdrop.fits.fit import Ints
from onnxdrop.fits.stored import Trial
from onnxdrop.notices import Notices
from onnxdrop.options.sampling import AUTO
from onnxdrop.passes.find import has_dropout
from onnxdrop.passes.sites import choose_sites, survey_sites
from onnxdrop.passes.sites.config import Config
from onnxdrop.passes.sites.site import DEFAULT_RATE
from onnxdrop.passes.sites.spec import EXISTING
from onnxdrop.passes.sites.survey import share_of_work
from onnxdrop.predict import survey
from onnxdrop.predict.predictor import Predictor
from onnxdrop.progress import Progress
from onnxdrop.tasks.common.estimate import Floats
from onnxdrop.tasks.common.task import CLASSES, OBJECTS, PIXELS

# What one trial of the search moves the progress by, as a share of the work that is left.
TRIAL_SHARE: Final = 0.08
# Every row is this sure, so none is sampled.
_ANY: Final = 1e-9


class Choices(NamedTuple):
    """The chosen options by name, the trials that led to them, and the share of the work that is left."""

    options: dict[str, Any]
    trials: list[Trial]
    share_left: float


class _Open(NamedTuple):
    """The sites as far as they are given, the placements to search, those that cost too much, and the least cost."""

    sites: str | None
    candidates: list[Placement]
    dearer: list[Placement]
    passes: float | None


def choose(predictor: Predictor, problem: Problem, tuning: Ints, progress: Progress, notices: Notices) -> Choices:
    sampling, max_cost = predictor.options.sampling, predictor.options.decision.max_cost
    if sampling.one_pass:
        return Choices({}, [], 1)
    rate = predictor.engine.settings.rate
    assert not isinstance(rate, str)
    # A classifier can meet any limit above one pass, by sampling fewer rows.
    has_one_class = problem.fit.calibrator == CLASSES and not problem.label_sample
    may_skip = has_one_class and sampling.sure is None and (max_cost or 0) > 1
    given = None if sampling.sites is None else str(sampling.sites)
    found = _open_choices(predictor.model, given, rate, sampling.samples, max_cost, may_skip, notices)
    choices = Choices({"sites": found.sites, "rate": rate}, [], 1)
    if found.candidates:
        predictor.engine.release()
        choices = _search(predictor, problem, found, rate, tuning, progress)
    if may_skip and max_cost is not None and found.passes is not None and found.passes > max_cost:
        unsampled = predictor.with_options(choices.options | {"sure": _ANY})
        probs = observe(unsampled, problem, only=np.sort(tuning)).sampled.center
        choices.options["sure"] = search.sure_within(probs, found.passes, max_cost, notices)
    return choices


def _search(
    predictor: Predictor, problem: Problem, found: _Open, rate: float | None, tuning: Ints, progress: Progress
) -> Choices:
    few_samples = {"samples": min(predictor.options.sampling.samples, search.MOST_SAMPLES), "tolerance": None}
    few_rows = np.sort(tuning[: search.MOST_IMAGES if problem.over in (PIXELS, OBJECTS) else search.MOST_ROWS])
    left = 1.0

    def losses_of(sites: str, rate: float | None) -> Floats:
        nonlocal left
        share, left = left * TRIAL_SHARE, left * (1 - TRIAL_SHARE)
        trial = predictor.with_options(few_samples | {"sites": sites, "rate": rate})
        seen = observe(trial, problem, lambda done: progress(done * share), only=few_rows)
        losses = problem.fit.tuned_losses(seen.sampled, problem.labels[problem.entries(few_rows)])
        return (
            problem.label_sample.by_row(losses, problem.label_sample.of(few_rows)) if problem.label_sample else losses
        )

    first, candidates = rate, list(found.candidates)
    if first is None and candidates[-1].as_trained:
        first = DEFAULT_RATE
    while first is None:
        widest = predictor.with_options(few_samples | {"sites": candidates[-1].sites, "rate": AUTO})
        try:
            first = survey.survey(widest, problem.examples.source, STATISTICS)[0].decided.rate or DEFAULT_RATE
        except survey.WreckedError:
            candidates.pop()
            if not candidates:
                raise
    best, trials = search.search(candidates, first, rate is None, losses_of)
    trials += [each.trial(first, at_trained_rates=rate is None) for each in found.dearer]
    return Choices({"sites": best.sites, "rate": best.rate}, trials, left)


def _open_choices(
    model: model_io.Model,
    sites: str | None,
    rate: float | None,
    samples: int,
    max_cost: float | None,
    may_skip: bool,
    notices: Notices,
) -> _Open:
    own, config = has_dropout(model), training_config(model)
    if sites is None and not own:
        shares = survey_sites(model.proto, own, config).shares
        within, over = (
            [_spelled_out(model, each, config) for each in group]
            for group in search.placements(shares, samples, max_cost, notices, may_skip)
        )
        return _Open(None, within, over, within[0].passes)
    if max_cost is not None and not may_skip:
        notices.add(
            "no-effect",
            f"the cost limit has no effect: {'the sites are given' if sites else 'the model has dropout'}, and --sure "
            "is chosen only for a classifier of rows that has none, at a limit above 1.",
        )
    # A stored calibration must follow neither a later default nor the files beside the model.
    sites = sites and choose_sites(model.proto, sites, rate, own, config).basis.spec
    passes = search.cost(share_of_work(model.proto, sites, own), samples) if may_skip else None
    if sites is None:
        return _Open(EXISTING, [], [], passes)
    low, high = (choose_sites(model.proto, sites, each, own) for each in search.RATES[:2])
    # The model was trained with its own rates, and one `rate` would replace those too.
    is_open = rate is None and not low.existing and low.sites != high.sites
    return _Open(sites, [Placement(sites, None)] if is_open else [], [], passes)


def _spelled_out(model: model_io.Model, placement: Placement, config: Config) -> Placement:
    """`auto` as the kinds that it stands for here and today."""
    as_stated = choose_sites(model.proto, placement.sites, None, False, config).basis
    if not as_stated.is_trained:
        return placement._replace(sites=as_stated.spec)
    at_any_rate = choose_sites(model.proto, placement.sites, DEFAULT_RATE, False, config).basis
    return Placement(at_any_rate.spec, placement.passes, as_stated.spec)
