"""A program's sessions: the prefix, the step for any choice of rows and samples, and the finish."""

import os
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, TypeProto, helper

from onnxdrop import schema
from onnxdrop.engine.plan import FOLDED
from onnxdrop.engine.program import Program
from onnxdrop.engine.sessions import Sessions
from onnxdrop.graph import flow
from onnxdrop.runtime.runner import Runner
from onnxdrop.signature import Array

Indices = NDArray[np.int64]

# Weights up to this size stay in each core's cache, and cost little to hold in a second session.
_LIGHT_BYTES: Final = 1 << 21


class MistracedError(Exception):
    """The runtime's sizes are not those on which a plan rests."""


class Machine:
    """Runs one program.

    Attributes:
        capacity: how many (row, sample) pairs to work on at a time.
        workers: how many threads can each take whole batches through the step. Where its operators are small, that
            beats sharing each operator out.
    """

    def __init__(self, program: Program, sessions: Sessions, fed: Mapping[str, int | None]) -> None:
        """`fed` gives the row axis of each input that will be fed."""
        self.program, plan, info = program, program.plan, helper.make_tensor_value_info
        on_cuda = sessions.device.name == "cuda"
        given = sessions.opened(fed)
        types = {name: value.type for name, value in given.items()}
        self._prefix = None
        if computed := [name for name in plan.frontier if name not in given]:
            nodes = flow.needed(plan.prefix, computed)
            read = {name for node in nodes for name in flow.reads(node)}
            self._prefix = sessions.get(nodes, [given[name] for name in given if name in read], computed)
            types.update(self._prefix.output_types())
        self._bindable = on_cuda and all(_is_numeric(proto) for proto in types.values())

        tape = flow.Tape(sessions.model.proto, [*plan.prefix, *plan.suffix], "step")
        self._choices = [tape.name(what) for what in ("ids", "rows", "samples")]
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
        tape.nodes += program.constants
        self._drawn = program.write_step(tape, *self._choices, self._sums)  # type: ignore[call-arg,arg-type]
        ends = [name for drawn in self._drawn.values() for name in drawn]
        self._load_step = partial(sessions.get, tape.nodes, inputs + sums, ends)
        self._step = self._load_step()

        tape = flow.Tape(sessions.model.proto, [], "finish")
        self._fields = {
            name: each.reducer.write_finish(tape, self._sums[name]) for name, each in program.outputs.items()
        }
        self._finish = sessions.get(
            tape.nodes, sums, [name for each in self._fields.values() for name in each.values()]
        )
        self.capacity = plan.capacity(on_cuda) if plan.kind == FOLDED else 1
        light = plan.kind == FOLDED and plan.weight_bytes <= _LIGHT_BYTES and not on_cuda
        self.workers = (sessions.threads or _cores()) if light else 1

    @cached_property
    def _step_alone(self) -> Runner:
        return self._load_step(alone=True)

    def share(self, feeds: Mapping[str, Array], ids: Indices, seed: int, active: bool) -> dict[str, Any]:
        """Run the prefix on rows with these ids, and return what each step needs of them."""
        plan, values = self.program.plan, dict[str, Any](feeds)
        if self._prefix is not None and self._bindable:
            sizes = [name for name, fact in plan.frontier.items() if fact.value is not None]
            values.update(self._prefix.run_on_device(feeds, on_host=sizes))
        elif self._prefix is not None:
            values.update(self._prefix.run(feeds))
        # Folding cuts the frontier, and scales its sizes, as they were traced.
        for name, fact in plan.frontier.items() if plan.kind == FOLDED else ():
            value = values[name]
            if rows := plan.rows.get(name):
                shape = value.shape if isinstance(value, np.ndarray) else value.shape()
                if list(shape[rows.axis : rows.axis + 1]) != [rows.count * len(ids)]:
                    raise MistracedError(f"{name!r} does not have the shape that was traced")
            elif name in plan.per_row and fact.value is not None:
                traced = fact.value + plan.per_row[name] * (len(ids) - 1)
                if not np.array_equal(value if isinstance(value, np.ndarray) else value.numpy(), traced):
                    raise MistracedError(f"{name!r} does not hold the sizes that were traced")
        values |= {self._choices[0]: ids, schema.SEED_INPUT: np.array(seed, np.int64), schema.ACTIVE: np.array(active)}
        return values

    def step(
        self,
        shared: Mapping[str, Any],
        rows: Indices,
        samples: range,
        sums: Mapping[str, Array],
        keep: bool,
        alone: bool,
    ) -> dict[str, list[Array]]:
        """For each output, what `Drawn` names: its samples only with `keep`. `alone` is for one of the `workers`."""
        feeds = {**shared, self._choices[1]: rows, self._choices[2]: np.arange(samples.start, samples.stop)}
        feeds |= {self._sums[name]: value for name, value in sums.items()}
        wanted = {name: drawn[: 2 + keep] for name, drawn in self._drawn.items()}
        values = (self._step_alone if alone else self._step).run(
            feeds, [end for each in wanted.values() for end in each]
        )
        return {name: [values[end] for end in each] for name, each in wanted.items()}

    def finish(self, sums: Mapping[str, Array]) -> dict[str, dict[str, Array]]:
        values = self._finish.run({self._sums[name]: value for name, value in sums.items()})
        return {name: {field: values[end] for field, end in ends.items()} for name, ends in self._fields.items()}


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _is_numeric(proto: TypeProto) -> bool:
    return proto.tensor_type.elem_type not in (TensorProto.UNDEFINED, TensorProto.STRING)
