"""What one process holds to sample a model: a plan and sessions for each shape of input, made when first needed."""

import contextlib
import gc
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Final, TypeVar

import numpy as np
from onnx import TensorProto

from onnxdrop.engine.buckets import alike, padded_texts, trial_texts
from onnxdrop.engine.buffered import BufferedExecutor, Scratch, is_buffered
from onnxdrop.engine.drawing import DrawingRun
from onnxdrop.engine.executor import Executor, MistracedError
from onnxdrop.engine.layout import TOGETHER, Layout
from onnxdrop.engine.listing import ListingRun
from onnxdrop.engine.lookups import check_indices, table_sizes
from onnxdrop.engine.planner import Planner
from onnxdrop.engine.program import Program
from onnxdrop.engine.resident import ResidentExecutor
from onnxdrop.engine.sampling import Run
from onnxdrop.engine.sessions import Sessions, nothing_reduced, spared_weights
from onnxdrop.engine.settings import Settings
from onnxdrop.engine.stacked import StackedExecutor, takes_single_samples
from onnxdrop.errors import GpuMemoryError, ModelError, RunError
from onnxdrop.graph.branches import switch_values
from onnxdrop.graph.rows import with_rows
from onnxdrop.notices import Notices
from onnxdrop.runtime.placement import on_cpu_notice
from onnxdrop.runtime.providers import FLOAT16, INT8, Device
from onnxdrop.runtime.resident import on_device
from onnxdrop.signature import Array, row_axes, take_rows, takes_text
from onnxdrop.tasks.common.estimate import Estimate
from onnxdrop.tasks.common.task import Task

_MOST_PLANS: Final = 2048
_MOST_SESSIONS: Final = 10

_T = TypeVar("_T")
# All of them run on one thread, so each can make the others give way.
_ON_GPUS: "weakref.WeakSet[Executors]" = weakref.WeakSet()


