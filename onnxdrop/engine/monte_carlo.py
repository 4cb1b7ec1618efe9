"""Monte Carlo dropout: many passes with dropout on, and what their spread says."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Final, TypeVar

from numpy.typing import ArrayLike
from onnx import helper

from onnxdrop import model_io
from onnxdrop.engine.estimate import Estimate
from onnxdrop.engine.inputs import check_feeds, check_row_ids
from onnxdrop.engine.keys import content_of, write_content_ids
from onnxdrop.engine.layout import TOGETHER, Layout
from onnxdrop.engine.planner import Planner
from onnxdrop.engine.program import Program
from onnxdrop.engine.running import Machine, MistracedError
from onnxdrop.engine.sampling import Run
from onnxdrop.engine.sessions import Sessions, compiled
from onnxdrop.engine.settings import Settings
from onnxdrop.engine.subject import prepare
from onnxdrop.errors import OptionError
from onnxdrop.graph.rows import with_rows
from onnxdrop.passes.conversion import EnabledSite
from onnxdrop.runtime.providers import resolve_device
from onnxdrop.signature import Array, row_axes
from onnxdrop.tasks.values import Task

_MOST_PLANS: Final = 2048
_MOST_SESSIONS: Final = 8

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
        device: "cpu", "cuda" or "auto".
        tolerance: stop sampling a row, after at least `min_samples`, once its standard error is under this.
        outputs: the outputs or inner tensors to compute. By default all outputs that hold floats.
        rows: the axis of the first input that holds the rows, or "none" for one row. By default it is found.
        row_keys: a row's id is its "position", which `row_ids` may give, or a hash of its "content".
        shared_masks: all rows of a sample get one mask.

    Attributes:
        inputs: what the model takes, and on which axis each input has its rows.
        tasks: the task of each output.
        couples_rows: the model quantises dynamically, with one scale for a batch, so its rows run one at a time.
    """

    _latest: Program | None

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
        return tuple(self._notices.copy())

    @cached_property
    def model_hash(self) -> str:
        """The SHA-256 of the model as it was given, and of its external weights."""
        return self._subject.model.sha256()

    @property
    def report(self) -> RunReport:
        """For the latest run, or for a likely input before the first."""
        with self._lock:
            program = self._latest = self._latest or self._planner.example()
        plan, layout = program.plan, program.layout
        shared, sampled = (
            sum(node.op_type not in ("Constant", "Identity") for node in nodes) for nodes in (plan.prefix, plan.suffix)
        )
        how = plan.kind, plan.reason, self._device.name, self._subject.sites, shared, sampled, plan.narrowed
        return RunReport(*how, layout.rows, layout.reason, layout.row_axes(self.inputs))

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
        estimates = self._do(inputs, row_ids, lambda run: run.estimates(bool(keep_samples), progress or float))
        if not any(estimate.variance.any() for estimate in estimates.values()):
            self._notices[
                "every sample of some rows is the same, so their spread of 0 says nothing about uncertainty. Check "
                "that the dropout's ratio is above 0, that it is not switched off, and that it gets more than zeros."
            ] = None
        return estimates

    def run_plain(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """One pass with dropout off, as the model runs in deployment."""
        return self._do(inputs, None, Run.plain)

    def __getstate__(self) -> dict[str, Any]:
        made = ("_planner", "_sessions", "_machines", "_latest", "_lock", "_content_ids")
        return {name: value for name, value in vars(self).items() if name not in made}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def _open(self, model: model_io.Source, settings: Settings) -> None:
        self._settings, self._device = settings, resolve_device(settings.device)
        self._subject = prepare(model, settings)
        self._start()
        self.inputs, self.outputs = self._planner.inputs, self._subject.outputs
        self.tasks = {name: task.name for name, task in self._planner.tasks.items()}
        self.couples_rows = self._subject.couples_rows
        self._notices = dict.fromkeys(filter(None, (self._device.notice, *self._planner.notices)))

    def _start(self) -> None:
        """Make all that belongs to one process. A forked child has none of the threads of its parent's sessions."""
        self._lock = threading.Lock()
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

    def _do(self, inputs: Mapping[str, ArrayLike], row_ids: ArrayLike | None, work: Callable[[Run], _T]) -> _T:
        feeds, count = check_feeds(self.inputs, inputs)
        ids = check_row_ids(row_ids, count)
        if work is not Run.plain and self._planner.keyed_by(numbered=row_ids is not None):
            ids = self._content_ids(feeds)["ids"]
        run = partial(Run, settings=self._settings, specs=self.inputs, feeds=feeds, ids=ids)
        machine = self._machine(feeds)
        layout = machine.program.layout
        if layout.rows == TOGETHER and count % (layout.group or 1):
            self._notices[
                f"the model takes {layout.group} rows at a time and mixes them. The last group was filled up by "
                "repeating its rows."
            ] = None
        try:
            return work(run(machine))
        except MistracedError as error:
            return work(run(self._machine(feeds, str(error))))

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
                self._machines[key] = Machine(program, self._sessions, {name: axes.get(name) for name in shapes})
                self._notices |= dict.fromkeys(program.layout.notices(plan))
            machine = self._machines[key]
        self._latest = machine.program
        return machine


def sampler_for(model: model_io.Source, settings: Settings) -> MonteCarlo:
    sampler = MonteCarlo.__new__(MonteCarlo)
    sampler._open(model, settings)
    return sampler


def layout_of(sampler: MonteCarlo, inputs: Mapping[str, ArrayLike]) -> Layout:
    """The layout for inputs like these, of which a few rows are enough."""
    return sampler._machine(check_feeds(sampler.inputs, inputs)[0]).program.layout


def device_of(sampler: MonteCarlo) -> str:
    return sampler._device.name


def task_of(sampler: MonteCarlo, output: str) -> Task:
    return sampler._planner.tasks[output]
