"""Reading labelled rows, and checking them against the output that they belong to."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from onnxdrop.batch import Batch
from onnxdrop.calibration import chance, label_sets
from onnxdrop.calibration import labels as label_forms
from onnxdrop.calibration.examples import Examples, open_labelled, written_labels
from onnxdrop.calibration.label_sample import USUALLY_IGNORED, LabelSample, Truth
from onnxdrop.calibration.objects import check_objects, read_annotations
from onnxdrop.calibration.pixels import PixelTruth, ValueTruth
from onnxdrop.calibration.tokens import TokenTruth
from onnxdrop.cells import objects
from onnxdrop.data.annotations.truth import Annotations
from onnxdrop.data.feed import FOLDER
from onnxdrop.data.label_tables import in_rows_order
from onnxdrop.data.labels import read_label_rows
from onnxdrop.data.masks import Masks, open_masks, streamed
from onnxdrop.data.opening import Inputs, PathLike
from onnxdrop.engine.layout import Layout
from onnxdrop.errors import InputError, ModelError, OptionError
from onnxdrop.fits.classifier import ClassifierFit
from onnxdrop.fits.dense import column_axis, grid_of
from onnxdrop.fits.digest import left_out_notice
from onnxdrop.fits.fit import Fit, Ints, Labels, Raw
from onnxdrop.fits.tables import check_row_axis, fit_for, from_estimate
from onnxdrop.notices import Notice, Notices
from onnxdrop.predict.loop import Loop, Stretch
from onnxdrop.predict.predictor import Predictor, Request
from onnxdrop.tasks.common.estimate import rows_first
from onnxdrop.tasks.common.task import CLASSES, LABELS, OBJECTS, PIXELS, ROWS, VALUES

STATISTICS = Request(lists=False)


@dataclass(frozen=True, kw_only=True)
class Problem:
    """One output of a model, and labelled rows that fit it. `columns` counts its classes or targets.

    Attributes:
        positions: of the examples that count.
        first: the first rows, and the `layout` that they have.
        label_sample: a sample of the rows' pixels or tokens, if those are labelled. `labels` then holds theirs.
        target_axis: where a map of values has its targets, with the rows first, if it has such an axis.
        folder_names: the classes, if only the images' folders or the annotations name them.
        annotations: a detector's. `labels` then holds each image's TrueObjects.
        least: a detector's, and `least_listed` too: see `Scoring`.
    """

    output: str
    fit: type[Fit]
    columns: int
    examples: Examples
    positions: Ints
    labels: Labels
    first: Batch
    layout: Layout
    label_sample: LabelSample | None
    target_axis: int | None
    folder_names: Sequence[str] | None = None
    annotations: Annotations | None = None
    least: float = 0
    least_listed: float = 0

    def named(self, predictor: Predictor) -> Predictor:
        """With the folders as the names of its classes, if it has no others."""
        return predictor.with_options({"class_names": self.folder_names}) if self.folder_names else predictor

    @property
    def classes(self) -> bool:
        """The output holds probabilities, of classes or of labels."""
        return self.fit.calibrator != VALUES

    @property
    def over(self) -> str:
        """What a label belongs to, in the plural."""
        return self.label_sample.truth.over if self.label_sample else OBJECTS if self.annotations else ROWS

    @property
    def rows(self) -> Ints:
        """Those that have a label. With one for each row, they are counted along `positions`."""
        return self.label_sample.rows if self.label_sample else np.arange(len(self.positions))

    def entries(self, rows: Ints) -> Ints:
        """Where these rows are among the labels and the predictions."""
        return self.label_sample.of(rows) if self.label_sample else rows

    def check_agreement(self, plain: Raw) -> list[Notice]:
        """Refuse labels of which the model knows nothing, and return reasons to doubt others."""
        if not self.classes:
            return chance.check_values(plain, self.labels)
        if self.annotations:
            check_objects(plain, self.labels)
        elif self.fit.calibrator == LABELS:
            chance.check_labels(plain, self.labels)
        else:
            chance.check_classes(plain, self.labels, self.over)
        return []


def with_output(options: Mapping[str, Any], output: str | None) -> dict[str, Any]:
    """The options that compute only the labelled output, if that is named."""
    if not isinstance(output, str | None):
        raise OptionError(f"output must be the name of one output, but is {output!r:.60}.")
    return dict(options) if output is None else {**options, "outputs": [output]}


def load_problem(
    predictor: Predictor, inputs: Inputs, labels: ArrayLike | PathLike, notices: Notices, **reading: Any
) -> Problem:
    """Read and check everything, for the only output or the only classifier's, at the cost of the first batch."""
    engine, decision, names = predictor.engine, predictor.options.decision, predictor.card.class_names
    output = _labelled_output(predictor)
    task = engine.tasks[output]
    fit = fit_for(task.name, output, decision.head)
    if fit.calibrator == OBJECTS:
        return _load_objects(predictor, fit, Examples(predictor, inputs, **reading), labels, notices)
    if fit.calibrator == LABELS:
        reading["label_set"] = tuple(names or ())
    examples, column = open_labelled(predictor, inputs, labels, masks=task.labelled_by == PIXELS, **reading)
    labels = in_rows_order(labels, examples.wanted(names), notices)
    left_out = _seen_before(predictor, examples, notices)
    first = next(Loop(predictor, STATISTICS, notices=notices).outcomes(examples.source))
    estimate = first.estimates[output]
    grid, axis, label_sample = () if decision.head else grid_of(estimate), column_axis(estimate), None
    if grid and math.prod(grid) == 1 and examples.largest:
        # A first text of one token looks like a row with one class.
        Loop(predictor, STATISTICS).run(examples.largest, longest := Stretch())
        grid = grid_of(longest.outcomes[0].estimates[output])
    folder_names = None
    positions = np.delete(np.arange(examples.count), left_out)
    if math.prod(grid) > 1:
        check_row_axis(estimate, output)
        columns = 1 if axis is None else rows_first(estimate)["mean"].shape[axis]
        columns = task.class_count(columns) or columns
        if fit.calibrator == VALUES:
            maps, ignored = _masks(examples, labels, column, notices), decision.ignore_index
            truth: Truth = ValueTruth(
                maps, examples, grid, columns, axis and axis - 1, ignored, predictor.output_covers, notices
            )
        else:
            label_forms.check_count(names, columns)
            truth = _truth(predictor, examples, labels, column, grid, columns, notices)
        label_sample = LabelSample.sample(truth, examples.count, columns, engine.settings.seed, left_out, notices)
        encoded = label_sample.labels
        if task.assumed and np.isin(encoded, (0, 1, USUALLY_IGNORED)).all():
            raise InputError(
                f"the labels look like masks, but nothing says that {output!r} holds class scores. Give --task "
                "segmentation if it does, and --task regression if it holds values."
            )
    elif decision.ignore_index is not None:
        raise OptionError("--ignore-index is for pixels and tokens, but the model has one answer a row. Leave it out.")
    else:
        columns = from_estimate(estimate, output, decision.head).center.shape[1]
        columns = task.class_count(columns) or columns
        written = written_labels(examples, labels, column, names or (), notices)
        if fit is ClassifierFit and column == FOLDER and examples.are_image_files and _may_name_classes(predictor):
            folders = np.concatenate(list(examples.source.written_labels()))
            if ordered := label_forms.folder_classes(folders, columns, names):
                folder_names, names, written = None if names else ordered, ordered, folders
        if fit.calibrator == LABELS:
            encoded = label_sets.encode(written, examples.count, columns, names, notices)
        else:
            encoded = label_forms.encode(written, examples.count, fit is ClassifierFit, columns, names, notices)
        encoded = encoded[positions]
    return Problem(
        output=output,
        fit=fit,
        columns=columns,
        examples=examples,
        positions=positions,
        labels=encoded,
        first=first.batch,
        layout=engine.layout(first.batch.inputs),
        label_sample=label_sample,
        target_axis=axis if label_sample and fit.calibrator == VALUES else None,
        folder_names=folder_names,
    )


