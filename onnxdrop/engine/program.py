"""The three graphs of a Monte Carlo run: the prefix, the sampled step that ends in the reducer, and the finish.

`MonteCarlo` runs each in a session, and `mc_export` joins them into one model. Only sums leave the step.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

import numpy as np
from onnx import NodeProto, helper

from onnxdrop import schema
from onnxdrop.engine.layout import Layout, Place
from onnxdrop.engine.plan import BATCHED, FOLDED, Plan
from onnxdrop.engine.settings import Settings
from onnxdrop.graph import flow
from onnxdrop.schema import Reading
from onnxdrop.signature import Array
from onnxdrop.tasks.common.estimate import classes_after_rows
from onnxdrop.tasks.common.task import Task

NO_SUMS: Final = np.zeros((0, 0, 0))
# The statistics that are one number for all the classes, where those exclude each other.
_ACROSS_CLASSES: Final = ("entropy", "mutual_information", "angular_spread", "prediction", "confidence")


class Reducer(NamedTuple):
    """The attributes of the reducer's two operators."""

    reading: Reading
    squares: bool = False
    checked: bool = False

    @property
    def fields(self) -> tuple[str, ...]:
        moments = schema.STATISTICS_FIELDS[:4]
        if self.reading in (Reading.VALUES, Reading.DIRECTIONS):
            return moments + ("angular_spread",) * (self.reading == Reading.DIRECTIONS)
        return (*moments, "probs", *("probs_stderr",) * self.squares, "entropy", "mutual_information")

    def write_sums(self, tape: flow.Tape, samples: str, sums: str) -> str:
        """`samples` is [samples, groups, classes, places]."""
        given: dict[str, Any] = {name: int(value) for name, value in self._asdict().items()}
        return tape.op(schema.ACCUMULATE, samples, sums, domain=schema.MC_DOMAIN, **given)

    def write_finish(self, tape: flow.Tape, sums: str) -> dict[str, str]:
        """Each field as [groups, classes or 1, places]."""
        ends = {field: tape.name(field) for field in schema.STATISTICS_FIELDS}
        given: dict[str, Any] = {"reading": int(self.reading), "squares": int(self.squares)}
        tape.nodes.append(
            helper.make_node(schema.STATISTICS, [sums], [*ends.values()], domain=schema.MC_DOMAIN, **given)
        )
        return {field: ends[field] for field in self.fields}


@dataclass(frozen=True)
class Output:
    """How one output is reduced. `class_axis` is in the model's order of axes, and `axis` is it with the rows first."""

    task: Task
    place: Place
    class_axis: int | None
    axis: int | None
    reducer: Reducer

    def sureness(self, probs: Array, mask: Array | None) -> Array:
        """By row, the probability of the likeliest answer, at the token, pixel or label where that is lowest.

        Tokens that `mask`, bool [rows, length], marks as padding do not count.
        """
        sure = np.maximum(probs, 1 - probs) if self.reducer.reading.is_independent else probs.max(self.axis)
        if mask is not None and sure.shape[:2] == mask.shape and self.axis != 1:
            sure[~mask] = 1
        return sure.reshape(len(sure), -1).min(axis=1, initial=1)  # type: ignore[no-any-return]

    def dropped_axis(self, field: str) -> int | None:
        """The axis, with the rows first, that the output has and a field lacks."""
        return self.axis if field in _ACROSS_CLASSES and self.task.exclusive else None


class Drawn(NamedTuple):
    """The tensors that a step makes of an output. `samples` is [samples * rows, ...], and `shape` is that of one."""

    sums: str
    shape: str
    samples: str


