"""For a task that samples tensors of its own in place of the model's outputs, and makes a list of their statistics."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Final

import numpy as np
from onnx import TensorProto

from onnxdrop import schema
from onnxdrop.engine.executor import Executor, Indices
from onnxdrop.engine.layout import TOGETHER
from onnxdrop.engine.sampling import Run
from onnxdrop.engine.sessions import compiled
from onnxdrop.engine.settings import Settings
from onnxdrop.errors import NotANumberError, OptionError
from onnxdrop.origins import size_of_image
from onnxdrop.progress import Progress, no_progress
from onnxdrop.signature import Array, InputSpec, take_rows
from onnxdrop.tasks.common.estimate import Estimate, rows_first
from onnxdrop.tasks.common.task import Task

# The statistics that a task's list can be made of.
FIELDS: Final = ("mean", "std", "entropy", "mutual_information")
# The statistics of all candidates take some twenty times the bytes of a sample, so only this many are held at once.
_SAMPLE_BYTES: Final = 1 << 22
_SIDES: Final = "sides"


def list_of(task: Task, statistics: Mapping[str, Mapping[str, Array]], image: Array) -> dict[str, Array]:
    """What `task.write_list` gives in an export. `image` is the model's input."""
    feeds = {f"{name}.{field}": each[field] for name, each in statistics.items() for field in FIELDS if field in each}
    sides = np.array(size_of_image(image)[::-1], np.float64)
    return _lister(replace(task, class_names=None), tuple(feeds))(feeds | {_SIDES: sides})


def list_of_pass(task: Task, values: Mapping[str, Array], image: Array) -> dict[str, Array]:
    """A single pass is its own mean, and its other fields mean nothing."""
    for name in (name for name, each in values.items() if not np.isfinite(each.sum())):
        raise _not_a_number(name)
    return list_of(task, {n: dict.fromkeys(FIELDS, each.astype(np.float64)) for n, each in values.items()}, image)


@functools.lru_cache(16)
def _lister(task: Task, names: tuple[str, ...]) -> Callable[[Mapping[str, Array]], dict[str, Array]]:
    fields: dict[str, dict[str, str]] = {}
    for name in names:
        tensor, _, field = name.rpartition(".")
        fields.setdefault(tensor, {})[field] = name
    dtypes = dict.fromkeys((*names, _SIDES), TensorProto.DOUBLE)
    return compiled(lambda tape: task.write_list(tape, fields, _SIDES), dtypes)


def _not_a_number(name: str) -> NotANumberError:
    return NotANumberError(f"the model's {name.removeprefix(schema.PREFIX)} are NaN or infinite. Check the input.")


class ListingRun:
    """In a Run's place. A few rows at a time are sampled, and only their lists are kept."""

    def __init__(
        self,
        task: Task,
        executor: Executor,
        settings: Settings,
        specs: Sequence[InputSpec],
        feeds: dict[str, Array],
        ids: Indices,
    ) -> None:
        self._task, self._run = task, functools.partial(Run, executor, settings, specs)
        self._specs, self._feeds, self._ids = specs, feeds, ids
        self._image = feeds[task.row_input(specs, []).name]
        layout, fitting = executor.program.layout, max(_SAMPLE_BYTES // max(executor.program.plan.result_bytes, 1), 1)
        self._at_a_time = layout.group or (len(ids) if layout.rows == TOGETHER else fitting)

    def estimates(
        self, *, keep_samples: bool = False, progress: Progress = no_progress, unwanted: Collection[str] = ()
    ) -> dict[str, Estimate]:
        if keep_samples:
            raise OptionError(f"the task {self._task.name} gives lists, and keeps no samples. Leave that option out.")
        return self._joined([self._list(run.estimates(progress=progress)) for run in self._runs()])

    def unsampled(self) -> dict[str, Estimate]:
        return self._joined([self._list(run.unsampled()) for run in self._runs()])

    def beside_plain(self, *, keep_samples: bool = False) -> tuple[dict[str, Estimate], dict[str, Estimate]]:
        if keep_samples:
            return self.estimates(keep_samples=True), self.unsampled()
        sampled, plain = zip(*(map(self._list, run.beside_plain()) for run in self._runs()), strict=True)
        return self._joined(sampled), self._joined(plain)

    def _runs(self) -> Iterator[Run]:
        if len(self._ids) <= self._at_a_time:
            yield self._run(self._feeds, self._ids)
            return
        for start in range(0, len(self._ids), self._at_a_time):
            rows = np.arange(start, min(start + self._at_a_time, len(self._ids)))
            yield self._run(take_rows(self._feeds, self._specs, rows), self._ids[rows])

    def _list(self, estimates: Mapping[str, Estimate]) -> tuple[dict[str, Array], Array]:
        """The fields of the list, and each row's number of samples."""
        statistics = {name: rows_first(each) for name, each in estimates.items()}
        for name, fields in statistics.items():
            if "entropy" not in fields and not np.isfinite(fields["mean"].sum()):
                raise _not_a_number(name)
        used = next(iter(estimates.values())).samples_used
        statistics = {
            name: {field: each[field].reshape(len(used), *each[field].shape[-2:]) for field in FIELDS if field in each}
            for name, each in statistics.items()
        }
        return list_of(self._task, statistics, self._image), used

    def _joined(self, parts: Sequence[tuple[dict[str, Array], Array]]) -> dict[str, Estimate]:
        starts = np.cumsum([0, *(len(used) for _, used in parts)])
        lists = [found | {"row": found["row"] + start} for (found, _), start in zip(parts, starts, strict=False)]
        joined = {name: np.concatenate([found[name] for found in lists]) for name in lists[0]}
        return {str(self._task.listing): self._task.listed(joined, np.concatenate([used for _, used in parts]))}
