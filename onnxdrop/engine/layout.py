"""What a row is: its axis in each input and output, and whether rows may be cut apart.

The graph decides what it can prove, and real runs the rest. A declared shape or an axis's name only orders the guesses.
"""

import contextlib
import copy
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Final, NamedTuple, Self

from onnxdrop.engine.inputs import declared_inputs
from onnxdrop.engine.plan import FOLDED, ROWWISE, Plan
from onnxdrop.engine.prepared import PreparedModel
from onnxdrop.engine.probe import Probe
from onnxdrop.engine.settings import TAP
from onnxdrop.errors import ModelError, OptionError
from onnxdrop.graph import flow, rows_inputs
from onnxdrop.graph.facts import declared_shape, named_batch_axis
from onnxdrop.graph.rows import MOST_ROWS, Rows, with_rows
from onnxdrop.graph.trace import Tracer, example_shapes
from onnxdrop.notices import Notice, Notices
from onnxdrop.options.sampling import NO_ROWS
from onnxdrop.signature import Array, InputSpec, fixed_batch, row_axes
from onnxdrop.tasks.common.task import Task

# Rows may be cut anywhere; must each run by themselves; must stay together. NO_ROWS: the input is one row.
INDEPENDENT, ALONE, TOGETHER = "independent", "alone", "together"
_MOST_GUESSES: Final = 16
# Where a dropout that tracing does not reach may have the rows: first, or after the time.
_SITE_AXES: Final = (0, 1)
_TRIED: Final = "in a trial, no row's output changed with the other rows"
_QUANTISED: Final = "the model quantises each batch as a whole"


class Place(NamedTuple):
    """Where an output has its rows.

    Attributes:
        shape: that of one row, or of the whole output if it has no row axis.
        squeezed: the model leaves the row axis out for a single row.
        added: the model has no row axis. It is run on one row at a time, and the axis is put in front.
        grows: it has no row axis, but its shape follows the number of rows.
    """

    axis: int | None
    shape: tuple[int | None, ...]
    squeezed: bool = False
    added: bool = False
    grows: bool = False


@dataclass(frozen=True)
class Layout:
    """`rows` is INDEPENDENT, ALONE, TOGETHER or NO_ROWS. `group` is the number of rows in each run, if it is fixed."""

    inputs: dict[str, int]
    outputs: dict[str, Place]
    rows: str
    reason: str
    group: int | None

    @property
    def whole(self) -> list[str]:
        """The outputs that have no row axis, and so describe all the rows of a run."""
        return [name for name, place in self.outputs.items() if place.axis is None]

    def row_axes(self, specs: Sequence[InputSpec]) -> dict[str, int | None]:
        outputs = {name: each.axis for name, each in self.outputs.items() if not name.startswith(TAP)}
        return {spec.name: spec.row_axis for spec in specs} | outputs

    def rows_at_a_time(self, plan: Plan) -> int | None:
        """None is all that there are. Where the plan has one key for a run, a row needs a run to get its own masks."""
        separable = plan.kind == ROWWISE and self.rows == INDEPENDENT and not self.whole
        return 1 if self.rows == ALONE else self.group or (1 if separable else None)

    def notices(self, plan: Plan) -> list[Notice]:
        if self.rows == ALONE:
            return [Notice("rows-alone", f"{self.reason}, so rows run one at a time.")]
        if plan.kind == ROWWISE and self.inputs and self.rows_at_a_time(plan) != 1:
            text = (
                f"{plan.reason}, and the rows cannot run alone. The samples are sound, but a row's masks depend on the "
                "batch that it is in: keep the batch size to repeat a result."
            )
            return [Notice("masks-follow-batch", text)]
        return []


