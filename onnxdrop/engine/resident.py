"""Running a program on a GPU: inputs go up once, and statistics come down once.

Each size of chunk has a `Slot`. The step counts the samples itself, so nothing crosses the bus between two of its runs,
and it can be replayed as a CUDA graph.
"""

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any, Final

import numpy as np
from onnx import TensorProto, helper

from onnxdrop import schema
from onnxdrop.engine.executor import Executor, Indices, Stepped
from onnxdrop.engine.plan import FOLDED
from onnxdrop.engine.program import NO_SUMS
from onnxdrop.engine.slots import Slot
from onnxdrop.errors import ModelError
from onnxdrop.graph import flow
from onnxdrop.runtime.resident import Resident
from onnxdrop.runtime.runner import Runner, plain_errors
from onnxdrop.signature import Array

REPLAYED: Final = "the step is replayed as a CUDA graph"


class ResidentExecutor(Executor):
    """An Executor whose tensors stay on the device. One thread uses it at a time."""

    def parts(self, stage: range) -> list[range]:
        size = max(size for size in range(1, min(self.capacity, len(stage)) + 1) if len(stage) % size == 0)
        return [stage[start : start + size] for start in range(0, len(stage), size)]

    def padded(self, count: int) -> int:
        """One of four sizes in each doubling."""
        unit = 1 << max((count - 1).bit_length() - 3, 0)
        return -(-count // unit) * unit if self.program.plan.kind == FOLDED else count

    def steps(
        self,
        shared: Mapping[str, Any],
        rows: Indices,
        parts: list[range],
        sums: Mapping[str, Array] | None,
        **how: bool,
    ) -> Iterator[Stepped]:
        with plain_errors():
            keep = how["keep"]
            slot = self._slot(shared, rows, len(parts[0]), keep)
            problem = self._problem or self._sessions.slots.problem or slot.problem
            self.replay = f"not replayed: {problem}" if problem else REPLAYED
            slot.inputs[self._first].write(np.array([parts[0].start]))
            slot.inputs[schema.ACTIVE].write(np.array(how["active"]))
            for name, values in (sums or {}).items():
                slot.outputs[self._drawn[name].sums].write(values)
            slot.is_busy = True
            try:
                for samples in parts:
                    (slot.start if sums is None and samples is parts[0] else slot.add).run(replay=not problem)
                    yield {name: [slot.outputs[end] for end in each[: 2 + keep]] for name, each in self._drawn.items()}
            finally:
                slot.is_busy = False

    def finish(self, sums: Mapping[str, Any], unwanted: Collection[str] = ()) -> dict[str, dict[str, Array]]:
        return super().finish({name: each.value for name, each in sums.items()})

    def _run_prefix(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        with plain_errors():
            frontier = self.program.plan.frontier
            read = {*frontier, *(self._prefix.inputs if self._prefix else ())}
            values = {name: Resident.of(self._device, value) for name, value in feeds.items() if name in read}
            if self._prefix is not None:
                bound = self._prefix.bind(values, dict.fromkeys(self._prefix.outputs), self._on_host)
                bound.run()
                values |= bound.results()
            return values

    def _load_step(self, alone: bool = False) -> Runner:
        """The step takes the first sample's number, and gives the next one's, in one buffer."""
        self._identity = object()
        tape = flow.Tape(self._sessions.model.proto, self._step_nodes, "count")
        self._first, self._offsets, samples = tape.name("first"), tape.name("offsets"), self._choices[2]
        tape.op("Add", self._first, self._offsets, output=samples)
        self._next = tape.op("Add", tape.op("Gather", samples, tape.constant([-1])), tape.constant(1))
        inputs = [value for value in self._step_inputs if value.name != samples]
        inputs += [helper.make_tensor_value_info(n, TensorProto.INT64, [n]) for n in (self._first, self._offsets)]
        graph = [*tape.nodes, *self._step_nodes], inputs, [*self._step_ends, self._next]
        kind = self.program.plan.kind
        self._problem = self._sessions.slots.problem if kind == FOLDED else f"the plan is {kind}"
        if not self._problem:
            try:
                return self._sessions.get(*graph, replay=True)
            except ModelError as error:
                self._problem = str(error)
        return self._sessions.get(*graph)

    @cached_property
    def _on_host(self) -> dict[str, Array]:
        """The frontier's tensors of sizes, as they are for a single row."""
        plan = self.program.plan
        return {name: f.value for name, f in plan.frontier.items() if f.value is not None and not plan.rows.get(name)}

    @cached_property
    def _take(self) -> tuple[Runner, dict[str, str], dict[int, str]]:
        """A session that copies some rows of the frontier, its outputs by tensor, and its inputs of places by count."""
        plan, tape = self.program.plan, flow.Tape(self._sessions.model.proto, self._step_nodes, "take")
        inputs = [v for v in self._step_inputs if v.name in plan.frontier and v.name not in self._on_host]
        places = {held.count: tape.name("places") for value in inputs if (held := plan.rows.get(value.name))}
        copies = {
            value.name: tape.op("Gather", value.name, places[held.count], axis=held.axis)
            if (held := plan.rows.get(value.name))
            else tape.op("Identity", value.name)
            for value in inputs
        }
        inputs += [helper.make_tensor_value_info(name, TensorProto.INT64, [name]) for name in places.values()]
        return self._sessions.get(tape.nodes, inputs, list(copies.values())), copies, places

    def _fill(self, buffers: dict[str, Any], shared: Mapping[str, Any], rows: Indices) -> None:
        """Copy a chunk's rows into a slot's inputs, which are made if they are missing."""
        session, copies, places = self._take
        feeds = {**shared, **{name: (rows[:, None] * n + np.arange(n)).ravel() for n, name in places.items()}}
        if self._choices[0] not in buffers:
            (sized := session.bind(feeds, dict.fromkeys(session.outputs))).run()
            buffers |= {name: Resident.empty(self._device, sized.results()[copy]) for name, copy in copies.items()}
            buffers[self._choices[0]] = Resident.empty(self._device, rows)
        session.bind(feeds, {copy: buffers[name] for name, copy in copies.items()}).run()
        buffers[self._choices[0]].write(shared[self._choices[0]][rows])

    def _slot(self, shared: Mapping[str, Any], rows: Indices, samples: int, keep: bool) -> Slot:
        """One that holds these rows."""
        slots, key = self._sessions.slots, (self._identity, len(rows), samples, keep)
        if slot := slots.find(key):
            self._fill(slot.inputs, shared, rows)
            return slot
        slot = self._open(shared, rows, samples, keep)
        if self.program.plan.kind == FOLDED:
            if not (self._problem or slots.problem):
                slot.problem = slots.count_capture()
                slots.problem = None if slot.problem else self._capture(slot)
            slots.keep(key, slot)
        return slot

    def _open(self, shared: Mapping[str, Any], rows: Indices, samples: int, keep: bool) -> Slot:
        plan, (ids, chosen, _), folded = self.program.plan, self._choices, self.program.plan.kind == FOLDED
        inputs: dict[str, Any] = {}
        small = {self._first: [0], self._offsets: np.arange(samples), schema.ACTIVE: True}
        small |= {schema.SEED_INPUT: shared[schema.SEED_INPUT], chosen: np.arange(len(rows)) if folded else rows}
        if folded:
            self._fill(inputs, shared, rows)
            sizes = self._on_host
            inputs |= {name: self.sizes(name, len(rows)) if name in plan.per_row else sizes[name] for name in sizes}
        else:
            inputs |= {name: shared[name] for name in plan.frontier} | {ids: shared[ids]}
        inputs |= {name: np.asarray(value) for name, value in small.items()} | dict.fromkeys(
            self._sums.values(), NO_SUMS
        )
        # Nothing may be bound from the host: see `Bound`.
        inputs = {name: Resident.of(self._device, value) for name, value in inputs.items()}

        # A first run shows the sizes of the buffers.
        shapes = [each.shape for each in self._drawn.values()]
        ends = [end for each in self._drawn.values() for end in each[: 2 + keep]]
        (sized := self._step.bind(inputs, dict.fromkeys(ends), shapes)).run()
        found = sized.results()
        buffers = {end: Resident.empty(self._device, found[end]) for end in ends if end not in shapes}
        buffers[self._next] = inputs[self._first]
        in_place = {self._sums[name]: buffers[each.sums] for name, each in self._drawn.items()}
        # Only a folded plan's slot is filled again.
        constant = {*(self._on_host if folded else plan.frontier), self._offsets, chosen, schema.SEED_INPUT}
        start, add = (self._step.bind(inputs | each, buffers, constant=constant) for each in ({}, in_place))
        return Slot(inputs, found | buffers, start, add)

    def _capture(self, slot: Slot) -> str | None:
        """Capture both bindings, and check that a replay follows a buffer that has changed since. Say what fails."""

        def sums(first: int, replay: bool) -> list[Array]:
            slot.inputs[self._first].write(np.array([first]))
            slot.start.run(replay)
            slot.add.run(replay)
            return [np.asarray(slot.outputs[each.sums]) for each in self._drawn.values()]

        try:
            with plain_errors():
                _, replayed, expected = sums(1 << 20, True), sums(0, True), sums(0, False)
        except ModelError as error:
            return str(error)
        pairs = zip(replayed, expected, strict=True)
        is_same = all(np.allclose(one, other, 1e-3, 1e-6, equal_nan=True) for one, other in pairs)
        return None if is_same else "a replay gave other sums than a run"
