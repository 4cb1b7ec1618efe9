"""Real runs of the whole model, for what the graph does not prove."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Final

import numpy as np
from onnx import NodeProto, helper

from onnxdrop import schema
from onnxdrop.engine.inputs import declared_inputs
from onnxdrop.engine.plan import Plan
from onnxdrop.engine.prepared import PreparedModel
from onnxdrop.engine.sessions import Sessions
from onnxdrop.errors import ModelError
from onnxdrop.graph import flow
from onnxdrop.graph.trace import example_shapes
from onnxdrop.runtime.providers import Device
from onnxdrop.signature import Array, InputSpec, fixed_batch, is_float, made_up, row_axes, take_rows
from onnxdrop.tasks.common.distributions import TRIED_ROWS

TRIAL_ROWS: Final = 8
# A trial takes up to this many rows, while they hold few values. An integer is usually a token, and counts as 64.
_MOST_ROWS, _MOST_VALUES = 256, 1 << 15
# How far a row may move with its batch, as a share of the usual size of its values, by the bytes of a value.
_ROUNDING: Final = {1: 2e-2, 2: 1e-2, 4: 1e-4, 8: 1e-9}
# A single row takes other kernels, whose rounding a normalisation of nearly equal values can magnify this far.
_ALONE: Final = 0.1
# A spread of exactly 0 aborts the process.
_STILL: Final[dict[str, dict[str, Any]]] = {
    "RandomNormal": {"scale": 1e-30},
    "RandomUniform": {"low": 0.5, "high": 0.5000001},
}


class Probe:
    def __init__(self, prepared: PreparedModel, threads: int | None) -> None:
        self._prepared = prepared
        self._nodes, self._results = prepared.with_results()
        # An encoder may refuse a category that it does not know, as a made-up one is.
        self._nodes = [
            flow.rewired(node, {}, zeros=1) if node.op_type == "OneHotEncoder" else node
            for node in self._stilled(self._nodes)
        ]
        self._quantised = any("Quantize" in node.op_type for node in flow.nested(self._nodes))
        self._threads = threads
        self.close()

    def close(self) -> None:
        """Free the session, which holds a copy of the weights."""
        self._sessions = Sessions(self._prepared.model, Device("cpu"), self._threads)

    def made_up(self, specs: Sequence[InputSpec], extra: int = 0, rows: int = 32) -> dict[str, Array]:
        """A few rows, or as many as the model fixes. An input of unknown rank is left out, so a run will fail."""
        shapes, generator, feeds = example_shapes(self._prepared.model.proto, extra, rows), np.random.default_rng(0), {}
        for spec in specs:
            if spec.name in shapes and not spec.optional:
                shape = list(shapes[spec.name])
                if spec.row_axis is not None:
                    shape[spec.row_axis] = fixed_batch(specs) or TRIAL_ROWS
                feeds[spec.name] = made_up(spec, shape, generator)
        return feeds

    def run(
        self, specs: Sequence[InputSpec], feeds: Mapping[str, Array], rows: Sequence[int], names: Collection[str] = ()
    ) -> dict[str, Array]:
        """The outputs, or the tensors `names`, for these rows, which count round and round the given ones."""
        ends = {name: self._results.get(name, name) for name in names or self._results}
        return self._run(self._nodes, ends, specs, feeds, rows)

    def keys_reach_rows(
        self, specs: Sequence[InputSpec], feeds: Mapping[str, Array], plan: Plan, axes: Mapping[str, int]
    ) -> bool:
        """Whether a row of a batch gets the sample that it gets alone. `axes` gives each output's axis of rows."""
        count, feeds = _varied(specs, feeds)
        nodes = self._stilled(list({tuple(node.output): node for node in (*plan.prefix, *plan.suffix)}.values()))
        try:
            batch, alone = (
                self._run(nodes, plan.results, specs, feeds, rows, active=True)
                for rows in ([0, count - 2, count - 1], [count - 1])
            )
        except ModelError:
            return False
        for name, axis in axes.items():
            last = batch[name].take([-1], axis).reshape(1, -1)
            if last.size != alone[name].size or not self._close(last, alone[name].reshape(1, -1), [0], strict=True):
                return False
        return True

    def _run(
        self,
        nodes: flow.Nodes,
        ends: Mapping[str, str],
        specs: Sequence[InputSpec],
        feeds: Mapping[str, Array],
        rows: Sequence[int],
        active: bool = False,
    ) -> dict[str, Array]:
        axes = row_axes(specs)
        count = next((feeds[name].shape[axis] for name, axis in axes.items() if name in feeds), 1)
        inputs = [helper.make_tensor_value_info(s.name, helper.np_dtype_to_tensor_dtype(s.dtype), None) for s in specs]
        inputs = [value for value, spec in zip(inputs, specs, strict=True) if spec.name in feeds or not spec.optional]
        inputs += self._sessions.opened(dict.fromkeys((schema.KEYS, schema.ACTIVE))).values()
        given = take_rows({name: np.asarray(value) for name, value in feeds.items()}, specs, np.array(rows) % count)
        keys = np.array([[0, row, 0, 0] for row in (rows if active else [0])], np.int64)
        given |= {schema.KEYS: keys, schema.ACTIVE: np.array(active)}
        session = self._sessions.get(flow.needed(nodes, ends.values()), inputs, list(ends.values()))
        return dict(zip(ends, session.run(given).values(), strict=True))

    def _stilled(self, nodes: list[NodeProto]) -> list[NodeProto]:
        """The model's own noise would look like the work of other rows."""
        if not self._prepared.noise:
            return nodes
        nodes = [flow.rewired(node, {}) for node in nodes]
        for node in flow.nested(nodes):
            node.CopyFrom(flow.rewired(node, {}, **_STILL.get(node.op_type.removesuffix("Like"), {})))
        return nodes

    def output(self, name: str) -> Array | None:
        """One output for a made-up input, before it is known where the rows are. None if the model does not run."""
        specs = declared_inputs(self._prepared.model.proto.graph)
        with contextlib.suppress(ModelError):
            return self.run(specs, self.made_up(specs, rows=TRIED_ROWS), [0])[name]
        return None

    def mixes(self, specs: Sequence[InputSpec], feeds: Mapping[str, Array], axes: Mapping[str, int | None]) -> bool:
        """Whether a row gives other values among other rows, or fails.

        `axes` gives each tensor's row axis. With None, it is to list the values of one row after another.
        """
        group, (count, feeds) = fixed_batch(specs), _varied(specs, feeds)
        rows = list(range(count))
        # Another order and a repeated row leave a batch's range, and so a dynamic quantiser's scale, as they were.
        others = [rows[::-1] + [0] * (not group)]
        if not self._prepared.couples_rows:
            others += [[0] * (group or 2), rows[1:] + [1] * bool(group), *[[0]] * (not group)]
        try:
            expected, *runs = (self.run(specs, feeds, each, axes) for each in (rows, *others))
        except ModelError:
            return True
        for run, other in zip(runs, others, strict=True):
            for name, axis in axes.items():
                whole, found = expected[name], run[name]
                if whole.size % count or found.size != whole.size // count * len(other):
                    return True
                if axis is not None and found.ndim == whole.ndim:
                    found = np.moveaxis(found, axis, 0)
                table = np.moveaxis(np.atleast_1d(whole), axis or 0, 0).reshape(count, -1)
                if not self._close(found.reshape(len(other), -1), table, other):
                    return True
        return False

    def _close(self, found: Array, table: Array, rows: Sequence[int], strict: bool = False) -> bool:
        """Each column has a limit of its own, so that a huge one, such as a masked class, hides no other."""
        sizes = np.where(np.isfinite(table), np.abs(table), 0).max(axis=0).astype(np.float64)
        usual = np.quantile(sizes[sizes > 0], 0.25, method="lower") if sizes.any() else 0
        share = _ALONE if len(rows) == 1 and not strict else _ROUNDING[1 if self._quantised else table.itemsize]
        limit = share * np.maximum(sizes, usual)
        return bool(np.isclose(found, table[rows], 0, limit, equal_nan=True).all())