def _load_objects(predictor: Predictor, fit: type[Fit], examples: Examples, labels: Any, notices: Notices) -> Problem:
    assert predictor.whole_task is not None
    if predictor.options.decision.ignore_index is not None:
        raise OptionError("--ignore-index is for pixels and tokens. Mark a region as a crowd in COCO's annotations.")
    scoring = predictor.whole_task.decided([]).scoring()
    annotations, first = read_annotations(predictor, examples, labels), next(iter(examples.source))
    positions = np.delete(np.arange(examples.count), _seen_before(predictor, examples, notices))
    return Problem(
        output=OBJECTS,
        fit=fit,
        columns=len(annotations.is_annotated),
        examples=examples,
        positions=positions,
        labels=objects(annotations.images)[positions],
        first=first,
        layout=predictor.engine.layout(first.inputs),
        label_sample=None,
        target_axis=None,
        folder_names=None if predictor.card.class_names else annotations.names,
        annotations=annotations,
        least=scoring.least,
        least_listed=scoring.least_listed,
    )


def _may_name_classes(predictor: Predictor) -> bool:
    """Neither the caller nor a calibration has named them."""
    record = predictor.calibration
    return predictor.options.decision.class_names is None and not (record and record.class_names)


def _seen_before(predictor: Predictor, examples: Examples, notices: Notices) -> range:
    """The calibration's own rows, which would flatter it."""
    record = predictor.calibration
    seen = record.input_digest.find(examples.hashes) if record and record.input_digest else range(0)
    if len(seen) == examples.count:
        raise InputError(
            f"these {examples.count:,} rows are those that the calibration was made on, which would flatter it. "
            "Evaluate on other rows, or leave out --calibration to cross-fit on these."
        )
    if seen:
        notices.merge([left_out_notice(seen)])
    return seen


