"""What a Monte Carlo run knows about one output."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from onnxdrop.cells import listing
from onnxdrop.errors import InputError
from onnxdrop.tasks import task_named

Floats = NDArray[np.float64]
# The fields that have their rows first, whatever the output's axes.
BY_ROW = ("samples_used", "prediction_set", "abstain", "novelty", "novel")


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """Statistics of one output over the samples. A field that does not apply to the task is None.

    Attributes:
        task: the name of the output's task, such as classification or regression.
        row_axis: the axis of the output that runs over the input rows, or None if it has none.
        class_axis: the axis of the output that runs over classes, or None. A one-logit head shaped [rows] has none.
        mean: shaped as the model's output, as are `variance` (unbiased), `std` and `stderr`.
        stderr: the sampling error of `mean`.
        samples_used: the number of samples, by row.
        probs: the mean probabilities, shaped as the output. A one-logit head gives the positive class's.
        probs_stderr: the sampling error of `probs`, in a run with a tolerance: it is what stops a row.
        entropy: of `probs`, in nats, shaped as the output without its class axis. Multilabel keeps that axis.
        mutual_information: the part of `entropy` that comes from disagreement between samples.
        angular_spread: for embeddings, how far the samples' directions scatter, in radians, without the last axis.
        samples: [samples, ...] when kept, and NaN past a row's count.
        taps: for a calibration, the mean of each of the tensors that it reads, as [rows, values].
    """

    task: str
    row_axis: int | None
    class_axis: int | None
    mean: Floats
    variance: Floats
    std: Floats
    stderr: Floats
    samples_used: NDArray[np.int64]
    probs: Floats | None = None
    probs_stderr: Floats | None = None
    entropy: Floats | None = None
    mutual_information: Floats | None = None
    angular_spread: Floats | None = None
    samples: NDArray[np.floating[Any]] | None = None
    taps: tuple[Floats, ...] = field(default=(), repr=False)

    def fields(self) -> dict[str, NDArray[Any]]:
        """The arrays that are present, by name."""
        return statistics_of(self) | self._decided

    @property
    def prediction(self) -> NDArray[Any] | None:
        """The likeliest class, shaped as `entropy`. For multilabel, whether each label applies."""
        return self._decided.get("prediction")

    @property
    def confidence(self) -> Floats | None:
        """The probability of the likeliest class."""
        return self._decided.get("confidence")

    @property
    def _decided(self) -> dict[str, NDArray[Any]]:
        return {} if self.probs is None else task_named(self.task)().decode({"probs": self.probs}, self.class_axis)

    def row_axis_of(self, field: str) -> int | None:
        """The axis of one field that runs over the input rows."""
        if field in BY_ROW:
            return 0
        if self.row_axis is None:
            return None
        if field == "samples":
            return self.row_axis + 1
        reduced = getattr(self, field).ndim < self.mean.ndim
        if reduced and self.class_axis is not None and self.class_axis < self.row_axis:
            return self.row_axis - 1
        return self.row_axis


_E = TypeVar("_E", bound=Estimate)


def statistics_of(estimate: Estimate) -> dict[str, NDArray[Any]]:
    return {each.name: v for each in fields(estimate) if isinstance(v := getattr(estimate, each.name), np.ndarray)}


def axes_in_field(estimate: Estimate, field: str, axes: tuple[int, int]) -> tuple[int, int] | None:
    """Where a sampled field has two axes of the output, all counted from the end. None if it lacks one of them."""
    rank = estimate.mean.ndim
    if field in BY_ROW:
        return None
    if getattr(estimate, field).ndim >= rank:
        return axes
    lacking = -1 if estimate.class_axis is None else estimate.class_axis - rank
    return None if lacking in axes else (axes[0] + (axes[0] < lacking), axes[1] + (axes[1] < lacking))


def rows_first(estimate: Estimate) -> dict[str, NDArray[Any]]:
    """The fields as the engine holds them. An output without a row axis is one row."""
    found = statistics_of(estimate)
    for name, values in found.items():
        if (axis := estimate.row_axis_of(name)) != 0:
            found[name] = values[None] if axis is None else np.moveaxis(values, axis, 0)
    return found


def placed(estimate: _E, names: Iterable[str]) -> _E:
    """The inverse, for those fields of `estimate` that still have their rows first."""
    moved: dict[str, Any] = {}
    for name in names:
        values, axis = getattr(estimate, name), estimate.row_axis_of(name)
        if axis != 0:
            moved[name] = values[0, ...] if axis is None else np.moveaxis(values, 0, axis)
    return replace(estimate, **moved) if moved else estimate


def take_estimate(estimate: _E, rows: NDArray[Any]) -> _E:
    """That of some of its rows."""
    taken: dict[str, Any] = {"taps": tuple(each[rows] for each in estimate.taps)}
    for name, values in statistics_of(estimate).items():
        if (axis := estimate.row_axis_of(name)) is not None:
            taken[name] = values.take(rows, axis)
    return replace(estimate, **taken)


def size_of(estimate: Estimate) -> int:
    """In bytes."""
    return sum(values.nbytes for values in (*statistics_of(estimate).values(), *estimate.taps))


def classes_after_rows(class_axis: int | None, row_axis: int | None) -> int | None:
    """Where an output's classes are once its rows come first."""
    return None if class_axis is None else class_axis + (row_axis is None or class_axis < row_axis)


def class_axis_of(estimate: Estimate) -> int | None:
    """With the rows first."""
    return classes_after_rows(estimate.class_axis, estimate.row_axis)


def named_outputs(estimates: Mapping[str, Estimate], class_names: Sequence[str]) -> set[str]:
    """The outputs that have as many classes as there are names."""
    sizes = {name: 1 if e.class_axis is None else e.mean.shape[e.class_axis] for name, e in estimates.items()}
    return outputs_for_names({n: task_named(e.task).class_count(sizes[n]) for n, e in estimates.items()}, class_names)


def outputs_for_names(classes: Mapping[str, int | None], class_names: Sequence[str]) -> set[str]:
    """`classes` has each output's number of them, or None if it has none."""
    counts = {name: count for name, count in classes.items() if count}
    if not counts:
        raise InputError("--class-names is given, but no output is a classifier's. Give --task classification.")
    named = {name for name, count in counts.items() if count == len(class_names)}
    if not named:
        found = ", ".join(f"{name!r} has {count}" for name, count in counts.items())
        raise InputError(
            f"--class-names gives {len(class_names)} names ({listing(class_names, 3)}), but {found} classes."
        )
    return named
