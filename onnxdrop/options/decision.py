"""The options that turn statistics into answers, and those that fit them to labelled rows."""

import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Final

from onnxdrop.errors import OptionError
from onnxdrop.options.declaring import check_number, check_share, option, store
from onnxdrop.schema import CENTRE, WHOLE_IMAGE

DEFAULT_COVERAGE: Final = 0.9
DEFAULT_FALSE_ALARM: Final = 0.05
MC, ONE_PASS = "mc", "one-pass"
SMALLEST_SETS, ADAPTIVE_SETS = "lac", "aps"
EACH_CLASS, OVER_ROWS = "classes", "rows"
_CHOICES: Final = {
    "cover": (EACH_CLASS, OVER_ROWS),
    "method": (MC, ONE_PASS),
    "sets": (SMALLEST_SETS, ADAPTIVE_SETS),
    "head": (None, "mean-variance", "quantiles"),
    "output_covers": (None, WHOLE_IMAGE, CENTRE),
}
_OUTPUTS, _FITTING = "What the outputs mean", "Fitting"


def check_coverage(coverage: float) -> float:
    return check_share(coverage, "coverage", DEFAULT_COVERAGE)


def check_risk(risk: float | None) -> float | None:
    return None if risk is None else check_share(risk, "risk", 0.02)


def _field_names(given: object) -> tuple[str, ...]:
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    names = [name.strip() for text in texts if isinstance(text, str) for name in text.split(",") if name.strip()]
    if not names or not all(isinstance(text, str) for text in texts):
        raise OptionError(f"fields must name some fields, such as prediction,entropy, but is {given!r:.60}.")
    return tuple(dict.fromkeys(names))


@dataclass(frozen=True, kw_only=True)
class Decision:
    """`class_names` is as the caller gave it: the model's card holds the names that it stands for."""

    class_names: Any = option(  # noqa: RUF009
        None,
        str,
        "NAMES",
        "A comma list, a file with one a line, a config.json, or a Hugging Face name.",
        section=_OUTPUTS,
    )
    output_covers: str | None = option(
        None,
        str,
        "image|centre",
        "What a map covers that is smaller than the input. Unpadded convolutions leave the centre.",
        section=_OUTPUTS,
    )
    fields: str | Sequence[str] | None = option(
        None,
        list[str],
        "LIST",
        "The fields to keep, such as prediction,entropy, or OUTPUT.FIELD for one output's. By default all.",
        section=_OUTPUTS,
    )
    coverage: float = option(
        DEFAULT_COVERAGE, float, "P", "The share of rows whose set or interval should hold the truth."
    )
    risk: float | None = option(None, float, "R", "Abstain so that the error among answered rows is at most R.")
    cover: str = option(
        EACH_CLASS, str, "classes|rows", "Hold the coverage in each class, or only over all rows, with smaller sets."
    )
    recall: float | None = option(
        None, float, "R", "Find at least this share of the true labels of a multilabel output, pixels or objects."
    )
    method: str = option(MC, str, "mc|one-pass", "Sample, or run the model once.", section=_FITTING)
    max_error: float | None = option(
        None, float, "E", "For a risk: a regressor's answer is wrong if it is off by more.", section=_FITTING
    )
    sets: str = option(
        SMALLEST_SETS,
        str,
        "lac|aps",
        "The smallest sets of classes, or ones that adapt to a row's doubt.",
        section=_FITTING,
    )
    head: str | None = option(
        None, str, "mean-variance|quantiles", "How a regressor's output tells of its own noise.", section=_FITTING
    )
    novelty: bool = option(
        True,
        bool,
        None,
        "Keep statistics of the rows' features, to find unusual rows.",
        spelled="--novelty/--no-novelty",
        section=_FITTING,
    )
    false_alarm: float = option(DEFAULT_FALSE_ALARM, float, "P", "The chance of an alarm where nothing has changed.")
    max_cost: float | None = option(
        None, float, "PASSES", "The most that the sites may cost, in plain passes. By default 10.", section=_FITTING
    )
    ignore_index: int | None = option(
        None,
        int,
        "N",
        "Skip pixels or tokens with this label. Negative classes are skipped too, and by default 255 if it is none.",
        section=_FITTING,
    )

    def __post_init__(self) -> None:
        if self.fields is not None:
            store(self, "fields", _field_names(self.fields))
        store(self, "coverage", check_coverage(self.coverage))
        store(self, "risk", check_risk(self.risk))
        if self.recall is not None:
            store(self, "recall", check_share(self.recall, "recall", 0.95))
        store(self, "false_alarm", check_share(self.false_alarm, "false-alarm rate", DEFAULT_FALSE_ALARM))
        for name, known in _CHOICES.items():
            if (value := getattr(self, name)) not in known:
                raise OptionError(f"{name} must be {' or '.join(filter(None, known))}, but is {value!r}.")
        check_number(self, "max_error", lambda error: error > 0, "a number above 0, in the targets' units")
        cost: object = self.max_cost
        if cost is not None and not (isinstance(cost, numbers.Real) and float(cost) >= 1):
            raise OptionError(f"the cost limit counts plain passes, so it must be at least 1, but is {cost!r}.")
        index: object = self.ignore_index
        if index is not None:
            if isinstance(index, bool) or not isinstance(index, numbers.Integral) or abs(int(index)) >= 2**53:
                raise OptionError(f"ignore_index must be a whole number, such as 255, but is {index!r:.60}.")
            store(self, "ignore_index", int(index))
