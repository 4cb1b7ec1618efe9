"""The stand-ins find what they claim to, and their versions of onnxruntime's kernels give the CPU's numbers."""

import ctypes
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import onnxruntime
import pytest

import onnxdrop
from tests.cuda.standin.card import CARDS, NO_CUDNN
from tests.mc.graphs import INDEPENDENT, MIXING, classifier, ints, model, normal

PAGE = ctypes.c_size_t(4096)
OUT_OF_MEMORY, CAPTURE_INVALIDATED = 2, 901


class Cuda:
    """Just enough of libcudart to misuse it."""

    def __init__(self, library):
        self.library = library
        self.stream = self.make("cudaStreamCreate")

    def make(self, function, *arguments):
        handle = ctypes.c_void_p()
        assert getattr(self.library, function)(ctypes.byref(handle), *arguments) == 0
        return handle

    def copy(self, to, source):
        return self.library.cudaMemcpyAsync(to, source, PAGE, 0, self.stream)

    def read(self, memory):
        host = ctypes.create_string_buffer(PAGE.value)
        self.copy(host, memory)
        return host.raw

    @contextmanager
    def capture(self, ends_with=0):
        graph = ctypes.c_void_p()
        assert self.library.cudaStreamBeginCapture(self.stream, 0) == 0
        yield graph
        assert self.library.cudaStreamEndCapture(self.stream, ctypes.byref(graph)) == ends_with

    def replay(self, graph):
        self.library.cudaGraphLaunch(self.make("cudaGraphInstantiate", graph, 0), self.stream)


@pytest.fixture
def cuda(card):
    return Cuda(card.library)


def in_a_child(code, **variables):
    start = "from tests.cuda.test_provider_standin import *\nfrom tests.cuda.standin.card import Card\n"
    command = [sys.executable, "-c", start + "card = Card(); cuda = Cuda(card.library)\n" + code]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_memory_is_counted_and_limited(card, cuda):
    before = card.used
    card.limit(before + PAGE.value)
    memory = cuda.make("cudaMalloc", PAGE)
    assert cuda.library.cudaMalloc(ctypes.byref(ctypes.c_void_p()), PAGE) == OUT_OF_MEMORY
    assert cuda.library.cudaGetLastError() == OUT_OF_MEMORY
    cuda.library.cudaFree(memory)
    assert (card.used, card.peak, card.count("out of memory")) == (before, before + PAGE.value, 1)
    card.clear()
    assert (card.peak, card.count("out of memory")) == (before, 0)


def test_fresh_memory_is_dirty(card, cuda):
    assert 0 not in cuda.read(cuda.make("cudaMalloc", PAGE))
    assert [card.count(name) for name in ("bytes up", "bytes down", "copies down")] == [0, PAGE.value, 1]


@pytest.mark.usefixtures("card")
def test_device_memory_is_closed_to_the_host():
    done = in_a_child("memory = cuda.make('cudaMalloc', PAGE); cuda.read(memory); ctypes.string_at(memory, 1)")
    assert done.returncode == -signal.SIGSEGV


def test_a_replay_on_freed_memory_is_a_fault(card, cuda):
    source, target = (cuda.make("cudaMalloc", PAGE) for _ in range(2))
    with cuda.capture() as graph:
        cuda.copy(target, source)
    cuda.replay(graph)
    assert (card.faults(), card.count("captures"), card.count("replays")) == ([], 1, 1)
    cuda.library.cudaFree(source)
    cuda.replay(graph)
    assert card.take_faults() == ["use after free in a copy"]


def test_running_past_an_allocation_is_a_fault(card, cuda):
    cuda.read(ctypes.c_void_p(cuda.make("cudaMalloc", PAGE).value + 1))
    assert card.take_faults() == ["access past the end of an allocation in a copy"]


def test_a_replay_that_reads_changed_host_memory_is_a_fault(card, cuda):
    host, memory = cuda.make("cudaMallocHost", PAGE), cuda.make("cudaMalloc", PAGE)
    ctypes.memset(host, 1, PAGE.value)
    with cuda.capture() as graph:
        cuda.copy(memory, host)
    assert card.count("bytes up") == 0
    cuda.replay(graph)
    assert (card.faults(), card.count("bytes up")) == ([], PAGE.value)
    ctypes.memset(host, 2, 1)
    cuda.replay(graph)
    assert card.take_faults() == ["a replay reads host memory that changed after the capture"]


def test_allocating_during_a_capture_is_a_fault(card, cuda):
    with cuda.capture(ends_with=CAPTURE_INVALIDATED):
        assert cuda.library.cudaMalloc(ctypes.byref(ctypes.c_void_p()), PAGE) != 0
    assert cuda.library.cudaGetLastError() == CAPTURE_INVALIDATED
    assert card.take_faults() == ["illegal call during capture: cudaMalloc"]


def test_captures_can_be_broken_and_restored(card, cuda):
    card.break_captures()
    with cuda.capture(ends_with=CAPTURE_INVALIDATED):
        pass
    assert cuda.library.cudaGetLastError() == CAPTURE_INVALIDATED
    card.restore()
    with cuda.capture():
        pass


