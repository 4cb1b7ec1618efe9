"""What a live run and an export decide alike, from a model and its settings."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Final

from onnxdrop.cells import listing
from onnxdrop.engine.detecting import ImageSurveyor
from onnxdrop.engine.keys import content_of
from onnxdrop.engine.layout import Layout, Surveyor
from onnxdrop.engine.plan import Plan, make_plan
from onnxdrop.engine.probe import Probe
from onnxdrop.engine.program import Program
from onnxdrop.engine.settings import CONTENT, Settings
from onnxdrop.engine.subject import Subject
from onnxdrop.errors import ModelError, OptionError
from onnxdrop.graph.trace import Tracer, example_shapes
from onnxdrop.signature import InputSpec, fixed_batch
from onnxdrop.tasks.boxes import Boxes
from onnxdrop.tasks.reading import Reader
from onnxdrop.tasks.values import Regression

# What is added to the open sizes for a model that fails on the likely ones, as one for audio does.
_LONGER: Final = 256


class Planner:
    def __init__(self, subject: Subject, settings: Settings) -> None:
        self.subject, self.settings, self.tracer = subject, settings, Tracer(subject.model.proto)
        probe = Probe(subject, settings.threads)
        reader = Reader(self.tracer, subject.argmaxes, settings.problem_type, probe.output)
        asked = settings.task if isinstance(settings.task, Mapping) else dict.fromkeys(subject.outputs, settings.task)
        self.tasks = reader.tasks({**asked, **dict.fromkeys(settings.tapped, Regression.name)})
        self.detects = settings.listed is Boxes
        self.surveyor = (ImageSurveyor if self.detects else Surveyor)(
            subject, self.tracer, self.tasks, settings.rows, probe
        )
        self.inputs = self.surveyor.inputs
        self.notices = [*subject.notices, *reader.notices, *self._about_slots(), *self.surveyor.notices]
        if settings.sure is not None and (others := [n for n in subject.outputs if not self.tasks[n].class_count(2)]):
            if len(others) == len(subject.outputs):
                raise OptionError(
                    "sure needs a classifier, but no output is one. Give --task classification, or no --sure."
                )
            self.notices.append(
                f"a row whose classes are sure is not sampled, so it has no spread in {others[0]!r} either."
            )
        if settings.keys_by_content(numbered=False) and not content_of(self.inputs):
            if settings.row_keys == CONTENT:
                raise OptionError("row_keys content needs rows of numbers, but the model takes strings. Use position.")
            self.notices.append(
                "strings cannot key a row's masks, so rows at one position of two requests share theirs."
            )

    @property
    def _way_out(self) -> str:
        return "Give --task boxes, or name" if self.subject.suppresses else "Name"

    def about_lists(self) -> str:
        return (
            f"the size of {listing(sorted(self.subject.ragged), 3)} depends on the values, and lists of different "
            f"lengths have no mean. {self._way_out} outputs of a fixed shape with --outputs."
        )

    def _about_slots(self) -> list[str]:
        return [
            f"{name!r} follows {node}, so a slot of it can hold another item in each sample, and its mean then mixes "
            f"them. {self._way_out} the scores before that node with --outputs."
            for name, node in self.subject.ranked.items()
            if not self.detects
        ]

    def plan(self, shapes: Mapping[str, Sequence[int] | None]) -> Plan:
        return make_plan(self.subject, self.tracer, self.inputs, shapes)

    def program(self, plan: Plan, layout: Layout) -> Program:
        return Program(plan, layout, self.tasks, self.settings)

    def example(self, extra: int = 0, plan: Plan | None = None) -> Program:
        """For a made-up input of a likely shape, whose open sizes are `extra` larger."""
        plans = []
        for more in (extra, extra + _LONGER):
            shapes = example_shapes(self.subject.model.proto, more)
            plans.append(plan or self.plan({spec.name: shapes.get(spec.name) for spec in self.inputs}))
            with contextlib.suppress(ModelError):
                feeds = self.surveyor.probe.made_up(self.inputs, more)
                if more != extra:
                    # These rows are large, so a model that fails again is to do so on as few as it takes.
                    self.surveyor.probe.run(self.inputs, feeds, range(fixed_batch(self.inputs) or 1))
                return self.program(plans[-1], self.surveyor.layout(plans[-1], feeds, cache=False))
        return self.program(plans[0], self.surveyor.assumed(plans[0]))

    def keyed_by(self, numbered: bool) -> list[InputSpec]:
        """The inputs whose values give the rows their ids. With none, a row's id is its number."""
        return content_of(self.inputs) if self.settings.keys_by_content(numbered) else []
