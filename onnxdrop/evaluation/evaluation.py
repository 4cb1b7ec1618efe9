"""What `evaluate` returns."""

import dataclasses
import os
from dataclasses import dataclass, field
from typing import Any

from onnxdrop.evaluation.comparison import METHODS, TITLES, Comparison
from onnxdrop.evaluation.evidence import Evidence


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """Monte Carlo dropout beside one plain pass, each as it is and calibrated.

    Attributes:
        verdict: "better", "no different" or "worse", by the log loss of the two calibrated methods.
        summary: the verdict and its grounds, in one line.
        settings: the arguments of MonteCarlo that were used.
        cross_fitted: no calibration was given, so each row was scored by a fit on other rows.
        metrics: by name, a `Comparison`. Each of its figures has `value`, `low` and `high`.
        seconds: what the labelled rows cost, under "one_pass" and "monte_carlo".
        warnings: reasons not to trust the figures.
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
    warnings: tuple[str, ...]
    notices: tuple[str, ...]
    _evidence: Evidence = field(repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """The attributes, in types that JSON holds."""
        public = {each.name: getattr(self, each.name) for each in dataclasses.fields(self) if each.repr}
        return public | {"metrics": {name: dataclasses.asdict(each) for name, each in self.metrics.items()}}

    def table(self) -> list[list[str]]:
        """The figures as text, with the header first."""
        lines = [["metric", *METHODS.values(), "calibrated: MC - one pass"]]
        for name, comparison in self.metrics.items():
            figures = [getattr(comparison, method) for method in METHODS]
            difference = comparison.difference.text(signed=True) if comparison.difference else "-"
            lines.append([TITLES[name][0], *(figure.text() if figure else "-" for figure in figures), difference])
        times = [f"{1000 * self.seconds[method.removesuffix('_calibrated')] / self.rows:.3g}" for method in METHODS]
        return [*lines, ["ms a row", *times, "-"]]

    def save_report(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page. It needs the extra `plot`."""
        from onnxdrop.evaluation.report import write_report

        write_report(path, self._evidence, heading(self), self.summary, self.table(), self.warnings, self.notices)


def heading(evaluation: Evaluation) -> str:
    """What was measured, in one line."""
    settings = evaluation.settings
    parts = [
        f"{evaluation.task} on {evaluation.rows} rows",
        f"{'up to ' if settings['tolerance'] or 'sure' in settings else ''}{settings['samples']} samples",
        f"sites {settings['sites']}" + ("" if settings["rate"] is None else f" at rate {settings['rate']:g}"),
        *(f"{name} {settings[name]}" for name in ("sure", "precision") if name in settings),
        f"coverage {evaluation.coverage:g}",
        "calibrated by cross-fitting" if evaluation.cross_fitted else "calibrated from the file",
    ]
    return f"{evaluation.output}: " + "; ".join(parts)
