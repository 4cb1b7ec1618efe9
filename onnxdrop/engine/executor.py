"""A program's sessions: the prefix, the step for any choice of rows and samples, and the finish."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from onnxdrop import schema
from onnxdrop.cells import split
from onnxdrop.engine.plan import FOLDED
from onnxdrop.engine.program import NO_SUMS, Program
from onnxdrop.engine.sessions import Sessions
from onnxdrop.graph import flow
from onnxdrop.runtime.runner import Runner, cores
from onnxdrop.signature import Array

Indices = NDArray[np.int64]
# For each output, what `Drawn` names: its samples only if they are kept.
Stepped = dict[str, list[Any]]

# Weights up to this size stay in each core's cache, and cost little to hold in a second session.
_LIGHT_BYTES: Final = 1 << 21
# A row whose samples' largest tensor is under this takes no longer than the calls around it.
_SMALL_BYTES: Final = 1 << 17
_LARGE_SUMS, _SLICE_BYTES = 1 << 24, 1 << 21


class MistracedError(Exception):
    """The runtime's sizes are not those on which a plan rests."""


class Executor:
    """Runs one program.

    Attributes:
        capacity: how many (row, sample) pairs to work on at a time.
        most_rows: how many independent rows to take through the prefix at a time, if there is a limit.
        workers: how many threads can each take whole batches through the step. Where its operators are small, that
            beats sharing each operator out.
        use_single_row_session: a single row is best served by `run_one`.
        replay: on a GPU, whether the step is replayed as a graph, or why not.
    """

    replay: str | None = None

    def __init__(self, program: Program, sessions: Sessions, fed: Mapping[str, int | None]) -> None:
        """`fed` gives the row axis of each input that will be fed."""
        self.program, self._sessions, self._device = program, sessions, sessions.device
        plan, base, info = program.plan, sessions.model.proto, helper.make_tensor_value_info
        self._given = sessions.opened(fed)
        types = {name: value.type for name, value in self._given.items()}
        self._prefix = None
        if computed := [name for name in plan.frontier if name not in self._given]:
            nodes = flow.needed(plan.prefix, computed)
            read = {name for node in nodes for name in flow.reads(node)}
            self._prefix = sessions.get(nodes, [each for name, each in self._given.items() if name in read], computed)
            types.update(self._prefix.output_types())

        tape = flow.Tape(base, [*plan.prefix, *plan.suffix], "step")
        self._choices = ids, rows, samples = tape.name("ids"), tape.name("rows"), tape.name("samples")
        self._sums = {name: tape.name("sums") for name in program.outputs}
        inputs = [info(schema.SEED_INPUT, TensorProto.INT64, []), info(schema.ACTIVE, TensorProto.BOOL, [])]
        inputs += [info(name, TensorProto.INT64, [name]) for name in self._choices]
        sums = [info(name, TensorProto.DOUBLE, [None] * 3) for name in self._sums.values()]
        for name, fact in plan.frontier.items():
            proto = types.get(name) or helper.make_tensor_type_proto(fact.dtype, fact.shape)
            if fact.shape is not None and not proto.tensor_type.HasField("shape"):
                proto = helper.make_tensor_type_proto(proto.tensor_type.elem_type, [None] * len(fact.shape))
            inputs.append(helper.make_value_info(name, proto))
            # onnxruntime infers some sizes otherwise than it computes them, and would refuse its own result.
            for dim, size in zip(inputs[-1].type.tensor_type.shape.dim, fact.shape or (), strict=False):
                if size is not None and dim.HasField("dim_value") and dim.dim_value != size:
                    dim.ClearField("dim_value")
        self._drawn = program.write_step(tape, ids, rows, samples, self._sums)
        self._step_nodes, self._step_inputs = [*program.constants, *tape.nodes], inputs + sums
        self._step_ends = [name for drawn in self._drawn.values() for name in drawn] or list(plan.results.values())
        self._step = self._load_step()

        tape = flow.Tape(base, [], "finish")
        self._fields = {name: o.reducer.write_finish(tape, self._sums[name]) for name, o in program.outputs.items()}
        self._finish_nodes, self._ends = tape.nodes, [end for each in self._fields.values() for end in each.values()]
        if self._ends:
            self._finish = sessions.get(tape.nodes, sums, self._ends)

        on_cpu, folded = self._device.name == "cpu", plan.kind == FOLDED
        free = None if on_cpu else self._device.free_bytes()
        self.capacity = plan.capacity(free) if folded else 1
        self.most_rows = None if on_cpu else replace(plan, row_bytes=plan.prefix_bytes).capacity(free)
        self.workers = (sessions.threads or cores()) if on_cpu and folded and plan.weight_bytes <= _LIGHT_BYTES else 1
        settings, light = program.settings, plan.all_weight_bytes <= _LIGHT_BYTES
        is_small = max(plan.row_bytes * settings.samples, plan.prefix_bytes) <= _SMALL_BYTES and not plan.group
        self.use_single_row_session = on_cpu and folded and light and is_small and not settings.is_adaptive
        self._joined: Runner | None = None

    def parts(self, stage: range) -> list[range]:
        """The samples of each step."""
        return split(stage, self.capacity)

    def padded(self, count: int) -> int:
        """The rows of a chunk that holds `count`."""
        return count

    def limit(self, prefix_bytes: int, step_bytes: int) -> None:
        """On a GPU: keep the largest tensors of the prefix and of the step within these sizes, as far as can be."""
        plan = self.program.plan
        self.most_rows = min(self.most_rows or 1, max(prefix_bytes // max(plan.prefix_bytes, 1), 1))
        self.capacity = min(self.capacity, max(step_bytes // max(plan.row_bytes, 1), 1))

    def sizes(self, name: str, count: int) -> Array:
        """One of the frontier's tensors of sizes, as it is for `count` rows."""
        one = self.program.plan.frontier[name].value
        assert one is not None
        return np.asarray(one + self.program.plan.per_row[name] * (count - 1), one.dtype)

    def share(self, feeds: Mapping[str, Any], ids: Indices) -> dict[str, Any]:
        """Run the prefix on rows with these ids, and return what each step needs of them."""
        plan, values = self.program.plan, self._run_prefix(feeds)
        # Folding cuts the frontier, and scales its sizes, as they were traced.
        for name in plan.frontier if plan.kind == FOLDED else ():
            if (rows := plan.rows.get(name)) and values[name].shape[rows.axis :][:1] != (rows.count * len(ids),):
                raise MistracedError(f"{name!r} does not have the shape that was traced")
            if name in plan.per_row and not np.array_equal(values[name], self.sizes(name, len(ids))):
                raise MistracedError(f"{name!r} does not hold the sizes that were traced")
        return values | {self._choices[0]: ids, schema.SEED_INPUT: np.array(self.program.settings.seed, np.int64)}

    def steps(
        self,
        shared: Mapping[str, Any],
        rows: Indices,
        parts: list[range],
        sums: Mapping[str, Array] | None,
        **how: bool,
    ) -> Iterator[Stepped]:
        """Add each part's samples to `sums`. `how` holds `active`, `keep`, and `alone` for one of the `workers`."""
        feeds = {**shared, self._choices[1]: rows, schema.ACTIVE: np.array(how["active"])}
        feeds |= {end: NO_SUMS if sums is None else sums[name] for name, end in self._sums.items()}
        wanted = {name: drawn[: 2 + how["keep"]] for name, drawn in self._drawn.items()}
        session, ends = self._step_alone if how["alone"] else self._step, [e for each in wanted.values() for e in each]
        for samples in parts:
            feeds[self._choices[2]] = np.arange(samples.start, samples.stop)
            values = session.run(feeds, ends)
            feeds |= {end: values[self._drawn[name].sums] for name, end in self._sums.items()}
            yield {name: [values[end] for end in each] for name, each in wanted.items()}

    def draw(self, shared: Mapping[str, Any], samples: range, active: bool) -> dict[str, Array]:
        """The outputs themselves, for some samples of the first row. For a program that reduces none."""
        chosen = dict(zip(self._choices[1:], (np.arange(1), np.arange(samples.start, samples.stop)), strict=True))
        values = self._step.run({**shared, **chosen, schema.ACTIVE: np.array(active)})
        return {name: values[result] for name, result in self.program.plan.results.items()}

    def finish(self, sums: Mapping[str, Any], unwanted: Collection[str] = ()) -> dict[str, dict[str, Array]]:
        """Large sums go through in slices, of which the `unwanted` fields are not kept."""
        if not any(isinstance(each, np.ndarray) and each.nbytes > _LARGE_SUMS for each in sums.values()):
            return self._by_field(self._finish.run({self._sums[name]: value for name, value in sums.items()}))
        few = {self._sums[name]: np.ascontiguousarray(each[:1, :, :1]) for name, each in sums.items()}
        return {name: self._in_slices(name, each, few, unwanted) for name, each in sums.items()}

    def _in_slices(self, name: str, sums: Array, few: dict[str, Array], unwanted: Collection[str]) -> dict[str, Array]:
        """A session keeps all the memory that it ever took. `few` stands in for the other outputs' sums."""
        ends = {field: end for field, end in self._fields[name].items() if field not in unwanted}
        axis, found = 0 if len(sums) > sums.shape[2] else 2, dict[str, Array]()
        for some in split(range(sums.shape[axis]), max(_SLICE_BYTES * sums.shape[axis] // max(sums.nbytes, 1), 1)):
            at = (*[slice(None)] * axis, slice(some.start, some.stop))
            values = self._finish.run(few | {self._sums[name]: np.ascontiguousarray(sums[at])}, list(ends.values()))
            if len(some) == sums.shape[axis]:
                return {field: values[end] for field, end in ends.items()}
            for field, end in ends.items():
                if field not in found:
                    found[field] = np.empty((len(sums), values[end].shape[1], sums.shape[2]))
                found[field][at] = values[end]
        return found

    def run_one(self, feeds: Mapping[str, Array], ids: Indices) -> tuple[dict[str, dict[str, Array]], dict[str, Any]]:
        """The statistics of a single row and each output's shape, from one session in which all sizes are known."""
        if self._joined is None:
            shared, tape = self.share(feeds, ids), flow.Tape(self._sessions.model.proto, [], "one")
            fixed: dict[str, Any] = dict(
                zip(self._choices[1:], ([0], range(self.program.settings.samples)), strict=True)
            )
            fixed |= {schema.SEED_INPUT: shared[schema.SEED_INPUT], schema.ACTIVE: True}
            for name, value in (fixed | dict.fromkeys(self._sums.values(), NO_SUMS)).items():
                tape.constant(value, None, name)
            done = {self._sums[name]: each.sums for name, each in self._drawn.items()}
            nodes = {tuple(node.output): node for node in (*tape.nodes, *self.program.plan.prefix, *self._step_nodes)}
            joined = [*nodes.values(), *(flow.renamed(node, done) for node in self._finish_nodes)]
            given = {**feeds, self._choices[0]: ids}.items()
            inputs = [
                helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape) for n, v in given
            ]
            [stepped] = self.steps(shared, ids * 0, [range(1)], None, active=True, keep=False, alone=False)
            self._shapes = {name: each[1].tolist() for name, each in stepped.items()}
            self._joined = self._sessions.load(flow.needed(joined, self._ends), inputs, self._ends, alone=True)
        return self._by_field(self._joined.run({**feeds, self._choices[0]: ids})), self._shapes

    def _by_field(self, values: Mapping[str, Array]) -> dict[str, dict[str, Array]]:
        return {name: {field: values[end] for field, end in ends.items()} for name, ends in self._fields.items()}

    def _run_prefix(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        feeds = {name: np.asarray(value) for name, value in feeds.items()}
        return {**feeds, **(self._prefix.run(feeds) if self._prefix else {})}

    def _load_step(self, alone: bool = False) -> Runner:
        return self._sessions.get(self._step_nodes, self._step_inputs, self._step_ends, alone)

    @cached_property
    def _step_alone(self) -> Runner:
        return self._load_step(alone=True)