def _varied(specs: Sequence[InputSpec], feeds: Mapping[str, Array]) -> tuple[int, dict[str, Array]]:
    """A trial's rows and their number: the first real ones, and more like them. Equal rows would hide a mean."""
    axes, generator = {name: axis for name, axis in row_axes(specs).items() if name in feeds}, np.random.default_rng(0)
    real = {name: np.moveaxis(np.asarray(feeds[name]), axis, 0)[:TRIAL_ROWS] for name, axis in axes.items()}
    values = max(rows[:1].size * (1 if is_float(rows.dtype) else 64) for rows in real.values())
    count = fixed_batch(specs) or min(max(_MOST_VALUES // max(values, 1), 4), _MOST_ROWS)
    pools = {name: np.unique(rows) for name, rows in real.items() if not is_float(rows.dtype)}
    varied, dull = dict(feeds), len(pools) == len(real) and all(len(pool) == 1 for pool in pools.values())
    for name, rows in real.items():
        rows = rows[np.arange(count) % len(rows)]
        made = rows[min(TRIAL_ROWS, count // 2) :]
        if name not in pools and "mask" not in name.lower():
            made[...] = made * generator.uniform(0.5, 2, made.shape) + generator.uniform(0, 0.25, made.shape)
        elif "mask" in name.lower():
            if made.ndim == 2:
                made *= np.arange(made.shape[1]) <= generator.integers(made.shape[1], size=(len(made), 1))
        elif made.size:
            # A value that the model has been given is a valid one. So is the one below, if the rows give no other.
            pool = pools[name]
            made[...] = generator.choice(
                np.r_[pool, abs(pool - 1)] if dull and pool.dtype.kind == "i" else pool, made.shape
            )
        varied[name] = np.moveaxis(rows, 0, axes[name])
    return count, varied
