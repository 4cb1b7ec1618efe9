"""The WindowSparse operators against the reference, on every backend."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

from onnxdrop import ops, schema
from tests.native.backends import assert_same_bits, make_model, run_session
from tests.window_cases import DTYPES, PATTERNS, assert_close, assert_equal, cases, make_case

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: dtype.__name__)


@settings(max_examples=30)
@given(case=cases(whole=True, least_window=0))
def test_sums_of_integers_are_exact(backend, case):
    assert_equal(case.run(backend), case.expected())


@settings(max_examples=20)
@given(case=cases(), bias=st.booleans(), output_start=st.booleans())
def test_results_are_close_with_and_without_the_optional_inputs(backend, case, bias, output_start):
    meant = dataclasses.replace(case, b=case.b * bias, c=case.c * output_start)
    assert_close(case.run(backend, bias=bias, output_start=output_start), meant.expected())


@each_dtype
@pytest.mark.parametrize(
    ("batch", "matrix", "window", "pattern"),
    [
        pytest.param(150, (40, 50), (9, 35), "scattered", id="crowded band"),
        pytest.param(110, (150, 40), (70, 19), "mixed", id="products among lone examples"),
        pytest.param(101, (10, 40), (10, 33), "same", id="dense layer"),
        pytest.param(20, (530, 300), (21, 17), "scattered", id="mostly unused matrix"),
        pytest.param(60, (75, 400), (29, 131), "mixed", id="wide products among lone examples"),
        pytest.param(1, (520, 290), (513, 270), "edges", id="one large window"),
    ],
)
def test_each_way_of_sharing_out_the_work(backend, dtype, batch, matrix, window, pattern):
    case = make_case(batch, matrix, window, dtype, pattern, whole=True)
    assert_equal(case.run(backend, threads=2), case.expected())


@each_dtype
def test_every_size_around_the_vector_widths(backend, dtype):
    for size in (*range(1, 10), 15, 16, 17, 31, 33):
        case = make_case(9, (size + 9, 36), (size, 34 - size), dtype, "mixed", seed=size, whole=True)
        assert_equal(case.run(backend), case.expected())


@settings(max_examples=25)
@given(st.integers(90, 165), st.integers(1, 20), st.sampled_from(DTYPES), st.sampled_from(PATTERNS))
def test_wide_windows_of_any_size(backend, width, height, dtype, pattern):
    """From a width of 96, AVX-512 has a forward pass of its own."""
    case = make_case(9, (height + 11, width + 40), (height, width), dtype, pattern, seed=width, whole=True)
    assert_equal(case.run(backend), case.expected())


@each_dtype
@pytest.mark.parametrize("width", [1, 7, 16, 17, 33, 48])
def test_small_windows_far_apart_give_the_bits_of_a_crowd(backend, dtype, width):
    """Three of them are taken one by one, and sixty in bands."""
    case = make_case(60, (40, 3 * width + 5), (9, width), dtype, "mixed", seed=width)
    few = case.take([0, 31, 59])
    results = few.run(backend)
    assert_close(results, few.expected())
    assert_same_bits(results[1], case.run(backend)[1][[0, 31, 59]])


def test_each_vector_instruction_set_gets_the_vector_kernels(backend):
    """They fuse a product with its sum, which keeps a bit that the portable kernels round away."""
    if backend.name not in ("portable", "avx2", "avx512"):
        pytest.skip("the instruction set is not forced")
    case = make_case(1, (2, 1), (2, 1))
    case.w, case.dy = np.float32([[-1], [1 + 2**-12]]), np.float32([[1 + 2**-11, 1 + 2**-12]])
    assert case.run(backend)[1].item() == (0 if backend.name == "portable" else 2**-24)


@each_dtype
def test_the_thread_count_changes_no_bit(backend, dtype):
    if not backend.on_host:
        pytest.skip("the runtime's threads run no device kernel")
    case = make_case(400, (600, 120), (70, 50), dtype, "mixed")
    alone = case.run(backend)
    for threads in (2, 5):
        for result, expected in zip(case.run(backend, threads=threads), alone, strict=True):
            assert_same_bits(result, expected)


@each_dtype
@pytest.mark.parametrize("width", [43, 107])
def test_a_row_does_not_depend_on_the_rest_of_the_batch(backend, dtype, width):
    case = make_case(30, (90, width + 17), (21, width), dtype, "mixed")
    y, dx, *_ = case.run(backend)
    for rows in ([0], [3], [29, 7, 8]):
        alone = case.take(rows).run(backend)
        assert_same_bits(alone[0], y[rows])
        assert_same_bits(alone[1], dx[rows])


@each_dtype
@pytest.mark.parametrize(
    ("rows", "width"),
    [*((75, width) for width in (3, 4, 8, 9, 11, 12, 13, 15, 16, 95, 128, 129)), (129, 43), (577, 21)],
)
def test_a_crowded_band_gives_the_bits_of_lone_examples(backend, dtype, rows, width):
    """The vector kernels transpose such a band. The NaNs are in the copy, and must stay out of other windows."""
    case = make_case(300, (rows, width + 6), (27, width), dtype, seed=width)
    case.w[0] = case.w[:, -1] = np.nan
    y = case.run(backend)[0]
    assert_close([y], case.expected())
    assert_same_bits(case.take(slice(0, 3)).run(backend)[0], y[:3])


@each_dtype
@pytest.mark.parametrize("pattern", ["scattered", "few"])
def test_weights_outside_the_windows_play_no_part(backend, dtype, pattern):
    case = make_case(14, (70, 80), (11, 13), dtype, pattern, whole=True)
    case.w[~case.covered()] = np.nan
    case.w[case.c[0], case.a[0] + 12] = np.inf
    case.x[case.x == 0] = case.dy[case.dy == 0] = 1
    results = case.run(backend)
    assert not np.isnan(results[0]).any()
    assert_equal(results, case.expected())


@pytest.mark.parametrize("pattern", ["same", "scattered"])
def test_float16_sums_in_float32(backend, pattern):
    """Above 2048, adding 1 to a float16 changes nothing."""
    case = make_case(40, (70, 70), (66, 66), np.float16, pattern)
    case.x[:] = case.dy[:] = case.w[:] = case.scale[...] = 1
    case.x[0, 0] = case.dy[1, 0] = 2048
    assert_equal(case.run(backend), case.expected())
    case.w[:] = case.b[:] = 2048
    case.x[:] = case.dy[:] = 0.25
    assert_equal(case.run(backend), case.expected())


def test_a_float64_scale_keeps_its_precision(backend):
    case = make_case(3, (8, 8), (4, 4), np.float64)
    case.scale[...] = 0.1
    assert_close(case.run(backend), case.expected())


def update_in_place(backend, case, nodes):
    """Run `nodes` with new_w and new_b bound to the case's own w and b, and return dx."""
    outputs = dict.fromkeys(["new_w", "new_b", "dx"], case.w.dtype)
    session = backend.session(make_model(nodes, {name: v.dtype for name, v in vars(case).items()}, outputs), threads=2)
    binding = session.io_binding()
    for name, value in vars(case).items():
        binding.bind_cpu_input(name, value)
    for name, value in (("new_w", case.w), ("new_b", case.b)):
        binding.bind_output(name, "cpu", 0, value.dtype, value.shape, value.ctypes.data)
    binding.bind_output("dx")
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()[2]


