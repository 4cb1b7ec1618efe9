"""What `evaluate` returns."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from onnxdrop.evaluation.by_class import ClassFigures
from onnxdrop.evaluation.comparison import CANDIDATE, METHODS, TITLES, Comparison
from onnxdrop.evaluation.evidence import ChartData
from onnxdrop.evaluation.groups import Group
from onnxdrop.evaluation.objects import ObjectFigures
from onnxdrop.evaluation.unknown import KNOWN_ANSWERED, Detection
from onnxdrop.notices import Notice
from onnxdrop.tasks.common.task import OBJECTS, ROWS


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """Monte Carlo dropout beside one plain pass, each as it is and calibrated.

    Attributes:
        verdict: "better", "no different" or "worse", for calibrated MC: by the share answered at a risk, by the
            precision at a recall, or else by the log loss. It is "one pass" for a calibration of that method.
        summary: the verdict, its grounds and the command that deploys the winner, in one line.
        settings: the arguments of MonteCarlo that were used.
        cross_fitted: no calibration was given, so each row was scored by a fit on other rows.
        metrics: by name, a `Comparison`. Each of its figures has `value`, `low` and `high`.
        seconds: what the labelled rows cost, under "one_pass" and "monte_carlo".
        warnings: reasons not to trust the figures.
        ood_scores: by score, how well it finds the unknown rows: `auroc` and `answered`.
        groups: for each value of `by`, how the calibration's method, or else calibrated MC, fares.
        over: what a label belongs to: "rows", "pixels", "tokens", "words" or "objects".
        guarantee: what the coverage promises, as a sentence.
        by_class: for each class or label, how that same method fares.
        class_iou: for pixels, each class's intersection over union, under "one_pass" and "monte_carlo".
    """

    verdict: str
    summary: str
    task: str
    output: str
    rows: int
    ood_rows: int
    coverage: float
    settings: dict[str, Any]
    cross_fitted: bool
    metrics: dict[str, Comparison]
    seconds: dict[str, float]
    warnings: tuple[Notice, ...]
    notices: tuple[Notice, ...]
    risk: float | None
    ood_scores: dict[str, Detection]
    groups: dict[str, Group]
    over: str
    guarantee: str
    by_class: Mapping[str, ClassFigures | ObjectFigures]
    class_iou: dict[str, dict[str, float | None]]
    evidence: ChartData = field(repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """The attributes, in types that JSON holds."""
        public = {each.name: getattr(self, each.name) for each in dataclasses.fields(self) if each.repr}
        nested = ("metrics", "ood_scores", "groups", "by_class")
        return public | {key: {name: dataclasses.asdict(each) for name, each in public[key].items()} for key in nested}

    def table(self) -> list[list[str]]:
        """The figures as text, with the header first."""
        lines = [["metric", *METHODS.values(), "calibrated: MC - one pass"]]
        for name, comparison in self.metrics.items():
            figures = [getattr(comparison, method) for method in METHODS]
            difference = comparison.difference.text(signed=True) if comparison.difference else "-"
            lines.append([TITLES[name][0], *(figure.text() if figure else "-" for figure in figures), difference])
        times = [f"{1000 * self.seconds[method.removesuffix('_calibrated')] / self.rows:.3g}" for method in METHODS]
        lines.append(["ms a row", *times, "-"])
        return lines if CANDIDATE in self.evidence.scored else [line[:3] for line in lines]

    def save_report(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page. It needs the extra `plot`."""
        from onnxdrop.evaluation.report import write_report

        texts = heading(self), self.summary, self.guarantee
        write_report(path, self.evidence, *texts, tables(self), self.warnings, self.notices)


def tables(evaluation: Evaluation, most_classes: int | None = None) -> list[list[list[str]]]:
    """The main table, and those of the unknown rows, the classes and the groups if there are any.

    Of over `most_classes`, those with the least coverage are listed.
    """
    scores = [["score", "OOD AUROC", f"OOD answered at {KNOWN_ANSWERED:.0%} of known rows"]]
    for name, each in evaluation.ood_scores.items():
        method, _, score = name.rpartition(".")
        title = ": ".join(filter(None, (METHODS.get(method), score.replace("_", " "))))
        scores.append([title, each.auroc.text(), each.answered.text()])
    error = "error" if evaluation.evidence.classes else "RMSE"
    groups = [["group", "rows", "coverage", error, "answered", f"{error} if answered"]]
    groups += [_line(name, group) for name, group in evaluation.groups.items()]
    listed, title = list(evaluation.by_class.items()), "class"
    if most_classes is not None and len(listed) > most_classes:
        title = f"class (the {most_classes} least covered of {len(listed)})"
        listed = sorted(listed, key=lambda pair: 2 if pair[1].coverage is None else pair[1].coverage)[:most_classes]
    shares = ["recall", "precision", "coverage"]
    classes = [[title, "rows", *(["AP", *shares] if evaluation.over == OBJECTS else [*shares, "set size", "answered"])]]
    classes += [_line(name, figures) for name, figures in listed]
    return [table for table in (evaluation.table(), scores, classes, groups) if len(table) > 1]


def _line(name: str, found: Group | ClassFigures | ObjectFigures) -> list[str]:
    rows, *figures = dataclasses.astuple(found)
    return [name, str(rows), *("-" if value is None else f"{value:.3f}" for value in figures)]


def heading(evaluation: Evaluation) -> str:
    """What was measured, in one line."""
    settings = evaluation.settings
    parts = [
        f"{evaluation.task} on {f'the {evaluation.over} of ' * (evaluation.over != ROWS)}{evaluation.rows} rows",
        f"{'up to ' if settings['tolerance'] or 'sure' in settings else ''}{settings['samples']} samples",
        f"sites {settings['sites']}" + ("" if settings["rate"] is None else f" at rate {settings['rate']:g}"),
        *(f"{name} {settings[name]}" for name in ("sure", "precision") if name in settings),
        f"coverage {evaluation.coverage:g}" + (f"; risk {evaluation.risk:g}" if evaluation.risk else ""),
        "calibrated by cross-fitting" if evaluation.cross_fitted else "calibrated from the file",
    ]
    parts[1:3] = ["one pass"] if settings["samples"] == 1 else parts[1:3]
    return f"{evaluation.output}: " + "; ".join(parts)
