"""Monte Carlo dropout: many passes with dropout on, and what their spread says."""

import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Final, TypeVar

from numpy.typing import ArrayLike

from onnxdrop import model_io
from onnxdrop.errors import OptionError
from onnxdrop.graph.facts import declared_shape
from onnxdrop.graph.rows import with_rows
from onnxdrop.graph.trace import Tracer, example_shapes
from onnxdrop.mc.engine import Engine, MistracedError, Sessions
from onnxdrop.mc.estimate import Estimate
from onnxdrop.mc.inputs import check_feeds, check_row_ids, read_inputs
from onnxdrop.mc.plan import Plan, make_plan
from onnxdrop.mc.sampling import Batch, Run
from onnxdrop.mc.settings import Schedule, check_samples, check_seed, check_threads, check_tolerance
from onnxdrop.mc.subject import prepare
from onnxdrop.mc.tasks import read_heads
from onnxdrop.passes.conversion import EnabledSite
from onnxdrop.runtime.providers import resolve_device
from onnxdrop.signature import Array

_MOST_PLANS: Final = 2048
_MOST_SESSIONS: Final = 6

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
    """

    plan: str
    reason: str
    device: str
    sites: tuple[EnabledSite, ...]
    shared_nodes: int
    sampled_nodes: int
    narrowed_nodes: int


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
        outputs: the outputs to compute. By default all that hold floats.

    Attributes:
        inputs: what the model takes, and on which axis each input has its rows.
        tasks: the task of each output.
        couples_rows: the model quantises dynamically, so a row's values depend a little on the rest of its batch.
    """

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
    ) -> None:
        self._schedule = Schedule(
            check_seed(secrets.randbits(32) if seed is None else seed),
            check_samples(samples),
            check_tolerance(tolerance),
            check_samples(min_samples, "min_samples"),
        )
        self._threads = check_threads(threads)
        self._device = resolve_device(device)
        self._subject = prepare(model, sites, rate, outputs)
        self._start()
        self.inputs = read_inputs(self._tracer)
        self._heads, assumed = read_heads(self._subject, self._tracer, task)
        self.outputs = self._subject.outputs
        self.tasks = {name: head.task for name, head in self._heads.items()}
        self.couples_rows = self._subject.couples_rows
        self._notices = dict.fromkeys(filter(None, (self._device.notice, *self._subject.notices, *assumed)))
        self._row_axes = {spec.name: spec.row_axis for spec in self.inputs if spec.row_axis is not None}
        symbols = {spec.shape[spec.row_axis] for spec in self.inputs if spec.shape and spec.row_axis is not None}
        self._hints = {
            value.name: axis
            for value in self._subject.model.proto.graph.output
            for axis, size in enumerate(declared_shape(value) or ())
            if isinstance(size, str) and size in symbols
        }

    @property
    def seed(self) -> int:
        return self._schedule.seed

    @property
    def samples(self) -> int:
        return self._schedule.samples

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
        plan = self._latest
        if plan is None:
            shapes = example_shapes(self._subject.model.proto)
            with self._lock:
                plan = self._plan({spec.name: shapes[spec.name] for spec in self.inputs if spec.name in shapes})
        shared, sampled = (
            sum(node.op_type not in ("Constant", "Identity") for node in nodes) for nodes in (plan.prefix, plan.suffix)
        )
        return RunReport(plan.kind, plan.reason, self._device.name, self._subject.sites, shared, sampled, plan.narrowed)

    def output_kind(self, name: str) -> str:
        """What an output is read as: "logits", "log_probabilities", "probabilities" or "values"."""
        if name not in self._heads:
            raise OptionError(f"there is no output {name!r}. The outputs are {list(self.outputs)}.")
        return self._heads[name].kind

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
        keep, tell = bool(keep_samples), progress or float
        return self._do(inputs, row_ids, lambda run: run.estimates(self._schedule, keep, tell))

    def run_plain(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """One pass with dropout off, as the model runs in deployment."""
        return self._do(inputs, None, Run.plain)

    def __getstate__(self) -> dict[str, Any]:
        made = ("_tracer", "_sessions", "_engines", "_latest", "_lock")
        return {name: value for name, value in vars(self).items() if name not in made}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def _start(self) -> None:
        self._tracer = Tracer(self._subject.model.proto)
        self._sessions = Sessions(self._subject.model, self._device, self._threads)
        self._engines: dict[object, Engine] = {}
        self._latest: Plan | None = None
        self._lock = threading.Lock()

    def _plan(self, shapes: Mapping[str, tuple[int, ...] | None]) -> Plan:
        return make_plan(self._subject, self._tracer, self.inputs, shapes)

    def _do(self, inputs: Mapping[str, ArrayLike], row_ids: ArrayLike | None, work: Callable[[Run], _T]) -> _T:
        feeds, count = check_feeds(self.inputs, inputs)
        batch = Batch(feeds, self._row_axes, check_row_ids(row_ids, count))
        try:
            return work(self._run(batch))
        except MistracedError as error:
            return work(self._run(batch, str(error)))

    def _run(self, batch: Batch, mistraced: str | None = None) -> Run:
        """With `mistraced`, the plan for these shapes gives way to one that assumes nothing about them."""
        shapes = with_rows({name: value.shape for name, value in batch.feeds.items()}, self._row_axes, 1)
        key = tuple(shapes.items())
        with self._lock:
            if mistraced or key not in self._engines:
                if len(self._engines) >= _MOST_PLANS or len(self._sessions) >= _MOST_SESSIONS:
                    self._sessions = Sessions(self._subject.model, self._device, self._threads)
                    self._engines.clear()
                fed = {name: self._row_axes.get(name) for name in shapes}
                plan = replace(self._plan(dict.fromkeys(shapes)), reason=mistraced) if mistraced else self._plan(shapes)
                self._engines[key] = Engine(plan, self._sessions, fed)
            engine = self._engines[key]
        self._latest = engine.plan
        run = Run(engine, batch, self._heads, self._hints)
        if run.masks_follow_batch:
            self._notices[
                f"{engine.plan.reason}, and the rows cannot run alone. The samples are sound, but a row's masks depend "
                "on the batch that it is in: keep the batch size to repeat a result."
            ] = None
        if run.padded:
            self._notices[
                f"the model takes {engine.plan.group} rows at a time and may mix them. The last group was filled up "
                "by repeating its rows."
            ] = None
        return run