@each_dtype
@pytest.mark.parametrize("order", [1, -1])
def test_an_update_in_place_waits_for_the_gradient_in_either_node_order(backend, dtype, order):
    case = make_case(20, (50, 40), (12, 9), dtype, "mixed", whole=True)
    expected = case.expected()
    dx = update_in_place(backend, case, case.nodes()[1:][::order])
    assert_equal([dx, case.w, case.b], expected[1:])


@each_dtype
@pytest.mark.parametrize("pattern", PATTERNS)
def test_an_update_in_place_leaves_every_other_bit_alone(backend, dtype, pattern):
    """Arithmetic, even adding 0, would make a signalling NaN quiet."""
    case = make_case(12, (80, 70), (5, 11), dtype, pattern)
    outside = ~case.covered()
    bits = f"u{case.w.itemsize}"
    signalling = np.array(np.inf, dtype).view(bits) + 1
    case.w.view(bits)[outside] = case.b.view(bits)[outside.all(axis=1)] = signalling
    update_in_place(backend, case, case.nodes()[1:])
    np.testing.assert_array_equal(case.w.view(bits) == signalling, outside)
    np.testing.assert_array_equal(case.b.view(bits) == signalling, outside.all(axis=1))


def test_an_unbound_update_leaves_its_inputs_alone(backend):
    case = make_case(5, (20, 20), (6, 6))
    w, b = case.w.copy(), case.b.copy()
    case.run(backend)
    assert_equal([case.w, case.b], [w, b])