class BatchAxisFinder:
    """Finds the layouts of one model."""

    def __init__(
        self, prepared: PreparedModel, tracer: Tracer, tasks: Mapping[str, Task], asked: int | str | None, probe: Probe
    ) -> None:
        self._prepared, self._tracer, self._tasks, self._asked, self.probe = prepared, tracer, tasks, asked, probe
        self._tried: dict[object, Layout] = {}
        self._site_axes: dict[object, int | None] = {}
        self.notices = Notices()
        self.inputs = self._find_rows(declared_inputs(tracer.model.graph))
        self.probe.close()

    def on_branches(self, prepared: PreparedModel, probe: Probe) -> Self:
        """For the same inputs."""
        found = copy.copy(self)
        found._prepared, found.probe, found._tried, found._site_axes = prepared, probe, {}, {}
        return found

    def batched(self, plan: Plan, layout: Layout, feeds: Mapping[str, Array], cache: bool = True) -> Plan:
        """A plan that takes all rows at once, if a trial shows that they get the masks of this one, row by row."""
        axes = {name: place.axis for name, place in layout.outputs.items() if place.axis is not None}
        if plan.kind != ROWWISE or layout.rows != INDEPENDENT or layout.whole or layout.group:
            return plan
        # A trial sees only one branch.
        branches = (node for node in flow.nested(plan.suffix) if flow.is_standard(node, "If"))
        if any(map(flow.is_keyed, flow.nested(branches))):
            return plan
        key, tried = self._pattern(plan, feeds), self._site_axes if cache else {}
        if key not in tried:
            holding = (
                at for at in _SITE_AXES if self.probe.keys_reach_rows(self.inputs, feeds, plan.batched_along(at), axes)
            )
            tried[key] = next(holding, None)
            self.probe.close()
        return plan if (axis := tried[key]) is None else plan.batched_along(axis)

    def _pattern(self, plan: Plan, feeds: Mapping[str, Array]) -> object:
        """A size of 1 can change a tensor's rank. No other size changes a layout."""
        shapes = with_rows({name: value.shape for name, value in feeds.items()}, row_axes(self.inputs), 1)
        return (plan.kind, *((name, *(size == 1 for size in shape)) for name, shape in shapes.items()))

    def layout(self, plan: Plan, feeds: Mapping[str, Array], cache: bool = True) -> Layout:
        """For inputs shaped as `feeds`, apart from their number of rows. ModelError: nothing of them runs."""
        axes, places = row_axes(self.inputs), _traced_places(plan)
        if places and plan.separate:
            return Layout(axes, places, INDEPENDENT, "every node treats each row alone", plan.group)
        key, tried = self._pattern(plan, feeds), self._tried if cache else {}
        if key not in tried:
            if places and not plan.pooling and self._passes(self.inputs, plan.unproved, feeds):
                layout = Layout(axes, places, INDEPENDENT, _TRIED, plan.group)
            else:
                layout = self._try(self.inputs, plan, feeds)
            self.probe.close()
            tried[key] = replace(layout, outputs=places) if plan.kind == FOLDED and places else layout
        return tried[key]

    def assumed(self, plan: Plan) -> Layout:
        """For a model that no input at hand will run. Rows that stay together are never wrong."""
        axes, places, count = row_axes(self.inputs), {}, plan.group or MOST_ROWS
        facts = self._tracer.run(with_rows(example_shapes(self._tracer.model), axes, count))
        symbols = {spec.shape[spec.row_axis] for spec in self.inputs if spec.shape and spec.row_axis is not None}
        for value in self._tracer.model.graph.output:
            if (shape := facts[value.name].sizes or declared_shape(value)) is None:
                raise ModelError(
                    f"the rank of the output {value.name!r} is neither declared nor inferable, and the model does not "
                    "run on a made-up input. Declare the output's shape in the model."
                )
            sizes = tuple(n if isinstance(n, int) else count if n in (None, *symbols) else 0 for n in shape)
            places[value.name] = self._place(value.name, plan, {count: sizes}) if axes else Place(None, sizes)
        how = NO_ROWS if not axes else ALONE if self._prepared.couples_rows else TOGETHER
        return Layout(axes, places, how, _QUANTISED if how == ALONE else "no made-up input runs", plan.group)

    def _passes(self, specs: Sequence[InputSpec], unproved: dict[str, int] | None, feeds: Mapping[str, Array]) -> bool:
        """Whether rows stay apart in a trial of only the nodes without a proof: often a few that build a mask."""
        if not unproved or self._prepared.couples_rows or self._prepared.ragged or fixed_batch(specs) == 1:
            return unproved == {}
        return not self.probe.mixes(specs, feeds, unproved)

    def _try(self, specs: Sequence[InputSpec], plan: Plan | None, feeds: Mapping[str, Array]) -> Layout:
        """The layout that real runs show."""
        axes, group = row_axes(specs), fixed_batch(specs)
        count = next((feeds[name].shape[axis] for name, axis in axes.items() if name in feeds), 1)

        def places(*counts: int) -> dict[str, Place]:
            runs = {count: self.probe.run(specs, feeds, range(count)) for count in counts}
            return {
                name: self._place(name, plan, {n: run[name].shape for n, run in runs.items()}) for name in self._tasks
            }

        def layout(found: dict[str, Place], rows: str, reason: str) -> Layout:
            if rows == ALONE:
                found = {
                    name: Place(0, each.shape, added=True) if each.axis is None else each
                    for name, each in found.items()
                }
            return Layout(axes, found, rows, reason, group)

        if not axes:
            shapes = {name: Place(None, value.shape) for name, value in self.probe.run(specs, feeds, [0]).items()}
            return layout(shapes, NO_ROWS, "the input has no axis of rows")
        if group == 1:
            return layout(places(1), INDEPENDENT, "the model takes one row at a time")
        try:
            found = places(group) if group else places(1, 2, 3)
        except ModelError:
            with contextlib.suppress(ModelError):
                if count > 1 or group:
                    return layout(places(group or count), TOGETHER, "the model fails on a few rows by themselves")
            return layout(places(group or 1), ALONE, "the model fails on several rows at once")
        held = {name: each.axis for name, each in found.items() if each.axis is not None}
        whole = next((name for name in found if name not in held), None)
        # With no row axis in any output, an axis that is named as a batch may still be one: of a loss, or of a list.
        named = any(spec.row_axis is not None and spec.row_axis == named_batch_axis(spec.shape) for spec in specs)
        listed = not held and not group and all(each.grows or not each.shape for each in found.values())
        listed &= named or bool(plan and plan.separate)
        lists = [name for name, each in found.items() if listed and each.grows and name not in self._prepared.ragged]
        checked = held | dict.fromkeys(lists)
        pooling = next((plan.pooling[name] for name in checked if plan and name in plan.pooling), None)
        if pooling and self._asked is None:
            return layout(found, TOGETHER, f"{pooling} works across the rows")
        if checked and self.probe.mixes(specs, feeds, checked):
            return layout(found, TOGETHER, "in a trial, a row's output changed with the other rows")
        if whole and self._asked is not None:
            return layout(places(group or 1), ALONE, f"the output {whole!r} has no axis of rows")
        if not held and not listed:
            return layout(found, TOGETHER, f"the output {whole!r} is one result for all rows")
        if self._prepared.couples_rows:
            return layout(places(group or 1) if whole else found, ALONE, _QUANTISED)
        reason = _TRIED if checked else "the axis is named as a batch"
        return layout(found, INDEPENDENT, reason)

    def _place(self, name: str, plan: Plan | None, shapes: Mapping[int, tuple[int, ...]]) -> Place:
        """`shapes` holds the output's shape by the number of rows."""
        count, task = max(shapes), self._tasks[name]
        shape, several = shapes[count], [each for each in shapes if each > 1] or [1]
        # Sizes can agree by chance, so what tracing found comes first: that the output holds no rows, or where.
        traced = plan.rows.get(plan.results[name], Rows(0, 1)) if plan else Rows(0, 1)
        likely = (traced.axis if traced else 0, *range(len(shape))) if traced or count == 1 else ()
        axis = next((at for at in likely if all(shapes[n][at : at + 1] == (n,) for n in several)), None)
        # A count of detections can equal that of the rows by chance, too.
        loose = name in self._prepared.ragged and (axis is None or not self._is_certain(name, plan, axis))
        axis = None if loose else axis
        # A Softmax across the rows makes one distribution of them all.
        if count > 1 and (axis is None or (task.normalised and axis == len(shape) + task.axis)):
            return Place(None, shape, grows=loose or (len(set(shapes.values())) > 1 and axis is None))
        if axis is None:
            return Place(0, shape, added=True)
        return Place(axis, shape[:axis] + shape[axis + 1 :], squeezed=len(shapes.get(1, shape)) < len(shape))

    def _is_certain(self, name: str, plan: Plan | None, axis: int) -> bool:
        """Whether an output's axis has a traced size, or is declared with that of the inputs' rows."""
        declared = next(declared_shape(value) for value in self._tracer.model.graph.output if value.name == name)
        given = {size for value in self._tracer.model.graph.input for size in declared_shape(value) or ()} - {None}
        traced = plan and plan.shapes[name]
        return bool(traced and None not in traced[axis:][:1]) or not given.isdisjoint((declared or ())[axis:][:1])

    def _find_rows(self, specs: list[InputSpec]) -> tuple[InputSpec, ...]:
        """The first guess along which rows are shown to stay apart, or else the very first."""
        stored = {tensor.name for tensor in self._tracer.model.graph.initializer}
        holders = [spec for spec in specs if spec.name not in stored and spec.shape != ()]
        holders.sort(key=lambda spec: (spec.optional, named_batch_axis(spec.shape) is None))
        if self._asked == NO_ROWS or not holders:
            return tuple(specs)
        lead, shape = holders[0], holders[0].shape or (None,)
        if isinstance(self._asked, int) and self._asked >= len(shape):
            raise OptionError(f"rows asks for axis {self._asked}, but input {lead.name!r} is {lead.describe()}.")
        named = named_batch_axis(lead.shape)
        timed = len(shape) > 1 and not isinstance(shape[1], int)
        timed |= len(shape) > 2 and (shape[1] == 1 or isinstance(shape[0], int))
        order = [self._asked] if isinstance(self._asked, int) else list(dict.fromkeys([named or 0, 0, int(timed)]))

        @functools.cache
        def guesses(axis: int) -> list[tuple[InputSpec, ...]]:
            found = itertools.islice(rows_inputs.guesses(self._tracer, holders, axis), _MOST_GUESSES)
            return [tuple(replace(spec, row_axis=axes.get(spec.name)) for spec in specs) for axes in found]

        first = guesses(order[0])[0]
        group = fixed_batch(first) or 1
        if len(order) == len(guesses(order[0])) == 1 and (group == 1 or self._asked is not None):
            return first
        tried: list[Layout] = []

        def holds(guess: tuple[InputSpec, ...], axis: int) -> bool:
            # An axis of 1 cannot be tried. It is believed where it comes first, or lies as in [time, 1, features].
            if shape[axis] == 1:
                return axis == order[0] or len(shape) == 3
            with contextlib.suppress(ModelError):
                tried.append(self._try(guess, None, self.probe.made_up(guess)))
                return tried[-1].rows != TOGETHER
            return False

        def is_shown(guess: tuple[InputSpec, ...]) -> bool:
            feeds = self.probe.made_up(guess)
            return self._passes(guess, rows_inputs.unproved(self._tracer, guess, feeds), feeds)

        for axis in order:
            alike = guesses(axis)
            shown = filter(is_shown, alike)
            if found := next(itertools.chain(shown, (each for each in alike if holds(each, axis))), None):
                if axis != order[0]:
                    self.notices.add(
                        "row-axis",
                        f"the model works across axis {order[0]} of {lead.name!r}, so its rows are taken to be on axis "
                        f"{axis}. If they are not, give --rows.",
                    )
                return found
            if axis == named and not tried:
                break
        # A fixed axis that no output keeps is no batch.
        unbatched = group > 1 and tried and len(tried[0].whole) == len(self._tasks)
        return tuple(specs) if unbatched and self._asked is None else first


def _traced_places(plan: Plan) -> dict[str, Place] | None:
    places = {}
    for name, result in plan.results.items():
        rows, shape = plan.rows.get(result), plan.shapes[name]
        if rows is None or rows.count != 1 or shape is None:
            return None
        places[name] = Place(rows.axis, shape[: rows.axis] + shape[rows.axis + 1 :])
    return places
