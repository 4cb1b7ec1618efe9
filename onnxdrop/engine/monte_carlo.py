"""Monte Carlo dropout: many passes with dropout on, and what their spread says."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Final, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from onnx import TensorProto, helper

from onnxdrop import model_io
from onnxdrop.engine.accuracy import CHECKED_ROWS, Drift
from onnxdrop.engine.buckets import alike, padded_texts, trial_texts
from onnxdrop.engine.estimate import Estimate
from onnxdrop.engine.inputs import check_feeds, check_row_ids
from onnxdrop.engine.keys import content_of, write_content_ids
from onnxdrop.engine.layout import TOGETHER, Layout
from onnxdrop.engine.planner import Planner
from onnxdrop.engine.resident import ResidentMachine
from onnxdrop.engine.running import Machine, MistracedError
from onnxdrop.engine.sampling import Run
from onnxdrop.engine.sessions import Sessions, compiled
from onnxdrop.engine.settings import Settings
from onnxdrop.engine.subject import prepare
from onnxdrop.errors import ModelError, OptionError
from onnxdrop.graph.rows import with_rows
from onnxdrop.passes.conversion import EnabledSite
from onnxdrop.runtime.providers import EXACT, FLOAT16, INT8, Device, resolve_device
from onnxdrop.runtime.resident import on_device
from onnxdrop.signature import Array, row_axes, take_rows, takes_text
from onnxdrop.tasks.values import Task

_MOST_PLANS: Final = 2048
_MOST_SESSIONS: Final = 10

_T = TypeVar("_T")


@dataclass(frozen=True)
class RunReport:
    """How samples are drawn.

    Attributes:
        plan: "folded" runs many samples as one batch, "batched" all rows one sample at a time, and "row by row" one
            sample of one row at a time. All three give a row the same masks.
        reason: why that plan.
        shared_nodes: the nodes that run once, not once a sample. `sampled_nodes` counts the rest.
        narrowed_nodes: the nodes that compute only the one position that is read of them.
        rows: "independent" rows may be cut into any batches. "alone" ones run one at a time, and those that mix run
            "together". With "none" the whole input is one row. `rows_reason` says why.
        row_axes: the axis of the rows in each input and output, or None.
        precision: the arithmetic, with "fast" resolved.
        replay: after a run on a GPU, that the step is replayed as a CUDA graph, or why it is not.
    """

    plan: str
    reason: str
    device: str
    sites: tuple[EnabledSite, ...]
    shared_nodes: int
    sampled_nodes: int
    narrowed_nodes: int
    rows: str
    rows_reason: str
    row_axes: dict[str, int | None]
    precision: str
    replay: str | None


class MonteCarlo:
    """Samples a model with dropout on. It can be shared between threads, and pickled.

    A row's masks depend on the seed, its id and the sample's number, and on nothing else in the batch.

    Args:
        model: a path or a ModelProto, which is left as it is.
        seed: None draws one, which `seed` then holds.
        sites: where dropout goes, as for `enable`. By default the model's own, or else the usual places.
        rate: the share of elements to drop. By default each site keeps its own.
        task: "auto", "classification", "probabilities" (classification, of an output that already holds them),
            "multilabel", "segmentation", "regression" or "embedding"; or one of those for each output's name.
        device: "cpu", "cuda", "cuda:N" or "auto".
        tolerance: stop sampling a row, after at least `min_samples`, once its standard error is under this.
        outputs: the outputs or inner tensors to compute. By default all outputs that hold floats.
        rows: the axis of the first input that holds the rows, or "none" for one row. By default it is found.
        row_keys: a row's id is its "position", which `row_ids` may give, or a hash of its "content".
        shared_masks: all rows of a sample get one mask.
        sure: for classifiers. A row whose plain pass is at least this sure is not sampled.
        precision: "exact", "int8" on the CPU, "tf32" or "float16" on a GPU, or "fast" for the device's best.

    Attributes:
        inputs: what the model takes, and on which axis each input has its rows.
        tasks: the task of each output.
        couples_rows: the model quantises dynamically, with one scale for a batch, so its rows run one at a time.
    """

    _latest: Machine | None

    def __init__(
        self,
        model: model_io.Source,
        samples: int = 30,
        seed: int | None = 0,
        sites: str | Sequence[str] | None = None,
        rate: float | None = None,
        task: str | Mapping[str, str] = "auto",
        threads: int | None = None,
        *,
        device: str = "cpu",
        tolerance: float | None = None,
        min_samples: int = 6,
        outputs: Sequence[str] | None = None,
        rows: int | str | None = None,
        row_keys: str | None = None,
        shared_masks: bool = False,
        sure: float | None = None,
        precision: str = "exact",
    ) -> None:
        given = {name: value for name, value in locals().items() if name not in ("self", "model")}
        self._open(model, Settings(**given))

    @property
    def seed(self) -> int:
        return self._settings.seed

    @property
    def samples(self) -> int:
        return self._settings.samples

    @property
    def notices(self) -> tuple[str, ...]:
        """What was chosen or assumed for the caller. A run can add to them."""
        return (*self._notices.copy(), *self._drift.notices())

    @cached_property
    def model_hash(self) -> str:
        """The SHA-256 of the model as it was given, and of its external weights."""
        return self._subject.model.sha256()

    @property
    def report(self) -> RunReport:
        """For the latest run, or for a likely input before the first."""
        with self._lock:
            program = self._latest.program if self._latest else self._planner.example()
        plan, layout = program.plan, program.layout
        shared, sampled = (
            sum(node.op_type not in ("Constant", "Identity") for node in nodes) for nodes in (plan.prefix, plan.suffix)
        )
        how = plan.kind, plan.reason, str(self._device), self._subject.sites, shared, sampled, plan.narrowed
        return RunReport(
            *how,
            layout.rows,
            layout.reason,
            layout.row_axes(self.inputs),
            self._device.precision,
            self._latest.replay if self._latest else None,
        )

    def output_kind(self, name: str) -> str:
        """What an output is read as: "logits", "log_probabilities", "probabilities" or "values"."""
        if name not in self.tasks:
            raise OptionError(f"there is no output {name!r}. The outputs are {list(self.outputs)}.")
        return self._planner.tasks[name].kind

    def run(
        self,
        inputs: Mapping[str, ArrayLike],
        row_ids: ArrayLike | None = None,
        keep_samples: bool = False,
        progress: Callable[[float], object] | None = None,
    ) -> dict[str, Estimate]:
        """The statistics of each output, for any number of rows.

        Args:
            row_ids: an integer for each row, 0 to N-1 by default. Give each batch or shard of a data set its own.
            progress: called with the number of rows done since its last call, which can be a fraction.
        """
        feeds, count = check_feeds(self.inputs, inputs, self._device)
        ids = check_row_ids(row_ids, count)
        if self._planner.keyed_by(numbered=row_ids is not None):
            ids = self._content_ids({name: np.asarray(value) for name, value in feeds.items()})["ids"]
        estimates = self._do(feeds, ids, lambda run: run.estimates(bool(keep_samples), progress or float))
        if self._device.precision != EXACT and len(self._drift.seen) < CHECKED_ROWS:
            self._check_precision(feeds, ids, estimates)
        if not any(each.variance.any() or not each.samples_used.any() for each in estimates.values()):
            self._notices[
                "every sample of some rows is the same, so their spread of 0 says nothing about uncertainty. Check "
                "that the dropout's ratio is above 0, that it is not switched off, and that it gets more than zeros."
            ] = None
        return estimates

    def run_plain(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """One pass with dropout off, as the model runs in deployment."""
        feeds, count = check_feeds(self.inputs, inputs, self._device)
        return self._do(feeds, np.arange(count), Run.plain)

    def __getstate__(self) -> dict[str, Any]:
        made = ("_planner", "_sessions", "_machines", "_latest", "_lock", "_content_ids", "_exact", "_buckets")
        return {name: value for name, value in vars(self).items() if name not in made}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def _open(self, model: model_io.Source, settings: Settings) -> None:
        self._device = resolve_device(settings.device, settings.precision)
        self._settings = settings = replace(settings, precision=self._device.precision)
        self._drift = Drift(settings.precision)
        self._subject = prepare(model, settings)
        self._start()
        self.inputs, self.outputs = self._planner.inputs, self._subject.outputs
        self.tasks = {name: task.name for name, task in self._planner.tasks.items()}
        self.couples_rows = self._subject.couples_rows
        self._notices = dict.fromkeys(filter(None, (self._device.notice, *self._planner.notices)))

    def _start(self) -> None:
        """Make all that belongs to one process. A forked child has none of the threads of its parent's sessions."""
        self._lock = threading.Lock()
        self._buckets: dict[object, bool] = {}
        vars(self).pop("_exact", None)
        self._planner = Planner(self._subject, self._settings)
        self._sessions = Sessions(self._subject.model, self._device, self._settings.threads)
        self._machines: dict[object, Machine] = {}
        self._latest = None
        self._process = os.getpid()

    @cached_property
    def _content_ids(self) -> Callable[[Mapping[str, Array]], dict[str, Array]]:
        specs = content_of(self.inputs)
        dtypes = {spec.name: helper.np_dtype_to_tensor_dtype(spec.dtype) for spec in specs}
        return compiled(lambda tape: {"ids": write_content_ids(tape, specs)}, dtypes)

    @cached_property
    def _exact(self) -> "MonteCarlo":
        """A twin in float32 that draws every sample."""
        twin = MonteCarlo.__new__(MonteCarlo)
        settings = replace(self._settings, precision=EXACT, sure=None, tolerance=None)
        changed = {"_settings": settings, "_device": replace(self._device, precision=EXACT), "_notices": {}}
        twin.__setstate__(self.__getstate__() | changed)
        return twin

    def _check_precision(self, feeds: dict[str, Array], ids: Array, found: Mapping[str, Estimate]) -> None:
        layout = layout_of(self, feeds)
        if layout.rows != TOGETHER and not layout.whole:
            rows = np.arange(min(len(ids), CHECKED_ROWS - len(self._drift.seen)))
            feeds, ids = take_rows(feeds, self.inputs, rows), ids[rows]
        content = tuple(np.asarray(value).tobytes() for value in feeds.values())
        if (prints := {hash((content, at)) for at in range(len(ids))}) <= self._drift.seen:
            return
        self._drift.seen |= prints
        exact = self._exact._do(feeds, ids, lambda run: run.estimates(False, float))
        if self._settings.is_adaptive:
            found = self._do(feeds, ids, lambda run: run.estimates(False, float), self._exact._settings)
        self._drift.add(found, exact)
        if len(self._drift.seen) >= CHECKED_ROWS:
            vars(self).pop("_exact", None)

    def _do(
        self, feeds: dict[str, Array], ids: Array, work: Callable[[Run], _T], settings: Settings | None = None
    ) -> _T:
        """Try again with a plan that trusts no traced size, or on a GPU with batches of half the size."""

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
                    return work(Run(machine, settings or self._settings, self.inputs, given, ids))
                except MistracedError as error:
                    machine = self._machine(given, str(error))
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
                return run.estimates(False, float).values()

            short, long = trial_texts(self.inputs, take_rows(padded, self.inputs, first))
            self._buckets[key] = False
            with contextlib.suppress(ModelError, MistracedError):
                self._buckets[key] = all(map(alike, tried(short), tried(long)))
        return padded if self._buckets[key] else feeds

    def _machine(self, feeds: Mapping[str, Array], mistraced: str | None = None) -> Machine:
        """With `mistraced`, the plan for these shapes gives way to one that assumes nothing about them."""
        if self._process != os.getpid():
            self._start()
        axes = row_axes(self.inputs)
        shapes = with_rows({name: value.shape for name, value in feeds.items()}, axes, 1)
        key, planner = tuple(shapes.items()), self._planner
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
                kind = ResidentMachine if numeric and self._device.name == "cuda" else Machine
                self._machines[key] = kind(program, self._sessions, {name: axes.get(name) for name in shapes})
                self._notices |= dict.fromkeys(program.layout.notices(plan))
                if self._device.precision in (INT8, FLOAT16) and not self._sessions.reduced:
                    self._notices[f"the model has no large product to run in {self._device.precision}."] = None
            machine = self._latest = self._machines[key]
        return machine


def sampler_for(model: model_io.Source, settings: Settings) -> MonteCarlo:
    sampler = MonteCarlo.__new__(MonteCarlo)
    sampler._open(model, settings)
    return sampler


def layout_of(sampler: MonteCarlo, inputs: Mapping[str, ArrayLike]) -> Layout:
    """The layout for inputs like these, of which a few rows are enough."""
    feeds = check_feeds(sampler.inputs, inputs, sampler._device)[0]
    return on_device(sampler._device, lambda: sampler._machine(feeds)).program.layout


def device_of(sampler: MonteCarlo) -> Device:
    return sampler._device


def settings_of(sampler: MonteCarlo) -> Settings:
    """With the precision resolved."""
    return sampler._settings


def task_of(sampler: MonteCarlo, output: str) -> Task:
    return sampler._planner.tasks[output]
