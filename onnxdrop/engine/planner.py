"""What a live run and an export decide alike, from a model and its settings."""

import contextlib
import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Final

from onnxdrop.engine.drawing import RowByRowFinder
from onnxdrop.engine.layout import ALONE, INDEPENDENT, BatchAxisFinder, Layout
from onnxdrop.engine.plan import FOLDED, ROWWISE, Plan, make_plan
from onnxdrop.engine.prepared import PreparedModel
from onnxdrop.engine.probe import Probe
from onnxdrop.engine.program import Program
from onnxdrop.engine.settings import Settings
from onnxdrop.errors import ModelError, OptionError
from onnxdrop.graph.branches import switch_names, take_branches
from onnxdrop.graph.facts import Fact
from onnxdrop.graph.geometry import Geometry
from onnxdrop.graph.trace import Shapes, Tracer, example_shapes
from onnxdrop.notices import Notices
from onnxdrop.signature import Array, fixed_batch
from onnxdrop.tasks.common.choosing import TaskChooser, plainest_task
from onnxdrop.tasks.common.task import VALUES

# What is added to the open sizes for a model that fails on the likely ones, as one for audio does.
_LONGER: Final = 256


class Planner:
    """`switches` names the inputs whose values may decide an If."""

    def __init__(self, prepared: PreparedModel, settings: Settings, like: Tracer | None = None) -> None:
        self.prepared, self.settings, self.tracer = prepared, settings, Tracer(prepared.model.proto, like)
        probe = Probe(prepared, settings.threads)
        chooser = TaskChooser(self.tracer, prepared.argmaxes, settings.problem_type, probe.output)
        asked = settings.task if isinstance(settings.task, Mapping) else dict.fromkeys(prepared.outputs, settings.task)
        asked = {**asked, **dict.fromkeys(settings.tapped, plainest_task(VALUES))}
        self.tasks = prepared.sampled or chooser.tasks(asked)
        self.is_reduced = all(task.is_reduced for task in self.tasks.values())
        finder = BatchAxisFinder if self.is_reduced else RowByRowFinder
        self.finder = finder(prepared, self.tracer, self.tasks, settings.rows, probe)
        self.inputs = self.finder.inputs
        self.switches = switch_names(prepared.model.proto.graph.node, self.inputs)
        self._latest: dict[object, tuple[Plan, Layout]] = {}
        self._had_hidden_sites = False
        self._on_branches: dict[object, Planner] = {}
        self.notices = Notices(prepared.notices, chooser.notices, self.finder.notices)
        if settings.sure is not None and (others := [n for n in prepared.outputs if not self.tasks[n].is_classifier]):
            if len(others) == len(prepared.outputs):
                raise OptionError(
                    "sure needs a classifier, but no output is one. Give --task classification, or no --sure."
                )
            self.notices.add(
                "sure-skips-others",
                f"a row whose classes are sure is not sampled, so it has no spread in {others[0]!r} either.",
            )

    @cached_property
    def geometry(self) -> Geometry | None:
        """If the model takes an image."""
        return Geometry.of(self.tracer, self.inputs)

    def with_settings(self, settings: Settings) -> "Planner":
        """For the same prepared model, tasks and rows. The latest plan serves both."""
        found = copy.copy(self)
        found.settings = settings
        found._on_branches = {taken: each.with_settings(settings) for taken, each in self._on_branches.items()}
        return found

    def on_branches(self, shapes: Shapes, switches: Mapping[str, Fact]) -> "Planner":
        """The planner of the branches that such inputs take, whatever their number of rows."""
        nodes, noise = self.prepared.model.proto.graph.node[:], self.prepared.noise
        taken, laid_out = take_branches(self.tracer, nodes, self.inputs, shapes, switches, noise)
        if taken and taken not in self._on_branches:
            found = self._on_branches[taken] = copy.copy(self)
            found.prepared = self.prepared.on_branches(laid_out)
            found.finder = self.finder.on_branches(found.prepared, Probe(found.prepared, self.settings.threads))
            found._had_hidden_sites, found._latest, found._on_branches = self.prepared.hidden_sites, {}, {}
        return self._on_branches.get(taken, self)

    def plan(self, shapes: Mapping[str, Sequence[int] | None], one_key: str | None = None) -> Plan:
        return make_plan(self.prepared, self.tracer, self.inputs, shapes, one_key, tiled=self.settings.tiled)

    def program_for(self, shapes: Shapes, feeds: Mapping[str, Array]) -> Program:
        """The fastest for `feeds`, which have these shapes apart from their number of rows."""
        key = tuple(shapes.items())
        if (found := self._latest.get(key)) is None:
            self._latest.clear()
            found = self._latest[key] = self._fastest(shapes, feeds)
        return self.program(*found)

    def _fastest(self, shapes: Shapes, feeds: Mapping[str, Array]) -> tuple[Plan, Layout]:
        plan = self.plan(shapes)
        layout = self.finder.layout(plan, feeds)
        is_apart = layout.rows in (INDEPENDENT, ALONE) and not layout.whole and (fixed_batch(self.inputs) or 1) == 1
        if self._had_hidden_sites and plan.kind != ROWWISE and not (plan.kind == FOLDED and is_apart):
            # An export holds both branches, and has one key for a run. Its masks are to be the same.
            plan = self.plan(shapes, plan.reason if is_apart else "a dropout lies inside an If, and rows run together")
            layout = self.finder.layout(plan, feeds)
        return self.finder.batched(plan, layout, feeds), layout

    def program(self, plan: Plan, layout: Layout) -> Program:
        return Program(plan, layout, self.tasks, self.settings)

    def example(self, extra: int = 0, plan: Plan | None = None) -> Program:
        """For a made-up input of a likely shape, whose open sizes are `extra` larger."""
        plans = []
        for more in (extra, extra + _LONGER):
            shapes = example_shapes(self.prepared.model.proto, more)
            plans.append(plan or self.plan({spec.name: shapes.get(spec.name) for spec in self.inputs}))
            with contextlib.suppress(ModelError):
                feeds = self.finder.probe.made_up(self.inputs, more)
                if more != extra:
                    # These rows are large, so a model that fails again is to do so on as few as it takes.
                    self.finder.probe.run(self.inputs, feeds, range(fixed_batch(self.inputs) or 1))
                layout = self.finder.layout(plans[-1], feeds, cache=False)
                return self.program(self.finder.batched(plans[-1], layout, feeds, cache=False), layout)
        return self.program(plans[0], self.finder.assumed(plans[0]))
