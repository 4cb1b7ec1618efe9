"""Running a program whose outputs or maps are large, on the CPU.

The network is fastest on a batch that stays in the cache, and the reducer on many samples at once, since each of its
runs goes through all the sums. So small runs write their samples side by side, and the reducer takes them together.

The runs of a convolutional net also go to a thread each. Its layers are short, so threads that shared them would often
wait for each other, and read maps from each other's caches.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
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
from onnxdrop.passes.precision.conv.kernels import CONVOLUTIONS
from onnxdrop.runtime.runner import Runner, cores
from onnxdrop.signature import Array

# Samples that fit the last cache cost no more to hold, so the reducer takes more of them at a time.
_CACHE_BYTES: Final = 24 << 20
# A large image's samples would take more than all its statistics.
_MOST_BUFFERED: Final = 128 << 20
# The sizes of a sample's largest map for which a thread takes whole runs. Smaller ones are better batched, and larger
# ones keep all threads busy in each layer, and would take much memory.
_MAP_BYTES: Final = range(1 << 17, 1 << 25)
# The shape and type of one sample of one row, by result, as a real run shows them.
_Likes = dict[str, tuple[tuple[int, ...], np.dtype[Any]]]
# Where a run's results go among the [samples * rows], and what the network is fed.
_Piece = tuple[slice, dict[str, Any]]


def is_buffered(program: Program, threads: int | None) -> bool:
    plan = program.plan
    rows_first = all(output.place.axis == 0 for output in program.outputs.values())
    if plan.kind != FOLDED or not program.outputs or not rows_first:
        return False
    return plan.cached_pairs < SUMS_SHARE * plan.result_bytes // plan.row_bytes or _lanes(program, threads) > 1


def _lanes(program: Program, threads: int | None) -> int:
    """How many runs of the network go on at once. A single layer is faster with all the threads."""
    plan, settings, count = program.plan, program.settings, threads or cores()
    layers = sum(flow.is_standard(node, *CONVOLUTIONS) and node.output[0] in plan.sampled for node in plan.suffix)
    keeps_busy = settings.samples >= 2 * count and not settings.is_adaptive
    return count if layers > 1 and keeps_busy and plan.row_bytes in _MAP_BYTES else 1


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
        self._lanes = _lanes(program, sessions.threads)
        self._pairs = program.plan.cached_pairs
        if self._lanes > 1:
            # With several runs for each lane, none waits long for the last.
            self._pairs = max(min(self._pairs, program.settings.samples // (4 * self._lanes)), 1)
        super().__init__(program, sessions, fed)
        self._scratch = scratch
        self.capacity = min(max(_CACHE_BYTES // program.plan.result_bytes, SUMS_SHARE), 3 * SUMS_SHARE)
        self.capacity = min(self.capacity, max(_MOST_BUFFERED // program.plan.result_bytes, self._lanes))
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
                self._run(network, list(self._pieces(feeds, rows, samples)), buffers, how["alone"])
                drawn = {name: values[: len(rows) * len(samples)] for name, values in buffers.items()}
                sums = self._add(drawn, rows, samples, sums, how["alone"])
                yield self._stepped(drawn, rows, sums, how["keep"])

    def _run(self, network: Runner, pieces: list[_Piece], buffers: dict[str, Array], alone: bool) -> None:
        def run(piece: _Piece) -> None:
            network.run_into(piece[1], {name: values[piece[0]] for name, values in buffers.items()})

        if alone or self._lanes == 1:
            for piece in pieces:
                run(piece)
            return
        with ThreadPoolExecutor(self._lanes) as pool:
            list(pool.map(run, pieces))

    def _pieces(self, feeds: dict[str, Any], rows: Indices, samples: range) -> Iterator[_Piece]:
        plan, (ids, chosen, numbers) = self.program.plan, self._choices
        if self._pairs > 1:
            for some in split(samples, max(self._pairs // len(rows), 1)):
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
        program.write_samples(tape, *self._choices, tiled=self._pairs > 1)
        inputs = [value for value in self._step_inputs if value.name not in self._sums.values()]
        nodes, results = [*program.constants, *tape.nodes], list(program.plan.results.values())
        return self._sessions.get(nodes, inputs, results, alone or self._lanes > 1)