@pytest.mark.usefixtures("card")
def test_work_on_another_cards_memory_or_stream_is_a_fault():
    code = """memory, blas = cuda.make("cudaMalloc", PAGE), cuda.make("cublasCreate_v2")
assert cuda.library.cudaSetDevice(1) == 0
for stream in (None, cuda.stream):
    cuda.library.cublasSetStream_v2(blas, stream)
    cuda.library.cublasScopy_v2(blas, 1, memory, 1, memory, 1)
    print(*card.take_faults())"""
    assert in_a_child(code, **{CARDS: "2"}).stdout.splitlines() == [
        "wrong device: cublasScopy_v2 runs on card 1 and touches memory of card 0",
        "wrong device: cublasScopy_v2 is put on a stream of card 0 while card 1 is current",
    ]


@pytest.mark.usefixtures("card")
@pytest.mark.parametrize("hidden", ["", "1"])
def test_cudnn_can_be_left_out(hidden):
    done = in_a_child("print('libcudnn' in open('/proc/self/maps').read())", **{NO_CUDNN: hidden})
    assert done.stdout.strip() == str(not hidden)


def test_onnxdrops_kernels_run_unless_they_are_corrupted(card):
    def dropped(provider):
        return sessions[provider].run(None, {"x": normal(3, 6), "onnxdrop.keys": ints(1, 2, 3, 0)[None]})[0]

    live = onnxdrop.enable(model("g (float[N,6] x) => (float[N,6] y) { y = Dropout(x) }"), inputs=["keys"])
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(onnxdrop.get_library_path("cuda"))
    sessions = {
        name: onnxruntime.InferenceSession(live.model.SerializeToString(), options, [f"{name}ExecutionProvider"])
        for name in ("CPU", "CUDA")
    }
    card.corrupt_kernels()
    assert not np.array_equal(dropped("CUDA"), dropped("CPU"))
    card.restore()
    card.clear()
    np.testing.assert_array_equal(dropped("CUDA"), dropped("CPU"))
    assert card.count("onnxdrop kernels") > 0


