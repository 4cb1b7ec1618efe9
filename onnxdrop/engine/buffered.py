"""Running a program whose outputs are large, on the CPU.

The network is fastest on a batch that stays in the cache, and the reducer on many samples at once, since each of its
runs goes through all the sums. So small runs write their samples side by side, and the reducer takes them together.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any, Final

import numpy as np

from onnxdrop import schema
from onnxdrop.cells import split
from onnxdrop.engine.executor import Indices, Stepped
from onnxdrop.engine.plan import FOLDED, SUMS_SHARE
from onnxdrop.engine.program import Program
from onnxdrop.engine.sessions import Sessions
from onnxdrop.engine.split import SplitExecutor
from onnxdrop.graph import flow
from onnxdrop.runtime.runner import Runner
from onnxdrop.signature import Array

# Samples that fit the last cache cost no more to hold, so the reducer takes more of them at a time.
_CACHE_BYTES: Final = 24 << 20
# The shape and type of one sample of one row, by result, as a real run shows them.
_Likes = dict[str, tuple[tuple[int, ...], np.dtype[Any]]]


def has_large_outputs(program: Program) -> bool:
    plan = program.plan
    rows_first = all(output.place.axis == 0 for output in program.outputs.values())
    if plan.kind != FOLDED or not program.outputs or not rows_first:
        return False
    return plan.cached_pairs < SUMS_SHARE * plan.result_bytes // plan.row_bytes


class Scratch:
    """Buffers that outlast a call, as a session's arena does: touching new memory costs as much as a small network."""

    def __init__(self) -> None:
        self._free: list[dict[str, Array]] = []

    @contextlib.contextmanager
    def lent(self, count: int, likes: _Likes) -> Iterator[dict[str, Array]]:
        """An array of `count` entries for each of `likes`."""
        try:
            held = self._free.pop()
        except IndexError:
            held = {}
        arrays = {}
        for name, (shape, dtype) in likes.items():
            size = count * math.prod(shape) * dtype.itemsize
            if name not in held or len(held[name]) < size:
                held[name] = np.empty(size, np.uint8)
            arrays[name] = held[name][:size].view(dtype).reshape(count, *shape)
        yield arrays
        self._free.append(held)


class BufferedExecutor(SplitExecutor):
    def __init__(self, program: Program, sessions: Sessions, fed: Mapping[str, int | None], scratch: Scratch) -> None:
        super().__init__(program, sessions, fed)
        self._scratch = scratch
        self.capacity = min(max(_CACHE_BYTES // program.plan.result_bytes, SUMS_SHARE), 3 * SUMS_SHARE)
        self.use_single_row_session = False
        self._likes: _Likes = {}

    def steps(
        self,
        shared: Mapping[str, Any],
        rows: Indices,
        parts: list[range],
        sums: Mapping[str, Array] | None,
        **how: bool,
    ) -> Iterator[Stepped]:
        feeds, most = {**shared, schema.ACTIVE: np.array(how["active"])}, len(rows) * max(map(len, parts))
        network = self._step_alone if how["alone"] else self._step
        if not self._likes:
            first = network.run(next(self._pieces(feeds, rows[:1], range(1)))[1])
            self._likes = {name: (values.shape[1:], values.dtype) for name, values in first.items()}
        with self._scratch.lent(most, self._likes) as buffers:
            for samples in parts:
                for at, piece in self._pieces(feeds, rows, samples):
                    network.run_into(piece, {name: values[at] for name, values in buffers.items()})
                drawn = {name: values[: len(rows) * len(samples)] for name, values in buffers.items()}
                sums = self._add(drawn, rows, samples, sums, how["alone"])
                yield self._stepped(drawn, rows, sums, how["keep"])

    def _pieces(self, feeds: dict[str, Any], rows: Indices, samples: range) -> Iterator[tuple[slice, dict[str, Any]]]:
        """What each run of the network is fed, and where its results go among the [samples * rows]."""
        plan, (ids, chosen, numbers) = self.program.plan, self._choices
        if plan.cached_pairs > 1:
            for some in split(samples, max(plan.cached_pairs // len(rows), 1)):
                start, stop = ((each - samples.start) * len(rows) for each in (some.start, some.stop))
                yield slice(start, stop), feeds | {chosen: rows, numbers: np.arange(some.start, some.stop)}
            return
        for at, row in enumerate(rows):
            alone = feeds | {ids: feeds[ids][row : row + 1], chosen: np.arange(1)}
            for name in plan.frontier:
                if held := plan.rows.get(name):
                    places = (*[slice(None)] * held.axis, slice(row * held.count, (row + 1) * held.count))
                    alone[name] = np.ascontiguousarray(feeds[name][places])
                elif name in plan.per_row:
                    alone[name] = self.sizes(name, 1)
            for place, sample in enumerate(samples):
                start = place * len(rows) + at
                yield slice(start, start + 1), alone | {numbers: np.array([sample])}

    def _load_step(self, alone: bool = False) -> Runner:
        """Only the network. One that takes a single pair needs no copy of the frontier."""
        program = self.program
        tape = flow.Tape(self._sessions.model.proto, [*program.plan.prefix, *program.plan.suffix], "step")
        program.write_samples(tape, *self._choices, tiled=program.plan.cached_pairs > 1)
        inputs = [value for value in self._step_inputs if value.name not in self._sums.values()]
        return self._sessions.get([*program.constants, *tape.nodes], inputs, list(program.plan.results.values()), alone)
