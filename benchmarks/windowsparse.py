"""WindowSparse beside the other ways to multiply by windows of a matrix, with two threads for everyone.

    python -m benchmarks.windowsparse

Every runner reads the same float32 weights, and its result is checked against the reference before it is timed.
"""

import argparse
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx.parser
import onnxruntime
import torch
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

import onnxdrop
from benchmarks.timing import REST, print_table, race
from onnxdrop.reference import window

Array = NDArray[Any]
Runners = dict[str, Callable[[], Any]]

THREADS = 2
# (batch, side of the matrix, side of a window)
SHAPES = ((512, 4096, 32), (4096, 1024, 64), (512, 4096, 128), (256, 6144, 256), (128, 8192, 512))
OURS, LOOP, SPLIT_LOOP = "onnxdrop", "NumPy loop", "NumPy loop, split"
SCALE = np.array(-1e-3, np.float32)
MEMORY_SHAPE = (THREADS, 4096, 8192)
POOL = ThreadPoolExecutor(THREADS - 1)

HEADER = '<ir_version: 8, opset_import: ["" : 18, "ai.onnxdrop.sparse" : 1]>'
FORWARD = """forward (float[N, K] x, float[D, D] w, int64[N] a, int64[N] c, float[D] b) => (float[N, K] y) {{
    y = ai.onnxdrop.sparse.WindowSparse <output_window = {side}> (x, w, a, c, b)
}}"""
GRAD = """grad (float[N, K] dy, float[D, D] w, int64[N] a, int64[N] c) => (float[N, K] dx) {{
    dx = ai.onnxdrop.sparse.WindowSparseGrad <input_window = {side}> (dy, w, a, c)
}}"""
UPDATE = """update (float[D, D] w, float[D] b, float[N, K] x, float[N, K] dy, int64[N] a, int64[N] c, float scale)
    => (float[D, D] new_w, float[D] new_b) {
    new_w, new_b = ai.onnxdrop.sparse.WindowSparseAccumulate(w, b, x, dy, a, c, scale, dy)
}"""
# The matrix is cut into aligned blocks of K columns. Each row of a window lies in two of them, which Gather copies
# whole, and x is padded with zeros to match. Gathering single elements, or whole rows of the matrix, copies far more.
GATHER = """gather (float[N, K] x, float[M, K] blocks, int64[N] a, int64[N] c, float[D] b) => (float[N, K] y)
    <int64 side = {{{side}}}, int64 across = {{{across}}}, int64 last = {{{last}}}, int64 zero = {{0}},
     int64 one = {{1}}, int64[1] axis1 = {{1}}, int64[1] axis2 = {{2}}, int64[2] pair = {{0, 1}},
     int64[3] joined = {{0, 0, -1}}> {{
    steps = Range(zero, side, one)
    tops = Unsqueeze(c, axis1)
    rows = Add(tops, steps)
    lefts = Unsqueeze(a, axis1)
    containing = Div(lefts, side)
    first = Min(containing, last)
    offsets = Mul(rows, across)
    starts = Add(offsets, first)
    column = Unsqueeze(starts, axis2)
    indices = Add(column, pair)
    gathered = Gather(blocks, indices)
    weights = Reshape(gathered, joined)
    aligned = Mul(first, side)
    shift = Sub(lefts, aligned)
    places = Add(shift, steps)
    none = Sub(x, x)
    zeros = Concat <axis = 1> (none, none)
    padded = ScatterElements <axis = 1> (zeros, places, x)
    inputs = Unsqueeze(padded, axis2)
    products = MatMul(weights, inputs)
    sums = Squeeze(products, axis2)
    biases = Gather(b, rows)
    y = Add(sums, biases)
}}"""


