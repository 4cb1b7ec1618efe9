"""What the executors share that run the network and the reducer in sessions of their own."""

from collections.abc import Mapping

import numpy as np
from onnx import helper

from onnxdrop.engine.executor import Executor, Indices, Stepped
from onnxdrop.engine.program import NO_SUMS, Program
from onnxdrop.engine.sessions import Sessions
from onnxdrop.graph import flow
from onnxdrop.runtime.runner import Runner
from onnxdrop.signature import Array


class SplitExecutor(Executor):
    """Its step is only the network."""

    def __init__(self, program: Program, sessions: Sessions, fed: Mapping[str, int | None]) -> None:
        super().__init__(program, sessions, fed)
        self._results = list(program.plan.results.items())
        self._reducers: dict[bool, tuple[Runner, dict[str, str]]] = {}

    def _stepped(self, drawn: dict[str, Array], rows: Indices, sums: Mapping[str, Array], keep: bool) -> Stepped:
        stepped: Stepped = {}
        for name, result in self._results:
            kept = [drawn[result].copy()] if keep else []
            stepped[name] = [sums[name], np.array([len(rows), *drawn[result].shape[1:]]), *kept]
        return stepped

    def _add(
        self, drawn: dict[str, Array], rows: Indices, samples: range, sums: Mapping[str, Array] | None, alone: bool
    ) -> Mapping[str, Array]:
        """`drawn` holds each result as [samples * rows, ...]. Sums that are given are changed in place."""
        if alone not in self._reducers:
            self._reducers[alone] = self._load_reducer(drawn, alone)
        reducer, ends = self._reducers[alone]
        feeds = {**drawn, self._choices[1]: rows, self._choices[2]: np.arange(samples.start, samples.stop)}
        feeds |= {end: NO_SUMS if sums is None else sums[name] for name, end in self._sums.items()}
        if sums is None:
            return dict(zip(ends, reducer.run(feeds).values(), strict=True))
        reducer.run_into(feeds, {ends[name]: values for name, values in sums.items()})
        return sums

    def _load_reducer(self, drawn: dict[str, Array], alone: bool) -> tuple[Runner, dict[str, str]]:
        """With the name of each output's new sums."""
        tape = flow.Tape(self._sessions.model.proto, self._step_nodes, "reduce")
        ends = {
            name: self.program.write_sums(tape, name, result, *self._choices[1:], self._sums[name]).sums
            for name, result in self._results
        }
        inputs = [value for value in self._step_inputs if value.name in (*self._choices[1:], *self._sums.values())]
        for name, values in drawn.items():
            dtype = helper.np_dtype_to_tensor_dtype(values.dtype)
            inputs.append(helper.make_tensor_value_info(name, dtype, [None] * values.ndim))
        return self._sessions.get(flow.needed(tape.nodes, ends.values()), inputs, list(ends.values()), alone), ends
