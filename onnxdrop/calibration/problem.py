"""Reading labelled rows, and checking them against the output that they belong to."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from onnxdrop.calibration import labels as label_forms
from onnxdrop.calibration.classifier import ClassifierFit
from onnxdrop.calibration.examples import Examples, Inputs, PathLike, open_labelled, written_labels
from onnxdrop.calibration.fits import Fit, Ints, Labels, Raw
from onnxdrop.calibration.pixels import PixelTruth
from onnxdrop.calibration.places import ROWS, Places, Truth, grid_of
from onnxdrop.calibration.tables import FITS, check_row_axis, fit_for, from_estimate
from onnxdrop.calibration.tokens import TokenTruth
from onnxdrop.data import ReadOptions
from onnxdrop.data.aligning import label_parts
from onnxdrop.data.labels import read_label_rows
from onnxdrop.data.masks import open_masks, streamed
from onnxdrop.engine.layout import Layout
from onnxdrop.engine.monte_carlo import MonteCarlo, layout_of, task_of
from onnxdrop.errors import InputError, ModelError, OptionError
from onnxdrop.pipeline.rate import settle_rate
from onnxdrop.pipeline.rows import Rows
from onnxdrop.signature import Array
from onnxdrop.tasks.classes import Segmentation


@dataclass(frozen=True, kw_only=True)
class Problem:
    """One output of a model, and labelled rows that fit it. `columns` counts its classes or targets.

    Attributes:
        first: the inputs of the first rows, and the `layout` that they have.
        places: a sample of the rows' pixels or tokens, if those are labelled. `labels` then holds theirs.
    """

    output: str
    fit: type[Fit]
    columns: int
    examples: Examples
    labels: Labels
    first: dict[str, Array]
    layout: Layout
    places: Places | None

    @property
    def classes(self) -> bool:
        return self.fit is ClassifierFit

    @property
    def over(self) -> str:
        """What a label belongs to, in the plural."""
        return self.places.truth.over if self.places else ROWS

    @property
    def rows(self) -> Ints:
        """Those that have a label."""
        return self.places.rows if self.places else np.arange(self.examples.count)

    def entries(self, rows: Ints) -> Ints:
        """Where these rows are among the labels and the predictions."""
        return self.places.of(rows) if self.places else rows

    def warnings(self, plain: Raw) -> list[str]:
        """Labels that are shifted or named in another order look like a model that knows nothing."""
        finding = (
            ClassifierFit.against_chance(plain, self.labels, self.over)
            if self.classes
            else self.fit.against_chance(plain, self.labels)
        )
        advice = "Check that the labels match the rows, and the model's classes or units."
        return [f"the model {finding}. {advice}"] if finding else []


def only_output(output: str | None) -> list[str] | None:
    """`output` as MonteCarlo's `outputs`."""
    if not isinstance(output, str | None):
        raise OptionError(f"output must be the name of one output, but is {output!r:.60}.")
    return None if output is None else [output]


def load_problem(
    sampler: MonteCarlo,
    inputs: Inputs,
    labels: ArrayLike | PathLike,
    options: ReadOptions | None,
    class_names: Sequence[str] | None,
    notices: list[str],
    head: str | None,
    ignore_index: int | None,
) -> Problem:
    """Read and check everything, for the only output or the only classifier's, at the cost of the first batch."""
    output = _labelled_output(sampler)
    fit = fit_for(sampler.tasks[output], output, head)
    examples, column = open_labelled(
        inputs, labels, sampler.inputs, options, sampler.tasks[output] == Segmentation.name
    )
    settle_rate(sampler, examples.source)
    first = next(Rows(sampler, notices).windows(examples.source))[0]
    estimate = sampler.run(first.inputs)[output]
    grid, places = grid_of(estimate), None
    if grid and math.prod(grid) == 1 and examples.largest:
        # A first text of one token looks like a row with one class.
        grid = grid_of(sampler.run(examples.largest)[output])
    if math.prod(grid) > 1:
        check_row_axis(estimate, output)
        columns = max(1 if estimate.class_axis is None else estimate.mean.shape[estimate.class_axis], 2)
        label_forms.check_count(class_names, columns)
        truth = _truth(examples, labels, column, grid, columns, class_names, ignore_index, notices)
        places = Places.sample(truth, examples.count, columns, sampler.seed, notices)
        encoded = places.labels
    elif ignore_index is not None:
        raise OptionError("--ignore-index is for pixels and tokens, but the model has one answer a row. Leave it out.")
    else:
        columns = from_estimate(estimate, output, head).center.shape[1]
        columns = task_of(sampler, output).class_count(columns) or columns
        written = written_labels(examples, labels, column, notices)
        encoded = label_forms.encode(written, examples.count, fit is ClassifierFit, columns, class_names, notices)
    return Problem(
        output=output, fit=fit, columns=columns, examples=examples, labels=encoded, first=first.inputs,
        layout=layout_of(sampler, first.inputs), places=places,
    )  # fmt: skip


def _labelled_output(sampler: MonteCarlo) -> str:
    tasks = sampler.tasks
    by_row = [name for name, task in tasks.items() if task == ClassifierFit.task]
    names = by_row or [name for name, task in tasks.items() if len(tasks) == 1 or FITS.get(task) is ClassifierFit]
    if FITS.keys().isdisjoint(tasks.values()):
        return next(iter(tasks))
    if len(names) != 1:
        raise ModelError(f"the model has the outputs {list(tasks)}. Name the labelled one with --output-name.")
    return names[0]


def _truth(
    examples: Examples, labels: Any, column: str | None, grid: tuple[int, ...], classes: int,
    class_names: Sequence[str] | None, ignore_index: int | None, notices: list[str],
) -> Truth:  # fmt: skip
    source, count = examples.source, examples.count
    if len(grid) > 1:
        masks = (
            open_masks(labels, examples.ids, count, notices)
            if column is None
            else streamed(lambda: label_parts(source), repr(column))
        )
        return PixelTruth(masks, examples, grid, classes, ignore_index, notices)
    if column is not None:
        written = [row for part in label_parts(source) for row in part]
    elif not isinstance(labels, str | os.PathLike):
        written = list(labels if isinstance(labels, Sequence) else np.atleast_1d(labels))
    elif os.path.isdir(labels):
        raise InputError(
            f"{os.fspath(labels)} is a folder, but the model gives a class for each of {grid[0]} tokens, and not for "
            "pixels. Masks need an output such as [batch, classes, height, width]."
        )
    else:
        written = read_label_rows(labels, count, notices)
    return TokenTruth(written, examples, classes, class_names, ignore_index, notices)