def _labelled_output(predictor: Predictor) -> str:
    """A classifier of rows comes before one of pixels or tokens."""
    tasks = predictor.engine.tasks
    classifiers = [name for name, task in tasks.items() if task.calibrator == CLASSES]
    names = [name for name in classifiers if not tasks[name].labelled_by] or classifiers
    names = names or [name for name, task in tasks.items() if task.calibrator == LABELS]
    if len(tasks) == 1 or (not names and predictor.whole_task) or not any(task.calibrator for task in tasks.values()):
        return next(iter(tasks))
    if len(names) != 1:
        raise ModelError(f"the model has the outputs {list(tasks)}. Name the labelled one with --output-name.")
    return names[0]


def _masks(examples: Examples, labels: Any, column: str | None, notices: Notices) -> Masks:
    if column is None:
        return open_masks(labels, examples.ids, examples.count, notices)
    return streamed(examples.source.written_labels, repr(column))


def _truth(
    predictor: Predictor,
    examples: Examples,
    labels: Any,
    column: str | None,
    grid: tuple[int, ...],
    classes: int,
    notices: Notices,
) -> Truth:
    source, decision = examples.source, predictor.options.decision
    if len(grid) > 1:
        masks = _masks(examples, labels, column, notices)
        return PixelTruth(masks, examples, grid, classes, decision.ignore_index, predictor.output_covers, notices)
    if column is not None:
        written = [row for part in source.written_labels() for row in part]
    elif not isinstance(labels, str | os.PathLike):
        written = list(labels if isinstance(labels, Sequence) else np.atleast_1d(labels))
    elif os.path.isdir(labels):
        raise InputError(
            f"{os.fspath(labels)} is a folder, but the model gives a class for each of {grid[0]} tokens, and not for "
            "pixels. Masks need an output such as [batch, classes, height, width]."
        )
    else:
        written = read_label_rows(labels, examples.wanted(), notices)
    return TokenTruth(written, examples, classes, predictor.card.class_names, decision.ignore_index, notices)
