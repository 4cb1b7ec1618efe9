"""The fits that score each row, and how each method then fares."""

import dataclasses
from collections.abc import Sequence
from typing import Final

import numpy as np

from onnxdrop.calibration.observing import Observed
from onnxdrop.calibration.problem import Problem
from onnxdrop.calibration.recipe import Features, fit_method, fit_novelty
from onnxdrop.evaluation import metrics, scoring, unknown
from onnxdrop.evaluation.dense import sample_metrics
from onnxdrop.fits.fit import Fit, split
from onnxdrop.fits.stored import Record
from onnxdrop.options.decision import Decision
from onnxdrop.signature import Array
from onnxdrop.tasks.common.estimate import Floats

FOLDS: Final = 5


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
        self._folds = list(map(problem.entries, folds))
        self._halves = [split(rows, seed) for rows in others]
        self._fold_of_row = np.arange(len(seen.plain.center)) % len(self._folds)
        for at, fold in enumerate(self._folds):
            self._fold_of_row[fold] = at
        banks = (
            [record.novelty]
            if record
            else [fit_novelty(decision, seen, features, tuning) for tuning, _ in self._halves]
        )
        values = seen.features if features and all(banks) else None
        self._measured = [bank.measure(values) if bank and values is not None else {} for bank in banks]

    def measure(self, method: str, deployed: bool) -> tuple[scoring.Scored, dict[str, metrics.Metric]]:
        """Without a risk, novelty counts only for the method that a calibration would be `deployed` with."""
        problem, seen, record, risk = self._problem, self._seen, self._record, self._decision.risk
        classes, sampled, rows = problem.classes, method.startswith("monte_carlo"), len(problem.labels)
        raw, rival = (seen.sampled, seen.plain) if sampled else (seen.plain, seen.sampled)
        novel: list[Array | None] = [each.get("novel") for each in self._measured]
        fitted: Sequence[Fit | None]
        folds, fold_of_row = self._folds, self._fold_of_row
        if not method.endswith("calibrated"):
            fitted, folds, fold_of_row, novel = [None], [np.arange(rows)], np.zeros_like(fold_of_row), [None]
        elif record:
            fitted = [record.monte_carlo if sampled else record.one_pass]
        else:
            fitted = [
                fit_method(self._decision, problem, raw, rival, *each) for each in zip(self._halves, novel, strict=True)
            ]
        novel = [flags if risk or deployed else None for flags in novel]
        parts = [
            scoring.score(
                classes, raw.take(fold), problem.labels[fold], fit, self._coverage, sampled=sampled, risk=risk,
                novel=None if flags is None else flags[fold],
            )
            for fold, fit, flags in zip(folds, fitted, novel, strict=True)
        ]  # fmt: skip
        ranking = scoring.ranks(classes, raw, fitted, fold_of_row, self._coverage)
        scored = dataclasses.replace(scoring.gather(parts, folds), ranking=ranking[:rows])
        if problem.label_sample:
            return scored, sample_metrics(scored, problem.label_sample, seen.tallies[not sampled])
        found = scoring.metrics_of(scored)
        if (outside := np.arange(len(ranking)) >= rows).any():
            found["ood_auroc"] = metrics.auroc(ranking, outside)
            if method == "monte_carlo" and classes:
                found["ood_auroc_mutual_information"] = metrics.auroc(raw.spread[:, 0], outside)
            pairs = zip(fitted, novel, strict=True)
            if abstain := [fit.apply(raw, self._coverage, risk, flags)["abstain"] for fit, flags in pairs if fit]:
                found["ood_answered"] = metrics.mean_where(~self._own(abstain), outside)
        return scored, found

    def ood_scores(self, methods: Sequence[str]) -> dict[str, Floats]:
        seen, classes = self._seen, self._problem.classes
        found = unknown.scores_of(classes, seen.plain, "one_pass")
        found |= {} if seen.energy is None else {"one_pass.energy": seen.energy}
        found |= unknown.scores_of(classes, seen.sampled, "monte_carlo") if "monte_carlo" in methods else {}
        return found | (
            {"novelty": self._own([each["novelty"] for each in self._measured])} if self._measured[0] else {}
        )

    def _own(self, by_fold: Sequence[Array]) -> Array:
        """Each row's value under its own fold's fit."""
        return np.stack(by_fold)[self._fold_of_row, np.arange(len(self._fold_of_row))]
