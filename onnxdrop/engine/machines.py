"""What one process holds to sample a model: a plan and sessions for each shape of input, made when first needed."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Final, TypeVar

import numpy as np
from onnx import TensorProto, helper

from onnxdrop.engine.buckets import alike, padded_texts, trial_texts
from onnxdrop.engine.detecting import DetectorRun
from onnxdrop.engine.estimate import Estimate
from onnxdrop.engine.keys import content_of, write_content_ids
from onnxdrop.engine.layout import TOGETHER, Layout
from onnxdrop.engine.planner import Planner
from onnxdrop.engine.program import Program
from onnxdrop.engine.resident import ResidentMachine
from onnxdrop.engine.running import Machine, MistracedError
from onnxdrop.engine.sampling import Run
from onnxdrop.engine.sessions import Sessions, compiled
from onnxdrop.engine.settings import Settings
from onnxdrop.engine.subject import Subject
from onnxdrop.errors import ModelError, RunError
from onnxdrop.graph.rows import with_rows
from onnxdrop.runtime.providers import FLOAT16, INT8, Device
from onnxdrop.runtime.resident import on_device
from onnxdrop.signature import Array, row_axes, take_rows, takes_text

_MOST_PLANS: Final = 2048
_MOST_SESSIONS: Final = 10

_T = TypeVar("_T")


class Machines:
    """It can be shared between threads, and adds to `notices`."""

    def __init__(self, subject: Subject, settings: Settings, device: Device, notices: dict[str, None]) -> None:
        self._subject, self._settings, self._device, self._notices = subject, settings, device, notices
        self.planner, self.process = Planner(subject, settings), os.getpid()
        self.inputs = self.planner.inputs
        self.latest: Machine | None = None
        self._lock = threading.Lock()
        self._buckets: dict[object, bool] = {}
        self._sessions = Sessions(subject.model, device, settings.threads)
        self._machines: dict[object, Machine] = {}

    @cached_property
    def content_ids(self) -> Callable[[Mapping[str, Array]], dict[str, Array]]:
        specs = content_of(self.inputs)
        dtypes = {spec.name: helper.np_dtype_to_tensor_dtype(spec.dtype) for spec in specs}
        return compiled(lambda tape: {"ids": write_content_ids(tape, specs)}, dtypes)

    def program(self) -> Program:
        """That of the latest run, or of a likely input before the first."""
        with self._lock:
            return self.latest.program if self.latest else self.planner.example()

    def layout(self, feeds: Mapping[str, Array]) -> Layout:
        return on_device(self._device, lambda: self._machine(feeds)).program.layout

    def do(
        self, feeds: dict[str, Array], ids: Array, work: Callable[[Run], _T], settings: Settings | None = None
    ) -> _T:
        """Try again with a plan that trusts no traced size, or on a GPU with batches of half the size."""
        run = partial(DetectorRun, self._subject, self._notices) if self.planner.detects else Run

        def attempt() -> _T:
            given = self._bucketed(feeds) if self._device.name == "cuda" else feeds
            machine = self._machine(given)
            layout = machine.program.layout
            if layout.rows == TOGETHER and len(ids) % (layout.group or 1):
                self._notices[
                    f"the model takes {layout.group} rows at a time and mixes them. The last group was filled up by "
                    "repeating its rows."
                ] = None
            while True:
                try:
                    return work(run(machine, settings or self._settings, self.inputs, given, ids))
                except MistracedError as error:
                    machine = self._machine(given, str(error))
                except RunError as error:
                    if self.planner.detects or not self._subject.ragged:
                        raise
                    raise ModelError(f"{self.planner.about_lists()} The run stopped because {error}") from error
                except MemoryError:
                    if not machine.shrink():
                        raise

        return on_device(self._device, attempt)

    def _bucketed(self, feeds: dict[str, Array]) -> dict[str, Array]:
        """Texts padded to one of a few lengths, if two samples of a few tokens show that this changes nothing."""
        if (padded := padded_texts(self.inputs, feeds)) is feeds:
            return feeds
        if (key := tuple(value.shape[1:] for value in padded.values())) not in self._buckets:
            brief, first = replace(self._settings, samples=2, sure=None, tolerance=None), np.arange(1)

            def tried(given: dict[str, Array]) -> Iterable[Estimate]:
                run = Run(self._machine(given), brief, self.inputs, given, first)
                return run.estimates().values()

            short, long = trial_texts(self.inputs, take_rows(padded, self.inputs, first))
            self._buckets[key] = False
            with contextlib.suppress(ModelError, MistracedError):
                self._buckets[key] = all(map(alike, tried(short), tried(long)))
        return padded if self._buckets[key] else feeds

    def _machine(self, feeds: Mapping[str, Array], mistraced: str | None = None) -> Machine:
        """With `mistraced`, the plan for these shapes gives way to one that assumes nothing about them."""
        axes = row_axes(self.inputs)
        shapes = with_rows({name: value.shape for name, value in feeds.items()}, axes, 1)
        key, planner = tuple(shapes.items()), self.planner
        with self._lock:
            if mistraced or key not in self._machines:
                if len(self._machines) >= _MOST_PLANS or len(self._sessions) >= _MOST_SESSIONS:
                    self._sessions = Sessions(self._subject.model, self._device, self._settings.threads)
                    self._machines.clear()
                plan = (
                    replace(planner.plan(dict.fromkeys(shapes)), reason=mistraced)
                    if mistraced
                    else planner.plan(shapes)
                )
                program = planner.program(plan, planner.surveyor.layout(plan, feeds))
                kinds = {fact.dtype for fact in plan.frontier.values()}
                numeric = kinds.isdisjoint((TensorProto.UNDEFINED, TensorProto.STRING)) and not any(
                    map(takes_text, self.inputs)
                )
                kind = ResidentMachine if numeric and program.outputs and self._device.name == "cuda" else Machine
                self._machines[key] = kind(program, self._sessions, {name: axes.get(name) for name in shapes})
                self._notices.update(dict.fromkeys(program.layout.notices(plan)))
                if self._device.precision in (INT8, FLOAT16) and not self._sessions.reduced:
                    self._notices[f"the model has no large product to run in {self._device.precision}."] = None
            machine = self.latest = self._machines[key]
        return machine
