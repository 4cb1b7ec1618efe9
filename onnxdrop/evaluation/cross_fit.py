"""The fits that score each row, and how each method then fares."""

import dataclasses
from collections.abc import Sequence
from typing import Final, NamedTuple

import numpy as np

from onnxdrop.calibration.observing import Observed
from onnxdrop.calibration.problem import Problem
from onnxdrop.calibration.recipe import fit_method, fit_novelty
from onnxdrop.evaluation import metrics, scoring, unknown
from onnxdrop.evaluation.by_class import Judged
from onnxdrop.evaluation.dense import moved_tally, sample_metrics
from onnxdrop.evaluation.objects import JudgedObjects
from onnxdrop.fits.classifier import ClassifierFit
from onnxdrop.fits.features import Features
from onnxdrop.fits.fit import Fit, Ints, Labels, Raw, split
from onnxdrop.fits.stored import Record
from onnxdrop.options.decision import Decision
from onnxdrop.signature import Array
from onnxdrop.tasks.common.estimate import Floats
from onnxdrop.tasks.common.task import LABELS

FOLDS: Final = 5


class Measured(NamedTuple):
    """How one method fares.

    Attributes:
        judged: the predictions that figures by class go by, if there are classes or labels.
        fit: one of those that were used.
    """

    scored: scoring.Scored
    metrics: dict[str, metrics.Metric]
    judged: Judged | JudgedObjects | None
    fit: Fit | None


class CrossFit:
    """Without a calibration, a fold is scored by a fit on the others. The seed alone sets them, for all methods.

    `seen` holds the labelled rows, then the unknown ones, which take the folds' fits in turn. Pixels and tokens go
    to the fold of their row.
    """

    def __init__(
        self,
        problem: Problem,
        seen: Observed,
        record: Record[Fit] | None,
        decision: Decision,
        features: Features | None,
        seed: int,
    ) -> None:
        self._problem, self._seen, self._record, self._decision = problem, seen, record, decision
        self._coverage = decision.coverage
        shuffled = np.random.default_rng(seed % 2**64).permutation(problem.rows)
        folds = [problem.rows] if record else np.array_split(shuffled, FOLDS)
        others = (np.concatenate(folds[:at] + folds[at + 1 :]) for at in range(0 if record else FOLDS))
        self._row_folds = folds
        self._halves = [split(rows, seed) for rows in others]
        self._fold_of_row = np.arange(len(seen.plain.center)) % len(folds)
        for at, fold in enumerate(map(problem.entries, folds)):
            self._fold_of_row[fold] = at
        fitted = [record.novelty] if record else [fit_novelty(decision, seen, features, each) for each in self._halves]
        is_usable = all(each and len(each.taps) <= len(seen.taps) for each in fitted)
        self._measured = [each.measure(seen.taps) if each and is_usable else {} for each in fitted]

    def measure(self, method: str, deployed: bool) -> Measured:
        """In an older calibration with no risk, novelty counts only for the method that it is `deployed` with."""
        problem, seen, record, risk = self._problem, self._seen, self._record, self._decision.risk
        sampled, rows, sample = method.startswith("monte_carlo"), len(problem.labels), problem.label_sample
        raw = seen.of(sampled=sampled)
        novel: list[Array | None] = [each.get("novel") for each in self._measured]
        fitted: Sequence[Fit | None]
        row_folds, fold_of_row = self._row_folds, self._fold_of_row
        if not method.endswith("calibrated"):
            fitted, row_folds, fold_of_row, novel = [None], [problem.rows], np.zeros_like(fold_of_row), [None]
        elif record:
            fitted = [record.monte_carlo if sampled else record.one_pass]
            novel = [None] if record.monte_carlo.lenient and not (risk or deployed) else novel
        else:
            pairs = zip(self._halves, novel, strict=True)
            fitted = [fit_method(self._decision, problem, seen, *each, sampled=sampled) for each in pairs]
        if problem.annotations:
            objects = JudgedObjects(problem, raw, row_folds, fitted, self._coverage)
            return Measured(objects.scored(), objects.metrics(), objects, fitted[0])

        def scored_on(raw: Raw, labels: Labels, folds: Sequence[Ints]) -> scoring.Scored:
            parts = [
                scoring.score(
                    problem.fit, raw.take(fold), labels[fold], fit, self._coverage, sampled=sampled, risk=risk,
                    novel=None if flags is None else flags[fold],
                )
                for fold, fit, flags in zip(folds, fitted, novel, strict=True)
            ]  # fmt: skip
            return scoring.gather(parts, folds)

        ranking = scoring.ranks(problem.fit, raw, fitted, fold_of_row, self._coverage)
        scored = scored_on(raw, problem.labels, list(map(problem.entries, row_folds)))
        scored, judged, tally = dataclasses.replace(scored, ranking=ranking[:rows]), None, None
        if sample and sample.strata and seen.strata:
            strata = sample.strata
            of_strata = scored_on(seen.strata.of(sampled=sampled), strata.labels, list(map(strata.of, row_folds)))
            judged = Judged(of_strata, strata.labels, problem.columns, strata.owner, strata.stands_for)
            tally = seen.tallies[not sampled]
            if any(isinstance(fit, ClassifierFit) and (fit.bias or fit.recall) for fit in fitted):
                tally = moved_tally(tally, judged, ClassifierFit.unfitted().predicted(seen.strata.of(sampled=sampled)))
        elif problem.classes:
            judged = Judged(scored, problem.labels, problem.columns, np.arange(rows), np.ones(rows))
        found = sample_metrics(scored, sample, tally) if sample else scoring.metrics_of(scored)
        if risk and scored.abstain is not None:
            found["answered"] = metrics.mean(~scored.abstain)
        if judged and (self._decision.recall or problem.fit.calibrator == LABELS):
            found |= judged.metrics()
        if (outside := np.arange(len(ranking)) >= rows).any():
            found["ood_auroc"] = metrics.auroc(ranking, outside)
            if method == "monte_carlo" and problem.classes:
                found["ood_auroc_mutual_information"] = metrics.auroc(raw.spread.mean(axis=1), outside)
            fits = zip(fitted, novel, strict=True)
            if abstain := [fit.apply(raw, self._coverage, risk, flags)["abstain"] for fit, flags in fits if fit]:
                found["ood_answered"] = metrics.mean_where(~self._own(abstain), outside)
        return Measured(scored, found, judged, fitted[0])

    def ood_scores(self, methods: Sequence[str]) -> dict[str, Floats]:
        seen, kind = self._seen, self._problem.fit
        found = unknown.scores_of(kind, seen.plain, "one_pass")
        found |= {} if seen.energy is None else {"one_pass.energy": seen.energy}
        found |= unknown.scores_of(kind, seen.sampled, "monte_carlo") if "monte_carlo" in methods else {}
        return found | (
            {"novelty": self._own([each["novelty"] for each in self._measured])} if self._measured[0] else {}
        )

    def _own(self, by_fold: Sequence[Array]) -> Array:
        """Each row's value under its own fold's fit."""
        return np.stack(by_fold)[self._fold_of_row, np.arange(len(self._fold_of_row))]
