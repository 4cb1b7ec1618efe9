"""Real runs of the whole model with dropout off, for what the graph does not prove."""

from collections.abc import Mapping, Sequence
from typing import Any, Final

import numpy as np
from onnx import helper

from onnxdrop import schema
from onnxdrop.engine.sessions import Sessions
from onnxdrop.engine.subject import Subject
from onnxdrop.errors import ModelError
from onnxdrop.graph import flow
from onnxdrop.graph.trace import example_shapes
from onnxdrop.runtime.providers import Device
from onnxdrop.signature import Array, InputSpec, fixed_batch, is_float, made_up, row_axes, take_rows

TRIAL_ROWS: Final = 8
# How far a row may move with its batch, as a share of the output's largest value, by the bytes of a value.
_ROUNDING: Final = {1: 2e-2, 2: 1e-2, 4: 1e-4, 8: 1e-9}
# A spread of exactly 0 aborts the process.
_STILL: Final[dict[str, dict[str, Any]]] = {
    "RandomNormal": {"scale": 1e-30},
    "RandomUniform": {"low": 0.5, "high": 0.5000001},
}


class Probe:
    def __init__(self, subject: Subject, threads: int | None) -> None:
        self._subject = subject
        self._nodes, self._results = subject.with_results()
        self._nodes = [flow.rewired(node, {}) for node in self._nodes] if subject.noise else self._nodes
        # The model's own noise would look like the work of other rows.
        for node in flow.nested(self._nodes) if subject.noise else ():
            node.CopyFrom(flow.rewired(node, {}, **_STILL.get(node.op_type.removesuffix("Like"), {})))
        self._quantised = any("Quantize" in node.op_type for node in flow.nested(self._nodes))
        self._threads = threads
        self.close()

    def close(self) -> None:
        """Free the session, which holds a copy of the weights."""
        self._sessions = Sessions(self._subject.model, Device("cpu"), self._threads)

    def made_up(self, specs: Sequence[InputSpec], extra: int = 0) -> dict[str, Array]:
        """Three rows, or as many as the model fixes. An input of unknown rank is left out, so a run will fail."""
        shapes, generator, feeds = example_shapes(self._subject.model.proto, extra, 32), np.random.default_rng(0), {}
        for spec in specs:
            if spec.name in shapes and not spec.optional:
                shape = list(shapes[spec.name])
                if spec.row_axis is not None:
                    shape[spec.row_axis] = fixed_batch(specs) or 3
                feeds[spec.name] = made_up(spec, shape, generator)
        return feeds

    def run(self, specs: Sequence[InputSpec], feeds: Mapping[str, Array], rows: Sequence[int]) -> dict[str, Array]:
        """The outputs for these rows, which count round and round the given ones."""
        axes = row_axes(specs)
        count = next((feeds[name].shape[axis] for name, axis in axes.items() if name in feeds), 1)
        inputs = [helper.make_tensor_value_info(s.name, helper.np_dtype_to_tensor_dtype(s.dtype), None) for s in specs]
        inputs = [value for value, spec in zip(inputs, specs, strict=True) if spec.name in feeds or not spec.optional]
        inputs += self._sessions.opened(dict.fromkeys((schema.KEYS, schema.ACTIVE))).values()
        given = take_rows(feeds, specs, np.array(rows) % count)
        given |= {schema.KEYS: np.zeros((1, 4), np.int64), schema.ACTIVE: np.array(False)}
        values = self._sessions.get(self._nodes, inputs, list(self._results.values())).run(given)
        return dict(zip(self._results, values.values(), strict=True))

    def mixes(self, specs: Sequence[InputSpec], feeds: Mapping[str, Array], axes: Mapping[str, int]) -> bool:
        """Whether a row gives other values among other rows, or fails. `axes` names the outputs that hold rows."""
        group, feeds = fixed_batch(specs), _varied(specs, feeds)
        name, axis = next(iter(row_axes(specs).items()))
        rows = list(range(group or max(feeds[name].shape[axis], 2)))
        # Another order and a repeated row leave a batch's range, and so a dynamic quantiser's scale, as they were.
        others = [rows[::-1] + [0] * (not group)]
        if not self._subject.couples_rows:
            others += [[0] * (group or 1), rows[1:] + [1] * bool(group)]
        try:
            expected, *runs = (self.run(specs, feeds, each) for each in (rows, *others))
        except ModelError:
            return True
        return not all(
            self._close(run[name], expected[name].take(other, axis, mode="clip"))
            for run, other in zip(runs, others, strict=True)
            for name, axis in axes.items()
        )

    def _close(self, found: Array, expected: Array) -> bool:
        scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
        limit = _ROUNDING[1 if self._quantised else expected.itemsize] * scale
        return found.size == expected.size and np.allclose(found.ravel(), expected.ravel(), 0, limit, equal_nan=True)


def _varied(specs: Sequence[InputSpec], feeds: Mapping[str, Array]) -> dict[str, Array]:
    """The first rows, and one more that differs from them: equal rows would hide a mean."""
    varied = dict(feeds)
    for name, axis in row_axes(specs).items():
        if name in feeds:
            rows = np.moveaxis(feeds[name], axis, 0)[: fixed_batch(specs) or TRIAL_ROWS]
            other = (rows[:1] * 2 + 0.25).astype(rows.dtype) if is_float(rows.dtype) else np.roll(rows[:1], 1)
            varied[name] = np.moveaxis(np.concatenate([other, rows]), 0, axis)
    return varied
