"""The kernels give the reference's bits."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper

from onnxdrop import ops, schema
from onnxdrop.reference import dropout as reference
from tests.native.backends import BFLOAT16, FLOATS, assert_same_bits, make_model, run_session
from tests.native.dropout_cases import (
    check_against_reference,
    feeds_for,
    kept,
    random_keys,
    random_tensor,
    run_dropout,
)

WIDTHS = [*range(1, 19), *(edge + offset for edge in (24, 28, 32, 56, 64, 128, 256, 512) for offset in (-1, 0, 1))]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_widths_around_every_vector_size(backend, dtype):
    for width in WIDTHS:
        check_against_reference(backend, random_tensor((3, 7, width), dtype), 0.3, random_keys(3))


@pytest.mark.parametrize("active", [True, False])
@pytest.mark.parametrize("variant", schema.VARIANTS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_variants_on_special_values(backend, dtype, variant, active):
    x = random_tensor((5, 61))
    x[:, ::3] = np.resize([0, -0.0, np.inf, -np.inf, np.nan, 65504, 3e38, 1e-40, -6e-8, 1e-5, 6.2e-5], (5, 21))
    with np.errstate(over="ignore"):
        x = x.astype(dtype)
    for ratio in (0, 1e-6, 0.1, 0.5, np.nextafter(np.float32(1), np.float32(0))):
        check_against_reference(backend, x, ratio, random_keys(1), active, variant=variant)


@pytest.mark.parametrize("dtype", [np.dtype(np.float16), BFLOAT16], ids=str)
@pytest.mark.parametrize("ratio", [0.1, 0.25, 0.5])
def test_every_16_bit_value_rounds_as_numpy_does(backend, dtype, ratio):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    check_against_reference(backend, x, ratio, random_keys(1), False, variant="classic")
    check_against_reference(backend, x, ratio, random_keys(1))


@pytest.mark.parametrize(
    ("shape", "parts"),
    [((), 1), ((1,), 1), ((0,), 1), ((0,), 0), ((0, 5), 0), ((0, 5), 3), ((4, 0), 2), ((3, 0, 2), 1)],
)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_scalars_and_empty_tensors(backend, shape, parts, dtype):
    check_against_reference(backend, random_tensor(shape, dtype), 0.5, random_keys(parts))


@st.composite
def layouts(draw):
    shape = draw(st.lists(st.integers(1, 4), max_size=5))
    shape.append(draw(st.sampled_from([1, 2, 5, 8, 13, 16, 40, 70])))
    axis = draw(st.integers(-len(shape), len(shape) - 1))
    parts = draw(st.sampled_from([1, 2, 3, 17]))
    shape[axis] *= parts
    shared = draw(st.lists(st.integers(-len(shape), len(shape) - 1), max_size=4))
    shared = [index for index in shared if parts == 1 or (index - axis) % len(shape)]
    return shape, parts, {"batch_axis": axis, "shared_axes": shared, "site": draw(st.integers(-(2**63), 2**63 - 1))}


@settings(max_examples=150)
@given(layouts(), st.sampled_from(FLOATS), st.sampled_from(schema.VARIANTS), st.sampled_from([0.1, 0.5, 0.9]))
def test_any_layout(backend, layout, dtype, variant, ratio):
    shape, parts, where = layout
    check_against_reference(backend, random_tensor(shape, dtype), ratio, random_keys(parts), variant=variant, **where)


@pytest.mark.parametrize(
    ("shape", "parts", "where"),
    [
        ((150_001,), 1, {}),
        ((3, 50_021), 1, {}),
        ((3, 50_021), 3, {}),
        ((2, 37, 2051), 2, {}),
        ((4, 700, 7, 7), 4, {}),
        ((30, 12, 16, 16), 30, {}),
        ((1100, 128), 1100, {}),
        ((20_011, 5), 20_011, {}),
        ((70_001, 1), 1, {}),
        ((700, 3, 2, 9), 700, {}),
        ((300, 5, 64), 5, {"batch_axis": 1}),
        ((37, 30, 131), 30, {"batch_axis": 1}),
        ((9001, 12), 4, {"batch_axis": 1}),
        ((37, 30, 131), 30, {"batch_axis": 1, "shared_axes": [0]}),
        ((6, 500, 7, 7), 3, {"shared_axes": [2, 3]}),
        ((5, 3, 101, 103), 5, {"shared_axes": [1, 2, 3]}),
        ((150_001,), 1, {"shared_axes": [0]}),
    ],
    ids=str,
)
def test_large_tensors_with_any_thread_count(backend, shape, parts, where):
    for threads in (1, 3):
        check_against_reference(backend, random_tensor(shape), 0.4, random_keys(parts), threads=threads, **where)


@pytest.mark.parametrize("variant", schema.VARIANTS)
def test_large_tensors_when_inactive(backend, variant):
    check_against_reference(backend, random_tensor((3, 50_021)), 0.4, random_keys(3), False, 3, variant)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_data_aligned_to_one_element_only(backend, dtype):
    for offset in (1, 2, 3):
        check_against_reference(backend, random_tensor(1000, dtype)[offset:], 0.5, random_keys(1))


def test_a_draw_equal_to_the_threshold_is_kept(backend):
    first_draws = [43603, 32404, 33413, 34511, 31748, 27271, 47680, 45865]
    for index, draw in enumerate(first_draws):
        assert kept(backend, (8,), draw / 65536, [[0, 0, 0, 0]])[index]
        assert not kept(backend, (8,), (draw + 1) / 65536, [[0, 0, 0, 0]])[index]


def test_apply_ignores_padding_and_when_inactive_the_mask(backend):
    x = random_tensor((2, 11))
    mask = np.array([[0b01010101, 0b11111010], [0b00001111, 0b11111001]], np.uint8)
    node = ops.dropout_apply("x", "ratio", "mask", "active", "y")
    factors = [[2, 0, 2, 0, 2, 0, 2, 0, 0, 2, 0], [2, 2, 2, 2, 0, 0, 0, 0, 2, 0, 0]]
    for active, expected in ((True, x * np.float32(factors)), (False, x)):
        feeds = {"x": x, "ratio": np.array(0.5, np.float32), "mask": mask, "active": np.array(active)}
        assert_same_bits(backend.run([node], feeds, {"y": x.dtype})[0], expected)


@pytest.mark.parametrize("active", [True, False])
@pytest.mark.parametrize("shape", [(6, 7), (6, 13_001)])
def test_in_place_between_other_nodes(backend, shape, active):
    x, keys = random_tensor(shape), random_keys(6)
    nodes = [
        helper.make_node("Neg", ["x"], ["a"]),
        ops.dropout("a", "ratio", "keys", "active", "b", site=1),
        ops.dropout_mask("x", "ratio", "keys", "active", "mask", site=2),
        ops.dropout_apply("b", "ratio", "mask", "active", "c"),
        # c is read again below, so this one may not overwrite it.
        ops.dropout_grad("c", "ratio", "keys", "active", "d", site=3),
        helper.make_node("Sub", ["d", "c"], ["y"]),
    ]
    feeds = feeds_for(x, 0.2, keys, active)
    shapes = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in "abcd"]
    model = make_model(nodes, {name: value.dtype for name, value in feeds.items()}, {"y": x.dtype}, value_info=shapes)
    c = reference.dropout(reference.dropout(-x, 0.2, keys, active, site=1), 0.2, keys, active, site=2)
    expected = reference.dropout(c, 0.2, keys, active, site=3) - c
    assert_same_bits(run_session(backend.session(model, threads=2), feeds)[0], expected)


def test_a_row_keeps_its_mask_in_any_batch_and_with_any_padding(backend):
    keys = random_keys(5)
    attention = kept(backend, (5, 3, 20, 20), 0.5, keys)
    np.testing.assert_array_equal(kept(backend, (2, 3, 9, 9), 0.5, keys[[4, 1]]), attention[[4, 1], :, :9, :9])
    sequence_first = kept(backend, (20, 5, 12), 0.5, keys, batch_axis=1)
    np.testing.assert_array_equal(kept(backend, (7, 1, 12), 0.5, keys[3:4], batch_axis=1), sequence_first[:7, 3:4])


def test_omitted_attributes_have_their_defaults(backend):
    x, keys = random_tensor((4, 9)), random_keys(4)
    node = helper.make_node("Dropout", ["x", "ratio", "keys", "active"], ["y"], domain=schema.DOMAIN)
    (y,) = backend.run([node], feeds_for(x, 0.5, keys), {"y": x.dtype})
    assert_same_bits(y, run_dropout(backend, x, 0.5, keys))


def test_one_session_serves_several_threads_at_once(backend):
    x = random_tensor((8, 9000))
    inputs = {name: value.dtype for name, value in feeds_for(x, 0, [0]).items()}
    model = make_model([ops.dropout("x", "ratio", "keys", "active", "y")], inputs, {"y": x.dtype})
    session = backend.session(model, threads=2)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda seed: session.run(None, feeds_for(x, 0.5, random_keys(8, seed))), range(8)))
    for seed, (y,) in enumerate(results):
        assert_same_bits(y, reference.dropout(x, 0.5, random_keys(8, seed), True))