class Executors:
    """It can be shared between threads, and adds to `notices`. `replay` is that of the latest run's executor."""

    def __init__(self, planner: Planner, device: Device, notices: Notices) -> None:
        prepared, settings = planner.prepared, planner.settings
        self._prepared, self._settings, self._device, self._notices = prepared, settings, device, notices
        self.planner, self.process = planner, os.getpid()
        self.inputs = self.planner.inputs
        self._latest: Program | None = None
        self.replay: str | None = None
        self._lock = threading.Lock()
        self._buckets: dict[object, bool] = {}
        self._spared = spared_weights(prepared.model, settings)
        self._sessions = Sessions(prepared.model, device, settings.threads, self._spared)
        self._executors: dict[object, Executor] = {}
        self._planners: dict[object, Planner] = {}
        self._scratch = Scratch()
        # After a GPU ran out of memory: the largest tensor that the prefix and the step may make.
        self._most_bytes = (sys.maxsize, sys.maxsize)
        self._table_sizes = table_sizes(prepared.model.proto.graph) if device.name == "cuda" else {}
        if device.name == "cuda":
            _ON_GPUS.add(self)

    def program(self) -> Program:
        """That of the latest run, or of a likely input before the first."""
        with self._lock:
            return self._latest or self.planner.example()

    def layout(self, feeds: Mapping[str, Array]) -> Layout:
        return self._fitting(lambda: self._executor(feeds).program.layout, 1)

    def do(
        self,
        feeds: dict[str, Array],
        ids: Array,
        work: Callable[[Any], _T],
        whole_task: Task | None = None,
        settings: Settings | None = None,
    ) -> _T:
        """Give `work` a Run. Try again with a plan that trusts no traced size, or on a GPU with smaller batches."""
        check_indices(feeds, self._table_sizes)
        task, is_drawn = whole_task or self._prepared.whole_task, not self.planner.is_reduced
        run: Callable[..., object] = Run
        if task and is_drawn:
            run = partial(DrawingRun, task, self._notices, bool(self._prepared.sampled))
        elif task and self._prepared.sampled:
            run = partial(ListingRun, task)

        def attempt() -> _T:
            given = self._bucketed(feeds) if self._device.name == "cuda" else feeds
            executor = self._executor(given)
            layout = executor.program.layout
            if layout.rows == TOGETHER and len(ids) % (layout.group or 1):
                self._notices.add(
                    "group-filled",
                    f"the model takes {layout.group} rows at a time and mixes them. The last group was filled up by "
                    "repeating its rows.",
                )
            while True:
                try:
                    found = work(run(executor, settings or self._settings, self.inputs, given, ids))
                    self.replay = executor.replay
                    return found
                except MistracedError as error:
                    executor = self._executor(given, str(error))
                except RunError as error:
                    if executor.program.plan.is_tried:
                        executor = self._executor(given, "the rows of a dropout are not where a trial found them")
                        continue
                    if is_drawn or not self._prepared.ragged:
                        raise
                    raise ModelError(f"{self._prepared.about_lists()} The run stopped because {error}") from error

        return self._fitting(attempt, len(ids))

    def release(self) -> None:
        """Free all sessions and buffers. They are made again as they are needed."""
        self._sessions.slots.clear()
        self._sessions = Sessions(self._prepared.model, self._device, self._settings.threads, self._spared)
        self._executors.clear()
        self._scratch = Scratch()

    def _fitting(self, attempt: Callable[[], _T], rows: int) -> _T:
        """On a GPU that runs out of memory, start again with half the batch."""
        if self._device.name == "cpu":
            return attempt()

        def until_it_fits() -> _T:
            is_last = False
            while True:
                try:
                    return attempt()
                except MemoryError as error:
                    # NumPy's, which is about the host, has a class of its own.
                    if type(error) not in (MemoryError, GpuMemoryError):
                        raise
                could_halve = self._halve(rows)
                # A session keeps all the memory that it ever took. The error, now gone, held on to the sessions too.
                for each in list(_ON_GPUS):
                    each.release()
                gc.collect()
                if is_last and not could_halve:
                    self._most_bytes = (sys.maxsize, sys.maxsize)
                    raise GpuMemoryError(
                        f"the GPU has {self._device.free_bytes() >> 20:,} MiB free, which is too little for the model "
                        "and the smallest batch. End other programs on it, or give --precision float16 or --device cpu."
                    )
                is_last = not could_halve

        return on_device(self._device, until_it_fits)

    def _halve(self, rows: int) -> bool:
        """Halve the batches that the latest executor made of so many rows, if they can be."""
        executor = next((each for each in self._executors.values() if each.program is self._latest), None)
        if executor is None or executor.most_rows is None:
            return False
        plan, at_once = executor.program.plan, min(executor.most_rows, rows)
        pairs = min(executor.capacity, at_once * self._settings.samples)
        self._most_bytes = (at_once * plan.prefix_bytes // 2, pairs * plan.row_bytes // 2)
        return max(at_once, pairs) > 1

    def _bucketed(self, feeds: dict[str, Array]) -> dict[str, Array]:
        """Texts padded to one of a few lengths, if two samples of a few tokens show that this changes nothing."""
        if (padded := padded_texts(self.inputs, feeds)) is feeds:
            return feeds
        if (key := tuple(value.shape[1:] for value in padded.values())) not in self._buckets:
            two_samples, first = replace(self._settings, samples=2, sure=None, tolerance=None), np.arange(1)

            def tried(given: dict[str, Array]) -> Iterable[Estimate]:
                run = Run(self._executor(given), two_samples, self.inputs, given, first)
                return run.estimates().values()

            short, long = trial_texts(self.inputs, take_rows(padded, self.inputs, first))
            self._buckets[key] = False
            with contextlib.suppress(ModelError, MistracedError):
                self._buckets[key] = all(map(alike, tried(short), tried(long)))
        return padded if self._buckets[key] else feeds

    def _executor(self, feeds: Mapping[str, Array], mistraced: str | None = None) -> Executor:
        """With `mistraced`, the plan for these shapes gives way to one that assumes nothing about them."""
        axes = row_axes(self.inputs)
        shapes = with_rows({name: value.shape for name, value in feeds.items()}, axes, 1)
        switches = switch_values(self.planner.switches, feeds)
        call = (*shapes.items(), *(fact.key for fact in switches.values()))
        with self._lock:
            if call not in self._planners:
                if len(self._planners) >= _MOST_PLANS:
                    self._planners.clear()
                self._planners[call] = self.planner.on_branches(shapes, switches)
            planner = self._planners[call]
            key = (*shapes.items(), planner)
            if mistraced or key not in self._executors:
                if len(self._executors) >= _MOST_PLANS or len(self._sessions) >= _MOST_SESSIONS:
                    self.release()
                if mistraced:
                    plan = replace(self.planner.plan(dict.fromkeys(shapes)), reason=mistraced)
                    program = planner.program(plan, self.planner.finder.layout(plan, feeds))
                else:
                    program = planner.program_for(shapes, feeds)
                plan = program.plan
                kinds = {fact.dtype for fact in plan.frontier.values()}
                numeric = kinds.isdisjoint((TensorProto.UNDEFINED, TensorProto.STRING)) and not any(
                    map(takes_text, self.inputs)
                )
                kind: Callable[..., Executor] = Executor
                if numeric and program.outputs and self._device.name == "cuda":
                    kind = ResidentExecutor
                elif numeric and self._device.name == "cpu" and is_buffered(program, self._settings.threads):
                    kind = partial(BufferedExecutor, scratch=self._scratch)
                elif self._device.name == "cpu" and takes_single_samples(program):
                    kind = StackedExecutor
                self._executors[key] = kind(program, self._sessions, {name: axes.get(name) for name in shapes})
                if self._device.name == "cuda":
                    self._executors[key].limit(*self._most_bytes)
                self._notices.merge(program.layout.notices(plan))
                if on_cpu := self._sessions.on_cpu:
                    self._notices.merge([on_cpu_notice(on_cpu)])
                if self._device.precision in (INT8, FLOAT16) and not self._sessions.reduced:
                    self._notices.merge([nothing_reduced(self._device.precision)])
            executor = self._executors[key]
            self._latest = executor.program
        return executor
