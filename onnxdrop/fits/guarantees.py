"""What a calibration promises, in words."""

from collections.abc import Sequence
from typing import Final

from onnxdrop.cells import listing
from onnxdrop.fits.classifier import ClassifierFit
from onnxdrop.fits.conformal import rows_needed
from onnxdrop.fits.detector import DetectorFit
from onnxdrop.fits.fit import Fit
from onnxdrop.tasks.common.task import LABELS, OBJECTS, PIXELS, ROWS, VALUES

_FOUND: Final = {ROWS: "a row's true labels are predicted", OBJECTS: "a new image's objects are found"}


def guarantee(fit: Fit, over: str, coverage: float) -> str:
    """What its coverage promises, and its recall if it has one. `over` is what a label belongs to."""
    if not isinstance(fit, ClassifierFit | DetectorFit):
        return _coverage(fit, over, f"{100 * coverage:g}%", by_class=False)
    by_class = fit.by_class is not None
    promised = _coverage(fit, over, f"{100 * coverage:g}%", by_class=by_class)
    has_rare = fit.by_class and fit.by_class.sharing(max(coverage, fit.recall or 0))
    caveat = f" That is not promised for a {_unit(fit)} that shares its threshold." if has_rare else ""
    if fit.recall is None:
        return promised + caveat
    found = _FOUND.get(over, "an image's objects' pixels are not called class 0")
    each = f", and the same holds for each {_unit(fit)} by itself" * by_class
    return f"{promised} On average, at least {100 * fit.recall:g}% of {found}{each}.{caveat}"


def thresholds(fit: Fit, coverage: float, names: Sequence[str] | None) -> str:
    """Which there are, for the summary."""
    if not isinstance(fit, ClassifierFit | DetectorFit) or fit.by_class is None:
        return "one conformal threshold"
    if not (rare := fit.by_class.sharing(coverage)):
        return f"a conformal threshold for each {_unit(fit)}"
    if len(rare) == len(fit.by_class.classes):
        return f"one conformal threshold, which every {_unit(fit)} shares"
    return f"a conformal threshold for each {_unit(fit)}, and a shared one for {_listed(rare, names)}"


def sharing(fit: Fit, coverage: float, names: Sequence[str] | None) -> str | None:
    """Which classes have too few rows for a threshold of their own, if any."""
    if not isinstance(fit, ClassifierFit | DetectorFit) or fit.by_class is None:
        return None
    level = max(coverage, fit.recall or 0)
    if not (rare := fit.by_class.sharing(level)):
        return None
    needed, counts, unit = rows_needed(level), fit.by_class.rows, _unit(fit)
    rows, listed = sum(counts[at] for at in rare), _listed(rare, names)
    if len(rare) == 1:
        who = f"{unit} {listed} has {rows} of the {needed} held-out rows that a threshold of its own takes."
    elif len(rare) == len(counts):
        who = f"every {unit} has under {needed} held-out rows, so all share one threshold."
    else:
        who = (
            f"{len(rare)} of the {len(counts)} {'labels' if unit == 'label' else 'classes'} have under {needed} "
            f"held-out rows each, and share a threshold: {listed}."
        )
    if rows >= needed:
        promise = "The guarantee holds over their rows together."
    else:
        promise = f"Only {rows / (rows + 1):.0%} is promised there."
    return f"{who} {promise} Give over {2 * needed} rows of each {unit}."


def _listed(classes: Sequence[int], names: Sequence[str] | None) -> str:
    return listing([names[at] if names else at for at in classes], 20)


def _unit(fit: Fit) -> str:
    return "label" if fit.calibrator == LABELS else "class"


def _coverage(fit: Fit, over: str, share: str, *, by_class: bool) -> str:
    if fit.calibrator == LABELS:
        if by_class:
            return f"each label, where it applies, is in a new row's set with a chance of at least {share}."
        return f"on average over new rows that have labels, at least {share} of a row's labels are in its set."
    if over == OBJECTS:
        scope = "for each class, on average over new images" if by_class else "on average over new images"
        return (
            f"{scope}, at least {share} of an image's found objects have their true box within the margins. An object "
            "is found by a listed box of its class that overlaps it by half. One image can get less, since its objects "
            "are not independent."
        )
    holder = "interval" if fit.calibrator == VALUES else "set"
    if over == ROWS:
        scope = "whatever its class" if by_class else "on average over rows"
        return f"a new row's {holder} holds the truth with a chance of at least {share}, {scope}."
    row = "image" if over == PIXELS else "text"
    if by_class:
        return (
            f"for each class, on average over new {row}s that hold it, at least {share} of its {over} have it in their "
            f"set. One {row} can get less, since its {over} are not independent."
        )
    return (
        f"on average over new {row}s, at least {share} of the labelled {over} of one have the truth in their {holder}. "
        f"One {row}{' or one class' * (holder == 'set')} can get less, since the {over} of one {row} are not "
        "independent."
    )
