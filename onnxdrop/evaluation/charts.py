"""The report's four charts, as SVG. No text of the user's goes into them."""

import io
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from onnxdrop.evaluation import metrics
from onnxdrop.evaluation.comparison import BASELINE, CANDIDATE, METHODS
from onnxdrop.evaluation.evidence import ChartData
from onnxdrop.extras import require

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#777777"
MOST_POINTS = 400
# A bin of fewer rows is mostly noise, and its line would draw the eye away from the others.
FEWEST_IN_BIN = 5


class Chart(NamedTuple):
    title: str
    caption: str
    svg: bytes


def require_matplotlib() -> Any:
    return require("matplotlib.figure", "plot", "the report")


def draw(evidence: ChartData) -> list[Chart]:
    painters: dict[str, Callable[[Any, ChartData], str]] = {
        "Reliability": _reliability,
        "Risk and coverage": _risk,
        "Spread of right and wrong answers": _spread,
        "Convergence": _convergence,
    }
    charts = []
    for title, paint in list(painters.items())[: 3 + bool(evidence.convergence) if CANDIDATE in evidence.scored else 2]:
        figure = require_matplotlib().Figure(figsize=(5.4, 3.7))
        figure.subplots_adjust(left=0.14, right=0.97, bottom=0.14, top=0.95)
        axes = figure.subplots()
        caption = paint(axes, evidence)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize=9)
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        charts.append(Chart(title, caption, buffer.getvalue()))
    return charts


def _style(method: str) -> dict[str, Any]:
    calibrated = method.endswith("calibrated")
    colour = BLUE if method.startswith("monte_carlo") else ORANGE
    return {"label": METHODS[method], "color": colour, "linestyle": "-" if calibrated else ":", "linewidth": 1.5}


def _reliability(axes: Any, evidence: ChartData) -> str:
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.7)
    if not evidence.classes:
        for method, scored in evidence.scored.items():
            if scored.within is not None:
                axes.plot(metrics.LEVELS, scored.within.mean(axis=0), marker="o", markersize=3, **_style(method))
        axes.set(xlabel="share that a normal interval claims", ylabel="share that it covers")
        return "Below the diagonal, the intervals are too narrow."
    lowest = 1.0
    for method, scored in evidence.scored.items():
        confidence = 1 - scored.uncertainty
        bins = metrics.confidence_bins(confidence)
        sizes = np.bincount(bins)
        shown = sizes >= min(FEWEST_IN_BIN, sizes.max())
        x, y = (np.bincount(bins, values)[shown] / sizes[shown] for values in (confidence, 1 - scored.risk))
        axes.plot(x, y, **_style(method))
        axes.scatter(x, y, s=6 + 90 * np.sqrt(sizes[shown] / sizes.sum()), color=_style(method)["color"], alpha=0.5)
        lowest = min(lowest, x.min(), y.min())
    limits = (max(lowest - 0.05, -0.02), 1.02)
    axes.set(xlabel="confidence", ylabel="accuracy", xlim=limits, ylim=limits)
    return (
        f"Below the diagonal, the model is too sure. A larger dot holds more {evidence.over}; "
        f"bins of under {FEWEST_IN_BIN} are left out."
    )


def _risk(axes: Any, evidence: ChartData) -> str:
    for method in filter(evidence.scored.__contains__, (BASELINE, CANDIDATE)):
        scored = evidence.scored[method]
        wrong = scored.risk if scored.mistaken is None else scored.mistaken.astype(np.float64)
        curve = metrics.risk_curve(scored.ranking, wrong)
        shown = np.unique(np.linspace(0, len(curve) - 1, MOST_POINTS).astype(int))
        axes.plot((shown + 1) / len(curve), curve[shown], **_style(method))
        if scored.abstain is not None and (answered := ~scored.abstain).any():
            axes.scatter(answered.mean(), wrong[answered].mean(), color=_style(method)["color"], zorder=3)
    if evidence.risk:
        axes.axhline(evidence.risk, color=GREY, linewidth=0.7, label="the risk asked for")
    risk = "error rate" if evidence.classes or scored.mistaken is not None else "mean squared error"
    axes.set(xlabel=f"share of {evidence.over} answered, most certain first", ylabel=risk, xlim=(0, 1))
    axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    return (
        f"The risk that is left when the least certain {evidence.over} are set aside. Lower is better. "
        "A dot is where `abstain` is."
    )


def _spread(axes: Any, evidence: ChartData) -> str:
    classes = evidence.classes
    wrong = evidence.scored[CANDIDATE].wrong()
    # Mutual information spans many decades, and is often 0 to rounding.
    spread = np.maximum(evidence.spread, 1e-9) if classes else evidence.spread
    edges = 10 ** np.histogram_bin_edges(np.log10(spread), 24) if classes else np.histogram_bin_edges(spread, 24)
    names = ("right", "wrong") if classes else ("other rows", "tenth with the largest errors")
    for name, rows, colour in zip(names, (~wrong, wrong), (GREY, "#cc3311"), strict=True):
        shares = np.histogram(np.clip(spread[rows], edges[0], edges[-1]), edges)[0] / max(rows.sum(), 1)
        axes.stairs(shares, edges, fill=True, alpha=0.5, color=colour, label=f"{name} ({rows.sum()})")
    measure = "mutual information (nats)" if classes else "standard deviation of the samples"
    axes.set(xlabel=measure, ylabel="share of the group", xscale="log" if classes else "linear")
    return "How far the samples disagree, before calibration. The less the groups overlap, the more that tells."


def _convergence(axes: Any, evidence: ChartData) -> str:
    plain = evidence.scored["one_pass"]
    axes.plot(
        list(evidence.convergence), list(evidence.convergence.values()), "o-", color=BLUE, markersize=3, label="MC"
    )
    axes.axhline(np.sqrt(plain.risk.mean()) if plain.loss is None else plain.loss.mean(), **_style("one_pass"))
    axes.set(xlabel="samples", ylabel="RMSE" if plain.loss is None else "log loss", xlim=(0, None))
    return "Before calibration. Where the curve has gone flat, more samples buy nothing."