class Program:
    """For inputs of one shape, whatever their number of rows.

    Attributes:
        outputs: those that are reduced. The step hands the others on as they are.
        constants: the nodes that the step needs, and that neither an input nor a dropout feeds.
    """

    def __init__(self, plan: Plan, layout: Layout, tasks: Mapping[str, Task], settings: Settings) -> None:
        self.plan, self.layout, self.settings = plan, layout, settings
        self.outputs = {name: _output(t, layout.outputs[name], settings) for name, t in tasks.items() if t.is_reduced}
        self.constants: list[NodeProto] = [node for node in plan.suffix if plan.sampled.isdisjoint(node.output)]

    def write_step(
        self, tape: flow.Tape, ids: str, rows: str, samples: str, sums: Mapping[str, str], any_size: bool = False
    ) -> dict[str, Drawn]:
        """Draw some samples, and add them to the sums. It reads the frontier, `onnxdrop.seed` and `onnxdrop.active`.

        Args:
            ids: int64, for each row of the frontier.
            rows: int64, the places among those of the rows to reduce.
            samples: int64, the samples' numbers. Only a folded plan takes more than one.
            any_size: a row may have other sizes than were traced, as in an export.
        """
        self.write_samples(tape, ids, rows, samples, tiled=self.plan.kind == FOLDED, any_size=any_size)
        return {
            name: self.write_sums(tape, name, self._rows_first(tape, name, ids, rows), rows, samples, sums[name])
            for name in self.outputs
        }

    def write_samples(
        self, tape: flow.Tape, ids: str, rows: str, samples: str, *, tiled: bool, any_size: bool = False
    ) -> None:
        """The step up to the plan's results. Unless it is `tiled`, it takes the frontier as it is."""
        column = self.write_keys(tape, ids, rows, samples)
        folded = self._fold(tape, ids, rows, column, any_size) if tiled else {}
        sampled = (node for node in self.plan.suffix if not self.plan.sampled.isdisjoint(node.output))
        tape.nodes += [flow.renamed(node, folded) for node in sampled]

    def write_keys(self, tape: flow.Tape, ids: str, rows: str, samples: str) -> str:
        """Write `onnxdrop.keys`, for one sample after another. Return the samples' numbers as [samples, 1, 1]."""
        op, plan = tape.op, self.plan
        keyed = ids if plan.kind == BATCHED else op("Gather", ids, rows if plan.kind == FOLDED else tape.constant([0]))
        is_by_row = self.settings.tiled or not self.settings.shared_masks
        by_row = op("Mul", tape.reshape(keyed, -1, 1), tape.constant([0, is_by_row, 0, 0]))
        column = tape.reshape(samples, -1, 1, 1)
        by_sample = op("Mul", column, tape.constant([0, 0, 1, 0]))
        keys = op("Add", op("Add", by_row, op("Mul", schema.SEED_INPUT, tape.constant([1, 0, 0, 0]))), by_sample)
        op("Reshape", keys, tape.constant([-1, 4]), output=schema.KEYS)
        return column

    def _fold(self, tape: flow.Tape, ids: str, rows: str, samples: str, any_size: bool) -> dict[str, str]:
        """The frontier for a batch that holds `rows` once for each of `samples`, which is [samples, 1, 1]."""
        op, folded = tape.op, {}
        places: dict[int, str] = {}
        pairs = op("Add", op("Mul", samples, tape.constant(0)), rows)

        def entries(count: str, within_row: str) -> str:
            return tape.reshape(op("Add", op("Mul", tape.reshape(pairs, -1, 1), count), within_row), -1)

        for name, fact in self.plan.frontier.items():
            if held := self.plan.rows.get(name):
                if held.count != 1 and any_size:
                    count = op("Div", tape.size(name, held.axis), op("Shape", ids))
                    places[held.count] = entries(count, tape.count_to(count))
                elif held.count != 1 and held.count not in places:
                    places[held.count] = entries(tape.constant(held.count), tape.constant(np.arange(held.count)))
                elif held.count not in places:
                    places[1] = tape.reshape(pairs, -1)
                folded[name] = op("Gather", name, places[held.count], axis=held.axis)
            elif name in self.plan.per_row:
                dtype = helper.tensor_dtype_to_np_dtype(fact.dtype)
                before, after = (op("Cast", op("Size", each), to=fact.dtype) for each in (ids, pairs))
                # Each node here reads a size, so a GPU's runtime keeps them all on the host and copies nothing.
                per_row = op("Mul", op("Div", name, before), tape.constant(self.plan.per_row[name] != 0, dtype))
                folded[name] = op("Add", name, op("Mul", per_row, op("Sub", after, before)))
        return folded

    def _rows_first(self, tape: flow.Tape, name: str, ids: str, rows: str) -> str:
        """An output's samples as [samples * rows, ...]."""
        place, value = self.outputs[name].place, self.plan.results[name]
        axis, rank = place.axis, len(place.shape) + 1
        if axis is None or place.added:
            value = tape.unsqueeze(value)
        elif place.squeezed:
            value = tape.reshape(value, *_sizes(tape, value, 0, axis), -1, *_sizes(tape, value, axis + 1 - rank, 0))
        value = tape.moveaxis(value, rank, axis or 0, 0)
        if axis is not None and self.plan.kind != FOLDED and not place.added:
            # An error, and not a silent cut, if the axis does not hold the rows after all. 0 keeps a size.
            value = tape.reshape(value, tape.op("Shape", ids), *[0] * (rank - 1))
            value = tape.op("Gather", value, rows)
        return value

    def write_sums(self, tape: flow.Tape, name: str, value: str, rows: str, samples: str, sums: str) -> Drawn:
        """Add `value`, an output's samples as [samples * rows, ...], to its sums."""
        op, output = tape.op, self.outputs[name]
        rank = len(output.place.shape) + 1
        count = tape.constant([1]) if output.place.axis is None else op("Shape", rows)
        form: list[str | int] = [count, -1, 1]
        if output.reducer.reading != Reading.VALUES and not output.reducer.reading.is_independent:
            assert output.axis is not None
            after = [op("ReduceProd", each) for each in _sizes(tape, value, output.axis + 1, rank)]
            form = [-1, *_sizes(tape, value, output.axis, output.axis + 1), *(after or [tape.constant([1])])]
        sums = output.reducer.write_sums(tape, tape.reshape(value, op("Shape", samples), *form), sums)
        return Drawn(sums, op("Concat", count, *_sizes(tape, value, 1, rank), axis=0), value)


def _sizes(tape: flow.Tape, tensor: str, start: int, stop: int) -> list[str]:
    return [tape.op("Gather", tape.op("Shape", tensor), tape.constant(range(start, stop)))] * (stop > start)


def _output(task: Task, place: Place, settings: Settings) -> Output:
    class_axis = task.class_axis(len(place.shape) + (place.axis is not None), place.axis)
    axis = classes_after_rows(class_axis, place.axis)
    classes = 0 if axis is None else place.shape[axis - 1] or None
    reading = task.reading(classes)
    given = reading in (Reading.PROBABILITIES, Reading.INDEPENDENT_PROBABILITIES) and not task.normalised
    squares = settings.tolerance is not None and reading not in (Reading.VALUES, Reading.DIRECTIONS)
    return Output(task, place, class_axis, axis, Reducer(reading, squares, given))