def test_updates_chain_through_intermediate_tensors(backend):
    """With shapes declared, the runtime may hand the first update's output to the second as its own."""
    case = make_case(5, (20, 30), (6, 7), whole=True)
    model = make_model([], {name: v.dtype for name, v in vars(case).items()}, {"w3": np.float32})
    for step, (w, b) in enumerate([("w", "b"), ("w1", "b1"), ("w2", "b2")], 1):
        names = {"bias": b, "new_bias": f"b{step}", "output_start": "c", "after": "a"}
        ops.window_sparse_accumulate(w, "x", "dy", "a", "scale", f"w{step}", shape=(20, 30), **names).add_to(model)
    (w3,) = run_session(backend.session(model), vars(case))
    np.testing.assert_array_equal(w3, dataclasses.replace(case, scale=case.scale * 3).expected()[2])


def test_layers_chain(backend):
    first, second = make_case(6, (30, 20), (9, 5), whole=True), make_case(6, (4, 30), (4, 9), whole=True)
    nodes = [
        *ops.window_sparse("x", "w", "a", "hidden", output_window=9, output_start="c", bias="b").nodes,
        *ops.window_sparse("hidden", "w2", "c", "y", output_window=4).nodes,
    ]
    (y,) = backend.run(nodes, {**vars(first), "w2": second.w}, {"y": np.float32})
    wide = np.zeros((6, 30), np.float32)
    np.put_along_axis(wide, first.c[:, None] + np.arange(9), first.expected()[0], axis=1)
    np.testing.assert_array_equal(y, wide @ second.w.T)


@pytest.mark.parametrize("start_type", [np.int64, np.int32])
@pytest.mark.parametrize(("field", "name", "highest"), [("a", "input_start", 31), ("c", "output_start", 8)])
def test_a_start_out_of_range(backend, field, name, highest, start_type):
    limits = np.iinfo(start_type)
    wrapping = [2**32, 2**62] if start_type is np.int64 else []
    case = make_case(5, (20, 40), (12, 9), whole=True)
    expected = case.take([0, 1, 2, 4]).expected()
    starts = getattr(case, field).astype(start_type)
    setattr(case, field, starts)
    types = {name: value.dtype for name, value in vars(case).items()}
    forward, grad, update = case.nodes()
    update.input[7] = "dy"
    sessions = [
        backend.session(make_model([n], types, dict.fromkeys(n.output, np.float32))) for n in (forward, grad, update)
    ]
    for starts[3] in (-1, highest + 1, limits.min, limits.max, limits.max - 8, *wrapping):
        if backend.on_host:
            for session in sessions:
                with pytest.raises(Exception, match=f"{name} must be from 0 to {highest}, but is {starts[3]} in row 3"):
                    run_session(session, vars(case))
        else:
            y, dx, w, b = (result for session in sessions for result in run_session(session, vars(case)))
            assert np.isnan(y[3]).all()
            assert np.isnan(dx[3]).all()
            assert_equal([np.delete(y, 3, 0), np.delete(dx, 3, 0), w, b], expected)


