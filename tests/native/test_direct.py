"""The C interface against the NumPy reference: on each instruction set, and on the emulated GPU."""

import ctypes
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxdrop import get_library_path, schema
from onnxdrop.errors import InputError, SetupError
from onnxdrop.reference import dropout as reference
from onnxdrop.runtime.eager import Kernels, Queue, Windows, dropout_spec
from tests.native.backends import FLOATS, assert_same_bits, onnx_type
from tests.window_cases import assert_close, cases, make_case

WORK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
RUN_TEAM = ctypes.CFUNCTYPE(None, WORK, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)


@pytest.fixture(scope="session")
def direct(backend):
    if backend.device == "cuda":
        pytest.skip("these tensors are the host's; tests/real/test_torch_dropout.py calls the interface on a GPU")
    return Kernels(backend.library), Queue(on_gpu=not backend.on_host)


def run_dropout(kernels, queue, x, keys, ratio=0.3, active=True, variant="inverted", axes=(), gradient=False):
    y = np.empty_like(x)
    spec = dropout_spec(onnx_type(x.dtype), x.shape, len(keys), ratio, active, variant, axes, gradient)
    kernels.dropout(spec, x.ctypes.data, keys.ctypes.data, y.ctypes.data, queue)
    return y


def run_windows(kernels, queue, case):
    a, c, scale = case.a.astype(np.int64), case.c.astype(np.int64), np.array(case.scale, np.float32)
    x, dy, w, b = (np.array(each, order="C") for each in (case.x, case.dy, case.w, case.b))
    y, dx = np.empty_like(dy), np.empty_like(x)
    windows = Windows(onnx_type(w.dtype), len(x), *w.shape, dy.shape[1], x.shape[1], a.ctypes.data, c.ctypes.data)
    for kernel, tensors in (
        (kernels.window_sparse, (x, w, b, y)),
        (kernels.window_sparse_grad, (dy, w, dx)),
        (kernels.window_sparse_accumulate, (x, dy, scale, w, b)),
    ):
        kernel(windows, *(tensor.ctypes.data for tensor in tensors), queue)
    return [y, dx, w, b]


@given(
    st.lists(st.integers(0, 9), max_size=3),
    st.sampled_from(FLOATS),
    st.integers(1, 2),
    st.sampled_from([0.0, 0.25, 0.875]),
    st.sampled_from(schema.VARIANTS),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_dropout_gives_the_references_bits(direct, shape, dtype, parts, ratio, variant, switches):
    active, gradient, shares = switches
    x, axes = np.random.default_rng(0).normal(size=(4, *shape)).astype(dtype), (-1,) if shares and shape else ()
    keys = np.arange(4 * parts).reshape(parts, 4)
    function = reference.dropout_grad if gradient else reference.dropout
    expected = function(x, ratio, keys, active, variant=schema.VARIANTS.index(variant), shared_axes=axes)
    assert_same_bits(run_dropout(*direct, x, keys, ratio, active, variant, axes, gradient), expected)


@given(cases())
def test_windows_match_the_reference(direct, case):
    case.scale = np.array(-0.5, np.float32)
    assert_close(run_windows(*direct, case), case.expected())


def test_the_callers_threads_do_the_work():
    kernels, teams = Kernels(get_library_path("cpu")), []

    @RUN_TEAM
    def run_team(work, data, size, flags):
        teams.append((size, flags))
        threads = [threading.Thread(target=work, args=[data]) for _ in range(size)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    team = Queue(threads=3, run_team=ctypes.cast(run_team, ctypes.c_void_p))
    x, keys, case = np.ones(200_000, np.float32), np.ones((1, 4), np.int64), make_case(64, (600, 600), (200, 200))
    assert_same_bits(run_dropout(kernels, team, x, keys), reference.dropout(x, 0.3, keys, True))
    assert teams == [(3, 0)]
    for threaded, alone in zip(run_windows(kernels, team, case), run_windows(kernels, Queue(), case), strict=True):
        assert_same_bits(threaded, alone)
    assert len(teams) > 3


def test_bad_arguments_are_named(direct):
    x, keys = np.ones(4, np.float32), np.ones((1, 4), np.int64)
    for arguments, message in (
        ((x, keys, 1.0), "ratio must be at least 0 and below 1, but is 1"),
        ((x.astype(np.int32), keys), "no kernel for ONNX's element type 6"),
        ((x, keys.repeat(3, 0)), "cannot be split into 3 equal parts"),
        ((x, keys, 0.5, True, "alpha", (1,)), "shared_axes names axis 1"),
    ):
        with pytest.raises(InputError, match=f"^Dropout: .*{message}"):
            run_dropout(*direct, *arguments)
    kernels, queue = direct
    for sizes, message in (((0, 4, 4, 5, 1), "do not fit in W"), ((-1, 4, 4, 1, 1), "sizes must be at least 0")):
        with pytest.raises(InputError, match=message):
            kernels.window_sparse_grad(Windows(onnx_type(np.float32), *sizes), None, None, None, queue)


def test_a_window_outside_the_weights_is_an_error_or_on_a_gpu_nan(direct):
    case = make_case(2, (4, 4), (2, 2))
    case.a[1] = 3
    if direct[1].on_gpu:
        assert np.isnan(run_windows(*direct, case)[0]).tolist() == [[False] * 2, [True] * 2]
    else:
        with pytest.raises(InputError, match="input_start must be from 0 to 2, but is 3 in row 1"):
            run_windows(*direct, case)


def test_the_cpu_library_refuses_a_gpus_work():
    with pytest.raises(SetupError, match="no CUDA kernels"):
        run_dropout(Kernels(get_library_path("cpu")), Queue(on_gpu=True), np.ones(4), np.ones((1, 4), np.int64))
