"""The tasks that answer with a list for each row: which inputs are sampled for it, and with which names it is told."""

from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np

from onnxdrop.cells import listing
from onnxdrop.data import Batch
from onnxdrop.data.source import BATCH_TOKENS
from onnxdrop.engine.estimate import Estimate, rows_first
from onnxdrop.engine.running import split
from onnxdrop.errors import InputError
from onnxdrop.origins import Passage, Window, implied_sizes
from onnxdrop.pipeline.answers import named_outputs
from onnxdrop.signature import Array, InputSpec
from onnxdrop.tasks import Task
from onnxdrop.tasks.answers import find_answers
from onnxdrop.tasks.boxes import Boxes, find_objects
from onnxdrop.tasks.entities import Entities, find_entities
from onnxdrop.tasks.findings import Found

# Gives the estimates for some inputs and their row ids, with or without the samples.
Sample = Callable[[dict[str, Array], Array, bool], dict[str, Estimate]]
_Statistics = dict[str, dict[str, Array]]
# What each further window of a text adds to its row id, so that it has masks of its own.
_WINDOW_STEP: Final = 1 << 40


def find(
    task: type[Task], batch: Batch, specs: Sequence[InputSpec], sample: Sample, names: Sequence[str] | None
) -> list[Found]:
    origins: list[Any] = [None] * len(batch.rows) if batch._origins is None else list(batch._origins)
    if task is Boxes:
        for name, size in implied_sizes(origins[0].given).items() if origins[0] else ():
            if (np.asarray(batch.inputs.get(name, size)) != size).any():
                raise InputError(f"boxes are scaled to each image already, so leave out {name}: it is filled in.")
        (estimate,) = sample(batch.inputs, batch.rows, False).values()
        fields = rows_first(estimate)
        rows = ({name: values[at] for name, values in fields.items()} for at in range(len(origins)))
        found = [find_objects(row, frame, names) for row, frame in zip(rows, origins, strict=True)]
        used = list(estimate.samples_used)
    else:
        passages = [each for each in origins if isinstance(each, Passage)]
        if not passages:
            raise InputError(
                f"the task {task.name} answers in the text's own words, so it needs texts and their --tokenizer, but "
                f"was given {listing(list(batch.inputs))} as numbers."
            )
        windows = _sampled(passages, batch, specs, sample, names if task is Entities else None)
        found = [
            find_entities(passage, each, names or ()) if task is Entities else find_answers(passage, each)
            for passage, each in zip(passages, windows, strict=True)
        ]
        used = [max(fields["samples_used"] for each in row for fields in each.values()) for row in windows]
    return [Found(each.records, each.fields | {"samples_used": n}) for each, n in zip(found, used, strict=True)]


def _sampled(
    passages: Sequence[Passage], batch: Batch, specs: Sequence[InputSpec], sample: Sample, names: Sequence[str] | None
) -> list[list[_Statistics]]:
    """By row and window. Windows of one length run together. Without `names`, they keep their samples."""
    by_length: dict[int, list[tuple[int, int, Window]]] = {}
    for row, passage in enumerate(passages):
        for at, window in enumerate(passage.windows):
            by_length.setdefault(len(next(iter(window.inputs.values()))), []).append((row, at, window))
    found: list[list[_Statistics]] = [[{} for _ in passage.windows] for passage in passages]
    unbatched = all(spec.row_axis is None for spec in specs)
    for length, alike in by_length.items():
        for part in split(alike, 1 if unbatched else max(BATCH_TOKENS // length, 1)):
            rows, places, windows = zip(*part, strict=True)
            inputs = dict(batch.inputs)
            for spec in (each for each in specs if each.name in inputs):
                if spec.name in windows[0].inputs:
                    stacked = np.stack([window.inputs[spec.name] for window in windows], spec.row_axis or 0)
                    inputs[spec.name] = stacked[0] if unbatched else stacked
                elif spec.row_axis is not None:
                    inputs[spec.name] = inputs[spec.name].take(rows, spec.row_axis)
            estimates = sample(inputs, batch.rows[list(rows)] + np.array(places) * _WINDOW_STEP, not names)
            if names:
                named_outputs(estimates, names)
            for name, estimate in estimates.items():
                fields = rows_first(estimate)
                for index, (row, at) in enumerate(zip(rows, places, strict=True)):
                    found[row][at][name] = {field: values[index] for field, values in fields.items()}
    return found