def run_nodes(provider, nodes, shape, weights):
    """What `nodes` make of a random x, with no node left to another provider."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(provider == "CUDA")))
    source = model(f"g (float{list(shape)} x) => (y) {{ {nodes} }}", **weights).SerializeToString()
    session = onnxruntime.InferenceSession(source, options, [f"{provider}ExecutionProvider"], enable_fallback=False)
    return session.run(None, {"x": normal(*shape)})[0]


# Each case: nodes, the shape of x, and weights. The shapes choose between onnxruntime's kernels for one operator.
KERNELS = [
    *[(f"y = {name}(x)", (3, 5), {}) for name in ("Abs", "Ceil", "Erf", "Exp", "Floor", "Neg", "Reciprocal", "Round")],
    *[(f"y = {name}(x)", (3, 5), {}) for name in ("Log", "Sigmoid", "Softplus", "Sqrt", "Softmax", "LogSoftmax")],
    *[(f"y = {name}(x, w)", (3, 5), {"w": (5,)}) for name in ("Add", "Div", "Max", "Min", "Greater", "LessOrEqual")],
    *[("y = Sub(x, w)", (rows, 3, 4), {"w": w}) for rows in (1, 2) for w in [(), (3, 1), (5, 1, 1, 4)]],
    ("i = Cast<to=7>(x) m = Mul(i, w) y = Add(m, i)", (3, 5), {"w": np.int64(2**60 + 1)}),
    ("h = Cast<to=10>(x) y = Cast<to=11>(h)", (3, 5), {}),
    *[("m = Less(x, z) y = Where(m, x, w)", (3, 5), {"z": (5,), "w": w}) for w in [(), (3, 1)]],
    ("y = Clip(x, a, b)", (3, 5), {"a": np.float32(-0.5), "b": np.float32(0.7)}),
    *[("y = Expand(x, s)", shape, {"s": ints(2, 3, 5)}) for shape in [(1,), (5,), (3, 1)]],
    *[("y = Tile(x, r)", (3, 4), {"r": ints(*r)}) for r in [(3, 1), (1, 3), (2, 3)]],
    *[("y = Tile(x, r)", (600, 1000), {"r": ints(*r)}) for r in [(2, 1), (2, 2)]],
    ("y = Tile(x, r)", (2, 3, 4), {"r": ints(2, 2, 2)}),
    ("y = Gather<axis=1>(x, i)", (2, 5, 3), {"i": ints(4, -2, 0)}),
    *[
        ("y = Slice(x, a, b, c, d)", (4, 5, 6), {"a": ints(3), "b": ints(-9), "c": ints(axis), "d": ints(-2)})
        for axis in range(3)
    ],
    ("y = Slice(x, a, b)", (4, 5, 6), {"a": ints(1, 2), "b": ints(3, 5)}),
    ("y = Transpose(x)", (3, 5), {}),
    ("y = Transpose<perm=[0,2,1]>(x)", (2, 3, 5), {}),
    ("y = Transpose<perm=[0,2,1]>(x)", (2, 32, 64), {}),
    *[("y = Transpose<perm=[0,2,1,3]>(x)", (2, 3, 8, width), {}) for width in (5, 32)],
    ("y = Transpose<perm=[3,1,0,2]>(x)", (2, 3, 8, 32), {}),
    ("y = Transpose<perm=[4,2,0,3,1]>(x)", (2, 3, 4, 5, 6), {}),
    *[("y = Concat<axis=1>(x, w, x)", (2, 3, n), {"w": (2, rows, n)}) for n in (2, 300) for rows in (3, 4)],
    *[("a, y = Split<axis=1>(x, s)", (2, 6, 3), {"s": ints(*sizes)}) for sizes in [(3, 3), (2, 4)]],
    ("y = Pad(x, p, v)", (2, 3, 4), {"p": ints(1, 0, 2, 0, 1, -1), "v": np.float32(7)}),
    ("y = Pad(x, p)", (2, 3, 4, 5), {"p": ints(0, 0, 1, 2, 0, 0, 3, 0)}),
    *[(f"y = Trilu<upper={upper}>(x, k)", (2, 4, 5), {"k": np.int64(1)}) for upper in (0, 1)],
    ("y = CumSum<exclusive=1, reverse=1>(x, a)", (2, 4, 3), {"a": np.int64(1)}),
    *[
        (f"y = Reduce{name}(x, a)", (3, 4, 5), {"a": ints(axis)})
        for name in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2")
        for axis in range(3)
    ],
    *[
        (f"y = Conv<{attributes}>(x, w, b)", (2, 4, 7, 8), {"w": (6, channels, 3, 2), "b": (6,)})
        for attributes, channels in [("pads=[1,1,1,1], strides=[2,1]", 4), ("group=2, dilations=[1,2]", 2)]
    ],
    ("y = Conv(x, w)", (2, 3, 9), {"w": (4, 3, 2)}),
    ("y = ConvTranspose<strides=[2,2], pads=[1,0,1,0]>(x, w, b)", (2, 3, 4, 5), {"w": (3, 4, 3, 2), "b": (4,)}),
    *[
        (f"y = {name}Pool<kernel_shape=[3,2], strides=[2,2], pads=[1,1,1,1]{more}>(x)", (2, 3, 7, 8), {})
        for name, more in [("Max", ""), ("Average", ""), ("Average", ", count_include_pad=1")]
    ],
    ("y = GlobalAveragePool(x)", (2, 3, 4, 5), {}),
    ("y = ArgMax<axis=1>(x)", (3, 4, 5), {}),
    ("y = LayerNormalization(x, g, b)", (3, 8), {"g": (8,), "b": (8,)}),
    *[("y = Gemm<transB=1, beta=0.5>(x, w, b)", (3, 5), {"w": (4, 5), "b": b}) for b in [(1,), (4,), (3, 1)]],
    *[("y = MatMul(x, w)", (2, 3, 4, 5), {"w": w}) for w in [(2, 3, 5, 6), (2, 1, 5, 6)]],
    (
        "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, t, z)",
        (3, 5),
        {"s": np.float32(0.01), "t": (), "z": np.int8(3)},
    ),
]


@pytest.mark.parametrize(("nodes", "shape", "weights"), KERNELS, ids=[nodes for nodes, _, _ in KERNELS])
def test_an_emulated_kernel_gives_the_cpus_numbers(nodes, shape, weights, card):
    found, expected = (run_nodes(provider, nodes, shape, weights) for provider in ("CUDA", "CPU"))
    assert card.unemulated() == []
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)
    else:
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("nodes", "weights", "name"),
    [
        ("y = Selu(x)", {}, "_UnaryElementWise"),
        ("y = LRN<size=3>(x)", {}, "cudnnLRNCrossChannelForward"),
    ],
)
def test_what_is_not_emulated_runs_and_is_named(nodes, weights, name, card):
    found, expected = (run_nodes(provider, nodes, (2, 3, 8, 8), weights) for provider in ("CUDA", "CPU"))
    assert found.shape == expected.shape
    assert name in card.unemulated()


def test_kernels_can_be_skipped(card):
    card.compute(False)
    assert not np.array_equal(run_nodes("CUDA", "y = Neg(x)", (3, 5), {}), -normal(3, 5))


# The stand-ins do not compute these models' operators.
NOT_EMULATED = (
    "fused attention",
    "a gather by several indices",
    "a scatter within each row",
    "a one-hot mask",
    "a warp",
)
GRAPHS = {
    "classifier": (classifier(), (6,)),
    **{name: (source, (4, 6)) for name, (source, _) in INDEPENDENT.items() if name not in NOT_EMULATED},
    **{name: (source, (6,)) for name, (source, _) in MIXING.items()},
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", GRAPHS)
def test_the_small_models_are_emulated_in_full(name, card):
    source, row = GRAPHS[name]
    (found,), (expected,) = (
        onnxdrop.MonteCarlo(source, 3, seed=0, task="regression", device=device).run({"x": normal(5, *row)}).values()
        for device in ("cuda", "cpu")
    )
    assert card.unemulated() == []
    np.testing.assert_allclose(found.mean, expected.mean, rtol=1e-4, atol=1e-4)
