"""Sampling for a task whose outputs have no mean. Each row runs by itself, and the task gets every pass."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from onnxdrop.engine.layout import INDEPENDENT, BatchAxisFinder, Layout, Place
from onnxdrop.engine.listing import list_of_pass
from onnxdrop.engine.plan import FOLDED, Plan
from onnxdrop.engine.sampling import Run
from onnxdrop.errors import ModelError
from onnxdrop.notices import Notices
from onnxdrop.options.sampling import NO_ROWS
from onnxdrop.progress import Progress, no_progress
from onnxdrop.signature import Array, InputSpec, row_axes, take_rows
from onnxdrop.tasks.common.estimate import Estimate
from onnxdrop.tasks.common.task import Passes, Task


class RowByRowFinder(BatchAxisFinder):
    """A row is an image, and each runs by itself. So nothing about the outputs needs a trial."""

    def layout(self, plan: Plan, feeds: Mapping[str, Array], cache: bool = True) -> Layout:
        axes, places = row_axes(self.inputs), dict.fromkeys(plan.results, Place(0, ()))
        return Layout(axes, places, INDEPENDENT if axes else NO_ROWS, "each image runs by itself", plan.group)

    def batched(self, plan: Plan, layout: Layout, feeds: Mapping[str, Array], cache: bool = True) -> Plan:
        return plan

    def _find_rows(self, specs: list[InputSpec]) -> tuple[InputSpec, ...]:
        image = next(iter(self._tasks.values())).row_input(specs, list(self._tasks))
        if len(image.shape or range(4)) == 3:
            return tuple(specs)
        batch = (image.shape or (None,))[0]

        def has_rows(spec: InputSpec) -> bool:
            return spec is image or bool(
                spec.shape and not spec.optional and spec.shape[0] in (batch, str(spec.shape[0]))
            )

        return tuple(replace(spec, row_axis=0) if has_rows(spec) else spec for spec in specs)


class DrawingRun(Run):
    """What the task tells of its reading is added to `notices`. With `is_decoded`, it gets its list of each pass."""

    def __init__(self, task: Task, notices: Notices, is_decoded: bool, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._task, self._notices, self._is_decoded = task, notices, is_decoded

    def plain(self) -> dict[str, Array]:
        """The outputs of one image after another, joined on their first axis."""
        passes = [next(self._passes(row, range(1), False)) for row in range(len(self._ids))]
        if any(len({each[name].shape[1:] for each in passes}) > 1 for name in passes[0]):
            raise ModelError("the model's outputs differ in shape from image to image. Give one image at a time.")
        return (
            passes[0]
            if len(passes) == 1
            else {n: np.concatenate([np.atleast_1d(p[n]) for p in passes]) for n in passes[0]}
        )

    def estimates(
        self, *, keep_samples: bool = False, progress: Progress = no_progress, unwanted: Collection[str] = ()
    ) -> dict[str, Estimate]:
        if keep_samples:
            raise ModelError(
                f"the task {self._task.name} keeps no samples, since each has a list of its own. Leave that option out."
            )
        samples = self._settings.samples
        return self._task.gather(self.rows(samples, active=True, progress=progress), samples, self._notices)

    def unsampled(self) -> dict[str, Estimate]:
        return self._task.gather(self.rows(self._plain_passes, active=False), 0, self._notices)

    def rows(self, passes: int, *, active: bool, progress: Progress = no_progress) -> Iterator[Passes]:
        given = np.asarray(self._feeds[self._task.row_input(self._specs, []).name])
        for row in range(len(self._ids)):
            drawn = self._passes(row, range(passes), active)
            yield given, (list_of_pass(self._task, each, given) for each in drawn) if self._is_decoded else drawn
            progress(1.0)

    def _passes(self, row: int, samples: range, active: bool) -> Iterator[dict[str, Array]]:
        """Each sample's outputs, as for a batch of one image."""
        plan, rows = self._program.plan, np.full(self._layout.group or 1, row)
        feeds = self._feeds if len(rows) == len(self._ids) == 1 else take_rows(self._feeds, self._specs, rows)
        shared = self._shared(row, feeds, self._ids[rows])
        for part in self._executor.parts(samples):
            drawn = self._executor.draw(shared, part, active)
            if plan.kind == FOLDED:
                axes = {name: held.axis if (held := plan.rows[plan.results[name]]) else 0 for name in drawn}
                drawn = {
                    name: np.moveaxis(values, axes[name], 0) if axes[name] else values for name, values in drawn.items()
                }
            elif len(rows) == 1:
                yield drawn
                continue
            elif any(values.shape[:1] != rows.shape for values in drawn.values()) or all(
                values.ndim < 3 for values in drawn.values()
            ):
                raise ModelError(
                    f"the detector takes exactly {len(rows)} images, and lists their boxes together. Export it for one "
                    "image, or for any number."
                )
            yield from ({name: values[at : at + 1] for name, values in drawn.items()} for at in range(len(part)))
