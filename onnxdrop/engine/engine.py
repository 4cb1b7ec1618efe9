"""A model with its settings, ready to be sampled. It is told each row's id, and decides nothing from the data."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Final

import numpy as np
from onnx import helper

from onnxdrop import model_io
from onnxdrop.engine.coarse_keys import write_coarse_ids
from onnxdrop.engine.context import CONTEXT, GlobalLayer, Tile, find_context, with_context
from onnxdrop.engine.executors import Executors
from onnxdrop.engine.keys import ContentIds
from onnxdrop.engine.layout import Layout
from onnxdrop.engine.padding import Padding
from onnxdrop.engine.planner import Planner
from onnxdrop.engine.prepared import prepare
from onnxdrop.engine.report import RunReport
from onnxdrop.engine.sessions import Sessions, compiled
from onnxdrop.engine.settings import Settings
from onnxdrop.errors import InputError
from onnxdrop.graph.geometry import Geometry
from onnxdrop.notices import Notices
from onnxdrop.origins import Scene
from onnxdrop.progress import Progress, no_progress
from onnxdrop.runtime.providers import EXACT, resolve_device
from onnxdrop.runtime.resident import on_device
from onnxdrop.signature import Array, takes_text
from onnxdrop.tasks.common.choosing import plainest_task
from onnxdrop.tasks.common.distributions import check_means
from onnxdrop.tasks.common.estimate import Estimate, class_axis_of, rows_first
from onnxdrop.tasks.common.task import OWN_OPTIONS, VALUES, Passes, Task

Feeds = dict[str, Array]
Estimates = dict[str, Estimate]
# The means of so many first rows are held against the tasks.
_CHECKED_ROWS: Final = 8


class Engine:
    """It can be shared between threads, pickled, and used on both sides of a fork.

    Feeds are in the model's types. `whole_task` is that of a model which answers with lists, with its options.
    `like` is an engine of the same model, whose work is not done again.

    Attributes:
        asked: the settings as they were given. In `settings` the precision is resolved.
        model: as it was given. `prepared` has its dropout on.
        notices: a run can add to them.
        global_layers: for tiles, those that take further inputs from `context`.
    """

    def __init__(self, model: model_io.Model, settings: Settings, like: "Engine | None" = None) -> None:
        self.model, self.device = model, resolve_device(settings.device, settings.precision)
        self.settings = replace(settings, precision=self.device.precision)
        self.notices = Notices()
        self.asked = settings
        earlier = like._made.planner if like and like._made else None
        self.global_layers: Sequence[GlobalLayer] = ()
        if like and earlier and earlier.settings.plans_like(self.settings):
            planner, self.global_layers = earlier.with_settings(self.settings), like.global_layers
        else:
            planner = Planner(prepare(model, self.settings), self.settings, earlier.tracer if earlier else None)
        if settings.tiled and not self.global_layers and planner.geometry and planner.geometry.maps:
            prepared, self.global_layers = with_context(planner.prepared, planner.geometry)
            planner = Planner(prepared, self.settings, planner.tracer) if self.global_layers else planner
        self.prepared = planner.prepared
        self._made: Executors | None = Executors(planner, self.device, self.notices)
        self._sibling: Engine | None = None
        self._checked_rows = 0
        self.inputs = tuple(spec for spec in planner.inputs if not spec.name.startswith(CONTEXT))
        self.outputs = self.prepared.outputs
        whole_task = self.prepared.whole_task if self.prepared.sampled else None
        self.tasks = {name: whole_task or planner.tasks[name] for name in self.outputs}
        self._content_ids = ContentIds(self.inputs)
        if self.device.notice:
            self.notices.add("device", self.device.notice)
        self.notices.merge(planner.notices)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_coarse_ids"}
        return state | {"_made": None, "_sibling": None, "notices": Notices(self.notices)}

    def with_settings(self, settings: Settings) -> "Engine":
        """The latest other one is kept, so that a series of calls opens the model once."""
        if settings == self.asked:
            return self
        if (sibling := self._sibling) is None or sibling.asked != settings:
            sibling = self._sibling = Engine(self.model, settings, like=self)
        return sibling

    def keep(self, sibling: "Engine | None") -> None:
        """Make this the one that `with_settings` has kept."""
        self._sibling = sibling

    def release(self) -> None:
        """Free its sessions, which hold a copy of the weights. A later run makes new ones."""
        self._made = None

    @cached_property
    def model_hash(self) -> str:
        return self.model.sha256()

    @cached_property
    def weights(self) -> int:
        """Their number."""
        return sum(math.prod(tensor.dims) for tensor in self.prepared.model.proto.graph.initializer)

    @property
    def report(self) -> RunReport:
        """For the latest run, or for a likely input before the first."""
        program = self._executors.program()
        plan, layout = program.plan, program.layout
        shared, sampled = (
            sum(node.op_type not in ("Constant", "Identity") for node in nodes) for nodes in (plan.prefix, plan.suffix)
        )
        return RunReport(
            plan=plan.kind,
            reason=plan.reason,
            device=str(self.device),
            sites=self.prepared.sites,
            shared_nodes=shared,
            sampled_nodes=sampled,
            narrowed_nodes=plan.narrowed,
            rows=layout.rows,
            rows_reason=layout.reason,
            row_axes=layout.row_axes(self.inputs),
            precision=self.device.precision,
            replay=self._executors.replay,
        )

    @property
    def geometry(self) -> Geometry | None:
        return self._executors.planner.geometry

    def layout(self, feeds: Feeds) -> Layout:
        """That of inputs like these, of which a few rows are enough."""
        return self._executors.layout(self._padding(feeds).feeds)

    def content_ids(self, feeds: Feeds, scene: Scene | None = None) -> Array:
        """`scene` is the image of a single row, of which `feeds` holds a tile."""
        ids = self._content_ids(feeds, {self.geometry.image.name: scene.runs()} if scene and self.geometry else None)
        if not self.settings.coarse_keys or any(map(takes_text, self.inputs)):
            return ids
        coarse: Array = self._coarse_ids({name: np.asarray(value) for name, value in feeds.items()})["ids"]
        different, told_apart = len(np.unique(ids)), len(np.unique(coarse))
        if told_apart < 0.9 * different - 1:
            raise InputError(
                f"the calibration is of version 2, whose keys give these {different:,} different rows only "
                f"{told_apart:,} sets of masks, so its coverage does not hold. Run `onnxdrop calibrate` again, or give "
                "--row-keys position."
            )
        return coarse

    def estimate(
        self,
        feeds: Feeds,
        ids: Array,
        whole_task: Task | None = None,
        *,
        keep_samples: bool = False,
        progress: Progress = no_progress,
        unwanted: Collection[str] = (),
    ) -> Estimates:
        """`unwanted` names spreads that the caller will not read."""
        if self._checked_rows < _CHECKED_ROWS:
            unwanted = set(unwanted) - {"variance"}

        def work(run: Any) -> Estimates:
            estimates: Estimates = run.estimates(keep_samples=keep_samples, progress=progress, unwanted=unwanted)
            return estimates

        return self._checked(self._estimates(feeds, ids, work, whole_task), len(ids))

    def estimate_beside_plain(
        self, feeds: Feeds, ids: Array, whole_task: Task | None = None, *, keep_samples: bool = False
    ) -> tuple[Estimates, Estimates]:
        """Also the statistics with dropout off, at little further cost."""
        padding = self._padding(feeds)
        both = self._executors.do(
            padding.feeds, ids, lambda run: run.beside_plain(keep_samples=keep_samples), whole_task
        )
        return self._checked(padding.estimates(both[0]), len(ids)), padding.estimates(both[1])

    def estimate_plain(self, feeds: Feeds, ids: Array, whole_task: Task | None = None) -> Estimates:
        return self._estimates(feeds, ids, lambda run: run.unsampled(), whole_task)

    def estimate_in_full(self, feeds: Feeds, ids: Array, whole_task: Task | None = None) -> Estimates:
        """With every sample, whatever `sure` and `tolerance` say."""
        settings = replace(self.settings, sure=None, tolerance=None)
        return self._estimates(feeds, ids, lambda run: run.estimates(), whole_task, settings)

    def plain(self, feeds: Feeds, count: int) -> dict[str, Array]:
        """The outputs and the taps of `count` rows, with dropout off."""
        if self.prepared.sampled:
            as_values = {"task": plainest_task(VALUES), "outputs": self.outputs, **dict.fromkeys(OWN_OPTIONS)}
            return self.with_settings(replace(self.asked, **as_values)).plain(feeds, count)  # type: ignore[arg-type]
        padding = self._padding(feeds)
        return padding.outputs(self._executors.do(padding.feeds, np.arange(count), lambda run: run.plain()))

    def plain_passes(self, feeds: Feeds, count: int) -> list[Passes]:
        """For a task that is not reduced."""

        def work(run: Any) -> list[Passes]:
            return [(image, iter(list(passes))) for image, passes in run.rows(1, active=False)]

        return self._executors.do(self._padding(feeds).feeds, np.arange(count), work)

    def context(self, tiles: Callable[[], Iterable[Tile]]) -> list[Feeds]:
        """For each tile of an image, the further inputs of the `global_layers`."""

        def padded() -> Iterable[Tile]:
            return ((self._padding(feeds).feeds, owned) for feeds, owned in tiles())

        sessions = Sessions(self.prepared.model, replace(self.device, precision=EXACT), self.settings.threads)
        return on_device(self.device, lambda: find_context(sessions, self.global_layers, padded))

    def _padding(self, feeds: Feeds) -> Padding:
        return Padding(self.geometry, feeds, is_tile=self.settings.tiled)

    def _estimates(
        self,
        feeds: Feeds,
        ids: Array,
        work: Callable[[Any], Estimates],
        whole_task: Task | None,
        settings: Settings | None = None,
    ) -> Estimates:
        padding = self._padding(feeds)
        return padding.estimates(self._executors.do(padding.feeds, ids, work, whole_task, settings))

    @property
    def _executors(self) -> Executors:
        """Made anew in a copy, and in a forked child, which has none of the threads of its parent's sessions."""
        if self._made is None or self._made.process != os.getpid():
            self._made = Executors(Planner(self.prepared, self.settings), self.device, self.notices)
        return self._made

    @cached_property
    def _coarse_ids(self) -> Any:
        needed = (spec for spec in self.inputs if not spec.optional)
        dtypes = {spec.name: helper.np_dtype_to_tensor_dtype(spec.dtype) for spec in needed}
        return compiled(lambda tape: {"ids": write_coarse_ids(tape, self.inputs)}, dtypes)

    def _checked(self, estimates: Mapping[str, Estimate], rows: int) -> Estimates:
        if self._checked_rows < _CHECKED_ROWS:
            for name in estimates.keys() & self.tasks.keys():
                mean = rows_first(estimates[name])["mean"]
                check_means(name, self.tasks[name], mean, class_axis_of(estimates[name]), self.notices)
            self._checked_rows += rows
        if self.settings.rate != 0 and not any(map(_may_vary, estimates.values())):
            self.notices.add(
                "no-spread",
                "every sample of some rows is the same, so their spread of 0 says nothing about uncertainty. Check "
                "that the dropout's ratio is above 0, that it is not switched off, and that it gets more than zeros.",
            )
        return dict(estimates)


def _may_vary(estimate: Estimate) -> bool:
    variance = estimate.variance
    # The first value nearly always tells, at a fraction of the cost.
    return bool(not variance.size or variance.item(0) or variance.any() or estimate.samples_used.max() < 2)