@dataclass(frozen=True)
class Problem:
    x: Array
    dy: Array
    w: Array
    b: Array
    a: Array
    c: Array

    @classmethod
    def draw(cls, batch: int, size: int, side: int) -> "Problem":
        rng = np.random.default_rng(0)
        x, dy, w, b = (rng.random(shape, np.float32) - 0.5 for shape in [(batch, side)] * 2 + [(size, size), size])
        return cls(x, dy, w, b, *rng.integers(0, size - side + 1, (2, batch)))

    @property
    def side(self) -> int:
        return int(self.x.shape[1])

    def distinct_bytes(self) -> int:
        """The weights that at least one window holds: what any method has to read."""
        covered = np.zeros(self.w.shape, np.bool_)
        for a, c in zip(self.a, self.c, strict=True):
            covered[c : c + self.side, a : a + self.side] = True
        return int(np.count_nonzero(covered)) * self.w.itemsize


def load(graph: str) -> onnxdrop.InferenceSession:
    model = onnx.parser.parse_model(HEADER + graph)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    return onnxdrop.InferenceSession(model.SerializeToString(), options)


def runner(graph: str, tensors: Mapping[str, Array]) -> Callable[[], Array]:
    session = load(graph)
    feeds = {info.name: tensors[info.name] for info in session.get_inputs()}
    return lambda: session.run(None, feeds)[0]


def on_both_threads(work: Callable[[int], object]) -> None:
    other = POOL.submit(work, 1)
    work(0)
    other.result()


