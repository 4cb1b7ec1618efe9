"""Sampling texts that are read whole, in overlapping windows."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Final

import numpy as np

from onnxdrop.batch import Batch
from onnxdrop.cells import listing, split
from onnxdrop.errors import InputError
from onnxdrop.limits import BATCH_TOKENS
from onnxdrop.origins import Passage, Window
from onnxdrop.signature import Array, InputSpec
from onnxdrop.tasks.common.estimate import named_outputs, rows_first
from onnxdrop.tasks.common.task import Sample, Task

# By output, the fields of one window.
WindowFields = dict[str, dict[str, Array]]
# What each further window of a text adds to its row's number, so that it has masks of its own.
_WINDOW_STEP: Final = 1 << 40


def sample_windows(
    task: Task, batch: Batch, specs: Sequence[InputSpec], sample: Sample, *, keep_samples: bool
) -> Iterator[tuple[Passage, list[WindowFields]]]:
    """Each row's text, and the statistics of its windows. Windows of one length run together."""
    passages = [each for each in (() if batch.origins is None else batch.origins) if isinstance(each, Passage)]
    if not passages:
        raise InputError(
            f"the task {task.name} answers in the text's own words, so it needs texts and their --tokenizer, but "
            f"was given {listing(list(batch.inputs))} as numbers."
        )
    by_length: dict[int, list[tuple[int, int, Window]]] = {}
    for row, passage in enumerate(passages):
        for at, window in enumerate(passage.windows):
            by_length.setdefault(len(next(iter(window.inputs.values()))), []).append((row, at, window))

    found: list[list[WindowFields]] = [[{} for _ in passage.windows] for passage in passages]
    unbatched = all(spec.row_axis is None for spec in specs)
    for length, alike in by_length.items():
        for part in split(alike, 1 if unbatched else max(BATCH_TOKENS // length, 1)):
            rows, positions, windows = zip(*part, strict=True)
            inputs = _inputs(batch, specs, rows, windows, unbatched)
            estimates = sample(inputs, batch.rows[list(rows)] + np.array(positions) * _WINDOW_STEP, keep_samples)
            if task.is_classifier and task.class_names:
                named_outputs(estimates, task.class_names)
            for name, estimate in estimates.items():
                fields = rows_first(estimate)
                for index, (row, at) in enumerate(zip(rows, positions, strict=True)):
                    found[row][at][name] = {field: values[index] for field, values in fields.items()}
    return zip(passages, found, strict=True)


def most_samples(windows: Sequence[Mapping[str, Mapping[str, Array]]]) -> Array:
    return max(fields["samples_used"] for outputs in windows for fields in outputs.values())


def _inputs(
    batch: Batch, specs: Sequence[InputSpec], rows: Sequence[int], windows: Sequence[Window], unbatched: bool
) -> dict[str, Array]:
    """An input that the tokenizer does not fill is that of each window's row."""
    inputs = dict(batch.inputs)
    for spec in (each for each in specs if each.name in inputs):
        if spec.name in windows[0].inputs:
            stacked = np.stack([window.inputs[spec.name] for window in windows], spec.row_axis or 0)
            inputs[spec.name] = stacked[0] if unbatched else stacked
        elif spec.row_axis is not None:
            inputs[spec.name] = inputs[spec.name].take(rows, spec.row_axis)
    return inputs
