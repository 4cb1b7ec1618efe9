"""What a live run and an export decide alike, from a model and its settings."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Final

from onnxdrop.engine.drawing import RowByRowFinder
from onnxdrop.engine.layout import BatchAxisFinder, Layout
from onnxdrop.engine.plan import Plan, make_plan
from onnxdrop.engine.prepared import PreparedModel
from onnxdrop.engine.probe import Probe
from onnxdrop.engine.program import Program
from onnxdrop.engine.settings import Settings
from onnxdrop.errors import ModelError, OptionError
from onnxdrop.graph.trace import Tracer, example_shapes
from onnxdrop.notices import Notices
from onnxdrop.signature import fixed_batch
from onnxdrop.tasks.common.choosing import TaskChooser, plainest_task
from onnxdrop.tasks.common.task import VALUES

# What is added to the open sizes for a model that fails on the likely ones, as one for audio does.
_LONGER: Final = 256


class Planner:
    def __init__(self, prepared: PreparedModel, settings: Settings) -> None:
        self.prepared, self.settings, self.tracer = prepared, settings, Tracer(prepared.model.proto)
        probe = Probe(prepared, settings.threads)
        chooser = TaskChooser(self.tracer, prepared.argmaxes, settings.problem_type, probe.output)
        asked = settings.task if isinstance(settings.task, Mapping) else dict.fromkeys(prepared.outputs, settings.task)
        self.tasks = chooser.tasks({**asked, **dict.fromkeys(settings.tapped, plainest_task(VALUES))})
        self.is_reduced = all(task.is_reduced for task in self.tasks.values())
        finder = BatchAxisFinder if self.is_reduced else RowByRowFinder
        self.finder = finder(prepared, self.tracer, self.tasks, settings.rows, probe)
        self.inputs = self.finder.inputs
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

    def plan(self, shapes: Mapping[str, Sequence[int] | None]) -> Plan:
        return make_plan(self.prepared, self.tracer, self.inputs, shapes)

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
                return self.program(plans[-1], self.finder.layout(plans[-1], feeds, cache=False))
        return self.program(plans[0], self.finder.assumed(plans[0]))
