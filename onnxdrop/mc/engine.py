"""The two sessions of a plan: the prefix's, and the suffix's with what feeds it any choice of rows."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, TypeProto, ValueInfoProto, helper

from onnxdrop import model_io, schema
from onnxdrop.graph import flow
from onnxdrop.graph.facts import declared_shape
from onnxdrop.graph.notes import declare_dropouts
from onnxdrop.mc.plan import FOLDED, Plan
from onnxdrop.runtime.providers import Device
from onnxdrop.runtime.runner import Runner
from onnxdrop.signature import Array

# Weights up to this size stay in each core's cache, and cost little to hold in a second session.
_LIGHT_BYTES: Final = 1 << 21


class MistracedError(Exception):
    """The runtime's sizes are not those on which a plan rests."""


class Sessions:
    """Makes sessions for parts of one model. Inputs of most shapes have the same two graphs, and so share them."""

    def __init__(self, model: model_io.Model, device: Device, threads: int | None) -> None:
        self.model, self.device, self.threads = model, device, threads
        self._runners: dict[tuple[bytes, bool], Runner] = {}

    def __len__(self) -> int:
        return len(self._runners)

    def get(
        self, nodes: flow.Nodes, inputs: Sequence[ValueInfoProto], outputs: Sequence[str], alone: bool = False
    ) -> Runner:
        """A session that is `alone` has no threads of its own."""
        ends = [helper.make_empty_tensor_value_info(name) for name in outputs]
        key = helper.make_graph(nodes, "key", inputs, ends).SerializeToString(), alone
        if key not in self._runners:
            proto = flow.assemble(self.model.proto, nodes, inputs, ends)
            declare_dropouts(proto)
            self._runners[key] = Runner(self.model.with_proto(proto), self.device, 1 if alone else self.threads)
        return self._runners[key]