@settings(max_examples=15)
@given(case=cases(whole=True, largest=20), data=st.data())
def test_a_device_kernel_survives_any_starts(backend, case, data):
    if backend.on_host:
        pytest.skip("the adapter refuses them first")
    for starts in (case.a, case.c):
        limits = np.iinfo(starts.dtype)
        anything = st.integers(-3, 25) | st.integers(limits.min, limits.max)
        starts[:] = [data.draw(st.just(start) | anything) for start in starts]
    fits = (case.a >= 0) & (case.a <= case.w.shape[1] - case.x.shape[1])
    fits &= (case.c >= 0) & (case.c <= case.w.shape[0] - case.dy.shape[1])
    y, dx, w, b = case.run(backend)
    assert np.isnan(y[~fits]).all()
    assert np.isnan(dx[~fits]).all()
    assert_equal([y[fits], dx[fits], w, b], case.take(fits).expected())


def test_a_refused_update_changes_nothing(backend):
    if not backend.on_host:
        pytest.skip("a device skips the row instead")
    case = make_case(5, (20, 40), (12, 9))
    case.c[4] = 9
    w = case.w.copy()
    nodes = [helper.make_node("Identity", ["x"], ["dx"]), case.nodes()[2]]
    with pytest.raises(Exception, match="in row 4"):
        update_in_place(backend, case, nodes)
    np.testing.assert_array_equal(case.w, w)


@pytest.mark.parametrize(
    ("operators", "name", "shape", "message"),
    [
        ((0, 2), "x", (5,), r"X must have the shape \[batch, input window\], but has \[5\]"),
        ((1, 2), "dy", (5, 12, 1), r"dY must have the shape \[batch, output window\]"),
        ((0, 1, 2), "w", (800,), r"W must have the shape \[output size, input size\], but has \[800\]"),
        ((0, 1, 2), "w", (20, 8), r"input window of 9 do not fit in W, which has the shape \[20, 8\]"),
        ((0, 1, 2), "w", (11, 40), r"an output window of 12 and .* \[11, 40\]"),
        ((0, 2), "b", (12,), r"B must have the shape \[20\], one value for each row of W, but has \[12\]"),
        ((0, 1, 2), "a", (4,), r"input_start must have the shape \[5\], one value for each example, but has \[4\]"),
        ((0, 1, 2), "c", (5, 1), r"output_start must have the shape \[5\], .* but has \[5, 1\]"),
        ((2,), "dy", (6, 12), r"X and dY must have one row for each example, .* \[5, 9\] and \[6, 12\]"),
        ((2,), "scale", (2,), r"scale must be a scalar, but has the shape \[2\]"),
    ],
)
def test_mismatched_shapes_are_named(backend, operators, name, shape, message):
    case = make_case(5, (20, 40), (12, 9))
    nodes = case.nodes()
    nodes[2].input[7] = "a"
    feeds = {**vars(case), name: np.zeros(shape, getattr(case, name).dtype)}
    for index in operators:
        with pytest.raises(Exception, match=message):
            backend.run([nodes[index]], feeds, dict.fromkeys(nodes[index].output, np.float32))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [({}, "is missing"), ({"output_window": -1}, "at least 0, but is -1"), ({"output_window": 1.5}, "an integer")],
)
def test_a_bad_window_attribute_is_named(backend, attributes, message):
    node = helper.make_node(schema.WINDOW_SPARSE, list("xwacb"), ["y"], domain=schema.SPARSE_DOMAIN, **attributes)
    with pytest.raises(Exception, match=f"output_window.*{message}"):
        backend.run([node], vars(make_case(1, (2, 2), (1, 1))), {"y": np.float32})
