"""Running a program that takes one sample at a time, on the CPU.

Around a small network, making the keys and adding to the sums cost more than the network does. So each is done once for
many samples, and the runs in between are those of a plain loop.
"""

from collections.abc import Iterator, Mapping
from typing import Any, Final

import numpy as np
from onnx import TensorProto, helper

from onnxdrop import schema
from onnxdrop.cells import split
from onnxdrop.engine.executor import Indices, Stepped
from onnxdrop.engine.plan import FOLDED
from onnxdrop.engine.program import Program
from onnxdrop.engine.split import SplitExecutor
from onnxdrop.errors import RunError
from onnxdrop.graph import flow
from onnxdrop.runtime.runner import Runner
from onnxdrop.signature import Array

_MOST_SAMPLES: Final = 32
# Samples are added to the sums once they take this much.
_HELD_BYTES: Final = 1 << 21


def takes_single_samples(program: Program) -> bool:
    places = [output.place for output in program.outputs.values()]
    are_plain = all(place.axis is not None and not place.squeezed for place in places)
    return program.plan.kind != FOLDED and bool(places) and are_plain


class StackedExecutor(SplitExecutor):
    def parts(self, stage: range) -> list[range]:
        return split(stage, _MOST_SAMPLES)

    def steps(
        self,
        shared: Mapping[str, Any],
        rows: Indices,
        parts: list[range],
        sums: Mapping[str, Array] | None,
        **how: bool,
    ) -> Iterator[Stepped]:
        ids, chosen, numbers = self._choices
        feeds, count = {**shared, chosen: rows, schema.ACTIVE: np.array(how["active"])}, len(shared[ids])
        for samples in parts:
            keys = self._keys.run(feeds | {numbers: np.arange(samples.start, samples.stop)})[schema.KEYS]
            runs: list[dict[str, Array]] = []
            for at, of_sample in enumerate(keys.reshape(len(samples), -1, 4), 1):
                feeds[schema.KEYS] = of_sample
                runs.append(self._step.run(feeds))
                is_full = not how["keep"] and len(runs) * sum(each.nbytes for each in runs[0].values()) > _HELD_BYTES
                if is_full or at == len(samples):
                    drawn = {result: self._rows_first(name, runs, count, rows) for name, result in self._results}
                    sums, runs = self._add(drawn, rows, samples[at - len(runs) : at], sums, how["alone"]), []
            assert sums is not None
            yield self._stepped(drawn, rows, sums, how["keep"])

    def _rows_first(self, name: str, runs: list[dict[str, Array]], count: int, rows: Indices) -> Array:
        """[samples * rows, ...], from runs of `count` rows."""
        place, result = self.program.outputs[name].place, self.program.plan.results[name]
        if len({run[result].shape for run in runs}) > 1:
            raise RunError(f"the samples of the output {name!r} differ in shape. Choose outputs of a fixed shape.")
        values, axis = np.array([run[result] for run in runs]), 1 + (place.axis or 0)
        if place.added:
            return values
        if values.ndim != 2 + len(place.shape) or values.shape[axis] != count:
            raise RunError(f"the output {name!r} has no entry for each row of this input. Give --rows.")
        values = np.moveaxis(values, axis, 1).take(rows, 1)
        return values.reshape(len(runs) * len(rows), *values.shape[2:])

    def _load_step(self, alone: bool = False) -> Runner:
        """Only the network, which is given its keys."""
        plan, tape = self.program.plan, flow.Tape(self._sessions.model.proto, self._step_nodes, "keys")
        self.program.write_keys(tape, *self._choices)
        given = {value.name: value for value in self._step_inputs}
        self._keys = self._sessions.get(
            tape.nodes, [given[name] for name in (schema.SEED_INPUT, *self._choices)], [schema.KEYS], alone=True
        )
        inputs = [given[name] for name in (schema.ACTIVE, *plan.frontier)]
        inputs.append(helper.make_tensor_value_info(schema.KEYS, TensorProto.INT64, [None, 4]))
        return self._sessions.get(plan.suffix, inputs, list(plan.results.values()), alone)