class Engine:
    """Runs one plan.

    Attributes:
        capacity: how many (row, sample) pairs to work on at a time.
        workers: how many threads can each take whole batches through the suffix. Where its operators are small, that
            beats sharing each operator out, and lets the threads share the statistics too.
    """

    def __init__(self, plan: Plan, sessions: Sessions, fed: Mapping[str, int | None]) -> None:
        """`fed` gives the row axis of each input that will be fed."""
        self.plan = plan
        self._on_cuda = sessions.device.name == "cuda"
        base = sessions.model.proto
        given = {value.name: _opened(value, fed[value.name]) for value in base.graph.input if value.name in fed}
        computed = [name for name in plan.frontier if name not in given]
        types = {name: value.type for name, value in given.items()}
        self._prefix = None
        if computed:
            nodes = flow.needed(plan.prefix, computed)
            read = {name for node in nodes for name in flow.reads(node)}
            self._prefix = sessions.get(nodes, [given[name] for name in given if name in read], computed)
            types.update(self._prefix.output_types())
        self._bindable = self._on_cuda and all(_is_numeric(proto) for proto in types.values())

        tape = flow.Tape(base, [*plan.prefix, *plan.suffix], "fold")
        inputs = [value for value in base.graph.input if value.name in (schema.KEYS, schema.ACTIVE)]
        # The suffix's name for each tensor that it takes, and for each list of places that it takes from them.
        self._names: dict[str, str] = {}
        self._places: dict[int, str] = {}
        for name, fact in plan.frontier.items():
            rows = plan.rows.get(name) if plan.kind == FOLDED else None
            self._names[name] = name if rows is None else tape.name("shared")
            proto = types.get(name) or helper.make_tensor_type_proto(fact.dtype, fact.shape)
            if fact.shape is not None and not proto.tensor_type.HasField("shape"):
                proto = helper.make_tensor_type_proto(proto.tensor_type.elem_type, [None] * len(fact.shape))
            inputs.append(helper.make_value_info(self._names[name], proto))
            # onnxruntime infers some sizes otherwise than it computes them, and would refuse its own result.
            for dim, size in zip(inputs[-1].type.tensor_type.shape.dim, fact.shape or (), strict=False):
                if size is not None and dim.HasField("dim_value") and dim.dim_value != size:
                    dim.ClearField("dim_value")
            if rows is not None:
                if rows.count not in self._places:
                    places = self._places[rows.count] = tape.name("places")
                    inputs.append(helper.make_tensor_value_info(places, TensorProto.INT64, [places]))
                tape.op("Gather", self._names[name], self._places[rows.count], output=name, axis=rows.axis)
        self._load_suffix = partial(sessions.get, [*tape.nodes, *plan.suffix], inputs, list(plan.results.values()))
        self._suffix = self._load_suffix()
        self.capacity = plan.capacity(self._on_cuda)
        light = plan.kind == FOLDED and plan.weight_bytes <= _LIGHT_BYTES and not self._on_cuda
        self.workers = (sessions.threads or _cores()) if light else 1

    @cached_property
    def _suffix_alone(self) -> Runner:
        return self._load_suffix(alone=True)

    def share(self, feeds: Mapping[str, Array], count: int) -> dict[str, Any]:
        """Run the prefix on `count` rows, and return what the suffix needs of it."""
        values: dict[str, Any] = dict(feeds)
        if self._prefix is not None and self._bindable:
            sizes = [name for name, fact in self.plan.frontier.items() if fact.value is not None]
            values.update(self._prefix.run_on_device(feeds, on_host=sizes))
        elif self._prefix is not None:
            values.update(self._prefix.run(feeds))
        if self.plan.kind == FOLDED:
            self._check(values, count)
        return {alias: values[name] for name, alias in self._names.items() if name not in self.plan.per_row}

    def _check(self, values: Mapping[str, Any], count: int) -> None:
        """Folding cuts the frontier, and writes its sizes, as they were traced."""
        for name in self.plan.frontier:
            value = values[name]
            if rows := self.plan.rows.get(name):
                shape = value.shape if isinstance(value, np.ndarray) else value.shape()
                if list(shape[rows.axis : rows.axis + 1]) != [rows.count * count]:
                    raise MistracedError(f"{name!r} does not have the shape that was traced")
            elif name in self.plan.per_row:
                sizes = value if isinstance(value, np.ndarray) else value.numpy()
                if not np.array_equal(sizes, self._sizes(name, count)):
                    raise MistracedError(f"{name!r} does not hold the sizes that were traced")

    def _sizes(self, name: str, count: int) -> Array:
        one = self.plan.frontier[name].value
        assert one is not None
        return np.asarray(one + self.plan.per_row[name] * (count - 1), one.dtype)

    def sample(
        self,
        shared: Mapping[str, Any],
        keys: NDArray[np.int64],
        rows: NDArray[np.int64] | None,
        active: bool,
        alone: bool = False,
    ) -> dict[str, Array]:
        """Run the suffix. A folded plan takes a row of `shared` for each key; the others take them all as they are.

        With `alone`, the calling thread does all the work, as one of the `workers` should.
        """
        feeds = {**shared, schema.KEYS: keys, schema.ACTIVE: np.array(active)}
        if rows is not None:
            for count, name in self._places.items():
                feeds[name] = rows if count == 1 else (rows[:, None] * count + np.arange(count)).reshape(-1)
            for name in self.plan.per_row:
                feeds[name] = self._sizes(name, len(rows))
        values = (self._suffix_alone if alone else self._suffix).run(feeds)
        return {name: values[result] for name, result in self.plan.results.items()}


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _is_numeric(proto: TypeProto) -> bool:
    return proto.tensor_type.elem_type not in (TensorProto.UNDEFINED, TensorProto.STRING)


def _opened(value: ValueInfoProto, row_axis: int | None) -> ValueInfoProto:
    """An input that takes any number of rows. It has no symbols, as some files give one name to several sizes."""
    shape = declared_shape(value)
    sizes = shape and [size if isinstance(size, int) and axis != row_axis else None for axis, size in enumerate(shape)]
    return helper.make_tensor_value_info(value.name, value.type.tensor_type.elem_type, sizes)