def numpy_loops(p: Problem, left: bool) -> Runners:
    """One product for each example, on views made beforehand. The BLAS keeps products this small on one thread."""
    result = np.empty_like(p.x)
    order = np.argsort(p.c)
    blocks = [p.w[p.c[n] : p.c[n] + p.side, p.a[n] : p.a[n] + p.side] for n in order]
    jobs = [(*((p.dy[n], w) if left else (w, p.x[n])), result[n]) for n, w in zip(order, blocks, strict=True)]
    halves = jobs[: len(jobs) // 2], jobs[len(jobs) // 2 :]
    biases = np.lib.stride_tricks.sliding_window_view(p.b, p.side)

    def loop(part: list[Any]) -> None:
        for job in part:
            np.matmul(*job)

    def finish(_: None) -> Array:
        return result if left else result + biases[p.c]

    return {
        LOOP: lambda: finish(loop(jobs)),
        SPLIT_LOOP: lambda: finish(on_both_threads(lambda half: loop(halves[half]))),
    }


def torch_gather(p: Problem, left: bool) -> Callable[[], Array]:
    """Gather and bmm in chunks that stay in cache, which is several times faster than all windows at once."""
    x, dy, w, b, a, c = map(torch.from_numpy, (p.x, p.dy, p.w, p.b, p.a, p.c))
    lines, steps = w.view(-1).unfold(0, p.side, 1), torch.arange(p.side)
    chunk = min(len(x), 2**20 // p.side**2)
    blocks, result = torch.empty(chunk, p.side, p.side), torch.empty(len(x), 1, p.side)

    def run() -> Array:
        rows = c[:, None] + steps
        offsets = rows * len(w) + a[:, None]
        for first in range(0, len(x), chunk):
            part = slice(first, first + chunk)
            torch.index_select(lines, 0, offsets[part].view(-1), out=blocks.view(-1, p.side))
            torch.bmm((dy if left else x)[part, None], blocks if left else blocks.mT, out=result[part])
        return (result[:, 0] if left else result[:, 0] + b[rows]).numpy()

    return run


def dense_layer(p: Problem) -> Callable[[], Array]:
    examples, steps = np.arange(len(p.x))[:, None], np.arange(p.side)
    wide = np.zeros((len(p.x), len(p.w)), np.float32)
    wide[examples, p.a[:, None] + steps] = p.x
    rows, product = p.c[:, None] + steps, np.empty_like(wide)
    return lambda: np.matmul(wide, p.w.T, out=product)[examples, rows] + p.b[rows]


def forward(p: Problem) -> tuple[Runners, Array]:
    graph, across = FORWARD.format(side=p.side), len(p.w) // p.side
    tensors = {**vars(p), "blocks": p.w.reshape(-1, p.side)}
    runners = {
        OURS: runner(graph, tensors),
        **numpy_loops(p, left=False),
        "PyTorch gather": torch_gather(p, left=False),
        "ONNX gather": runner(GATHER.format(side=p.side, across=across, last=across - 2), tensors),
        "dense": dense_layer(p),
    }
    return runners, window.window_sparse(p.x, p.w, p.a, p.c, p.b, output_window=p.side)


def grad(p: Problem) -> tuple[Runners, Array]:
    runners = {
        OURS: runner(GRAD.format(side=p.side), vars(p)),
        **numpy_loops(p, left=True),
        "PyTorch gather": torch_gather(p, left=True),
    }
    return runners, window.window_sparse_grad(p.dy, p.w, p.a, p.c, input_window=p.side)


def update(p: Problem) -> Runners:
    """Both work in place. The loop stays on one thread, as its windows overlap."""
    session = load(UPDATE)
    binding = session.io_binding()
    for name, value in {**vars(p), "scale": SCALE}.items():
        binding.bind_cpu_input(name, value)
    for name, value in (("new_w", p.w), ("new_b", p.b)):
        binding.bind_output(name, "cpu", 0, np.float32, value.shape, value.ctypes.data)
    order, outer = np.argsort(p.c), np.empty((p.side, p.side), np.float32)
    views = [(p.w[p.c[n] :, p.a[n] :][: p.side, : p.side], p.b[p.c[n] :][: p.side], n) for n in order]

    def loop() -> None:
        steps = SCALE * p.dy
        for w, b, n in views:
            w += np.dot(steps[n, :, None], p.x[n, None], out=outer)
            b += steps[n]

    w, b = p.w.copy(), p.b.copy()
    loop()
    expected = p.w.copy(), p.b.copy()
    p.w[...], p.b[...] = w, b
    session.run_with_iobinding(binding)
    if np.array_equal(p.w, w) or max(np.abs(p.w - expected[0]).max(), np.abs(p.b - expected[1]).max()) > 1e-4:
        raise RuntimeError("the update and the NumPy loop disagree")
    return {OURS: lambda: session.run_with_iobinding(binding), LOOP: loop}


def checked(runners: Runners, expected: Array) -> Runners:
    for name, run in runners.items():
        np.testing.assert_allclose(run(), expected, atol=1e-3, err_msg=name)
    return runners


def memory_readers(data: Array) -> Runners:
    """Two ways to stream all of `data`, which no cache holds."""
    matrix = data.reshape(-1, data.shape[-1])
    return {"product": lambda: matrix @ matrix[0], "maximum": lambda: on_both_threads(lambda half: data[half].max())}


PASSES: dict[str, Callable[[Problem], Runners]] = {
    "forward": lambda p: checked(*forward(p)),
    "gradient": lambda p: checked(*grad(p)),
    "update": update,
}


def measure(name: str, shape: tuple[int, int, int], data: Array) -> dict[str, str]:
    """Memory's speed is measured in the same race, since it changes with the load on the machine's other cores."""
    p, readers = Problem.draw(*shape), memory_readers(data)
    # A turn is long, since two threads that have just woken may share a core at first.
    seconds = race(PASSES[name](p) | readers, rounds=5, least=0.12, rest=REST)
    limit = data.nbytes / min(seconds.pop(reader) for reader in readers)
    best = min(value for runner, value in seconds.items() if runner != OURS)
    return {
        "batch, matrix, window": ", ".join(map(str, shape)),
        **{runner: f"{value * 1e3:.3g}" for runner, value in seconds.items()},
        "best peer / onnxdrop": f"{best / seconds[OURS]:.1f}",
        "distinct weights, GB/s": f"{p.distinct_bytes() / seconds[OURS] / 1e9:.0f}",
        "memory, GB/s": f"{limit / 1e9:.0f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", action="append", choices=PASSES, help="print only this table; may be repeated")
    tables = parser.parse_args().table or PASSES
    torch.set_num_threads(THREADS)
    threadpool_limits(THREADS)
    data = np.ones(MEMORY_SHAPE, np.float32)
    for name in tables:
        rows = [measure(name, shape, data) for shape in SHAPES]
        print(f"The {name}, in milliseconds:\n")
        print_table(list(rows[0]), (list(row.values()) for row in rows))


if __name__ == "__main__":
    main()
