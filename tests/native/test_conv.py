"""The layers whose channels come last agree with their definitions, and give the same bits on every processor."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import helper

from onnxdrop import schema
from onnxdrop.passes.precision.conv.kernels import Kernel
from onnxdrop.reference import conv
from tests.native.backends import Backend, assert_same_bits, library_for

DEFINITIONS = {
    schema.CONVOLVE: conv.convolve,
    schema.CONVOLVE_LEVELS: conv.convolve_levels,
    schema.CONVOLVE_CHANNELS: conv.convolve_channels,
    schema.POOL_MAXIMUM: conv.pool_maximum,
}


def runner(backend):
    def run(op_type, arrays, threads=2, **attributes):
        feeds = {f"input{place}": np.ascontiguousarray(each) for place, each in enumerate(arrays)}
        node = helper.make_node(op_type, list(feeds), ["y"], domain=schema.MC_DOMAIN, **attributes)
        return backend.run([node], feeds, {"y": np.float32}, threads)[0]

    return run


@pytest.fixture
def native(backend):
    if not backend.on_host:
        pytest.skip("these layers run on the CPU only")
    return runner(backend)


@pytest.fixture(scope="module")
def every_processor(tmp_path_factory):
    kinds = [("portable", "0"), *((name, vnni) for name in ("avx2", "avx512") for vnni in "01")]
    found = [library_for(name, tmp_path_factory.mktemp(name), ONNXDROP_VNNI=vnni) for name, vnni in kinds]
    return [runner(Backend("", "cpu", library)) for library in found if library]


def inputs_of(op_type, kernel, x, rng=None):
    """The operator's inputs and window. Without `rng`, it adds nothing to the convolution."""
    columns, further = len(kernel.bias), []
    table = np.float32([[1], [0], [-np.inf], [np.inf], [0], [0], [1], [0], [0]]).repeat(columns, 1)
    if rng:
        table = np.float32(rng.normal(size=table.shape) + np.c_[[0, 0, -2, 2, 0, 0, 0, 0, 0]])
    if op_type == schema.CONVOLVE_LEVELS:
        levels, steps, input_scales = kernel.rounded()
        kernel = replace(kernel, values=levels)
        table[conv.Row.SCALE] *= steps
        further = [input_scales, kernel.column_sums()]
    panels, window = kernel.as_panels()
    zeros = np.zeros((1,) * (x.ndim - 1) + (columns,), np.float32)
    return [table, zeros, zeros + 1, *[panels] * (op_type != schema.POOL_MAXIMUM), *further, x], window


def layer(op_type, seed):
    """A seeded layer of any form, with its input in one or more parts."""
    rng, mixes = np.random.default_rng(seed), op_type in (schema.CONVOLVE, schema.CONVOLVE_LEVELS)
    rank, groups = int(rng.integers(1, 4)), int(rng.choice([1, 1, 2, 6] if mixes else [1, 7, 16, 37, 80]))
    inputs, outputs = rng.choice([4, 8, 20] if groups > 1 else [1, 3, 16, 37]), rng.choice([2, 16, 33, 70])
    sizes, strides, dilations = rng.integers(1, 4, (3, rank)).tolist()
    values = np.float32(rng.normal(size=(groups, *((outputs, inputs) if mixes else (1, 1)), *sizes)))
    is_transposed = mixes and rng.random() < 0.3
    window = {
        "kernel": sizes,
        "strides": strides,
        "dilations": dilations,
        "pads": rng.integers(0, 2, 2 * rank).tolist(),
    }
    window["padding"] = 0 if is_transposed else int(rng.integers(4))
    if op_type == schema.POOL_MAXIMUM:
        window |= {"pads": [min(size - 1, 1) for size in sizes] * 2, "dilations": [1] * rank}
    bias = np.zeros(groups * values.shape[1], np.float32)
    kernel = Kernel(
        values / np.float32(np.sqrt(values[0, 0].size)), bias, window, [0] * rank if is_transposed else None
    )
    pixels = rng.integers(7, (400, 24, 9)[rank - 1], rank)
    x = np.float32(rng.normal(size=(rng.integers(1, 4), *pixels, groups * values.shape[2])))
    # Dropped channels, which the kernels skip.
    x *= rng.random((len(x), *[1] * rank, x.shape[-1])) < 0.8
    arrays, attributes = inputs_of(op_type, kernel, x, rng)
    shape = DEFINITIONS[op_type](*arrays, **attributes).shape
    for place in (1, 2):
        arrays[place] = np.float32(
            rng.normal(size=[*(size if rng.random() < 0.6 else 1 for size in shape[:-1]), shape[-1]])
        )
    arrays[-1:] = np.split(x, np.sort(rng.integers(0, x.shape[-1], rng.integers(3))), -1)
    return arrays, attributes | {"activation": int(rng.integers(4))}


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("op_type", DEFINITIONS)
def test_a_layer_agrees_with_its_definition(native, op_type, seed):
    arrays, attributes = layer(op_type, seed)
    expected = DEFINITIONS[op_type](*arrays, **attributes)
    np.testing.assert_allclose(native(op_type, arrays, **attributes), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(12, 20))
@pytest.mark.parametrize("op_type", DEFINITIONS)
def test_the_bits_depend_on_no_processor_and_no_other_sample(every_processor, op_type, seed):
    arrays, attributes = layer(op_type, seed)
    expected = every_processor[0](op_type, arrays, 1, **attributes)
    for run in every_processor[1:]:
        assert_same_bits(run(op_type, arrays, **attributes) + 0, expected + 0)
    first = {schema.POOL_MAXIMUM: 3, schema.CONVOLVE_LEVELS: 6}.get(op_type, 4)
    alone = [each[-1:] if place in (1, 2) or place >= first else each for place, each in enumerate(arrays)]
    assert_same_bits(every_processor[-1](op_type, alone, **attributes) + 0, expected[-1:] + 0)


def plain(values, **window):
    sizes = list(values.shape[3:])
    return Kernel(np.float32(values), np.zeros(values.shape[1], np.float32), {"kernel": sizes} | window, None)


def test_the_largest_levels_and_weights_do_not_saturate(every_processor):
    signs = np.where(np.arange(32) % 2, 1, -1).reshape(1, 32, 1, 1) * np.ones((1, 32, 64, 1))
    arrays, window = inputs_of(schema.CONVOLVE_LEVELS, plain(signs), np.ones((1, 9, 64), np.float32))
    for run in every_processor:
        found = run(schema.CONVOLVE_LEVELS, arrays, **window)
        np.testing.assert_allclose(found[0], np.tile([-64, 64], (9, 16)), rtol=0.01)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_sample_that_is_not_finite_gives_nan_and_touches_no_other(native, value):
    x = np.float32(np.random.default_rng(0).normal(size=(3, 5, 20)))
    x[1, 3, 17], x[2] = value, 0
    arrays, window = inputs_of(schema.CONVOLVE_LEVELS, plain(np.ones((1, 4, 20, 1))), x)
    arrays[0][conv.Row.LOW] = 0
    found = native(schema.CONVOLVE_LEVELS, arrays, **window)
    assert np.isnan(found).all((1, 2)).tolist() == np.isnan(found).any((1, 2)).tolist() == [False, True, False]
    assert not found[2].any()


def test_a_wide_dilation_and_many_pieces(native):
    rng = np.random.default_rng(0)
    kernel = plain(rng.normal(size=(1, 80, 200, 3, 3)) / 40, dilations=[36, 12], pads=[36, 12] * 2)
    arrays, window = inputs_of(schema.CONVOLVE, kernel, np.float32(rng.normal(size=(1, 40, 21, 200))))
    expected = conv.convolve(*arrays, **window)
    np.testing.assert_allclose(native(schema.CONVOLVE, arrays, **window), expected, atol=1e-4)


def test_a_small_result_is_broadcast_to_its_addend(native):
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(1, 3, 5, 8)))
    arrays, window = inputs_of(schema.CONVOLVE, plain(rng.normal(size=(1, 20, 8, 3, 3))), x)
    arrays[1] = np.float32(rng.normal(size=(2, 300, 3, 20)))
    np.testing.assert_allclose(native(schema.CONVOLVE, arrays, **window), conv.convolve(*arrays, **window), atol=1e-4)


def test_no_samples(native):
    arrays, window = inputs_of(schema.CONVOLVE_LEVELS, plain(np.ones((1, 4, 8, 3))), np.ones((0, 5, 8), np.float32))
    assert native(schema.CONVOLVE_LEVELS, arrays, **window).shape == (0, 3, 4)


@pytest.mark.parametrize(
    ("place", "shape", "attributes", "message"),
    [
        (0, (7, 4), {}, "table must have 9 rows"),
        (1, (1, 2, 4), {}, "addend has the shape"),
        (2, (1, 1, 1), {}, "factors has the shape"),
        (3, (1, 1, 1, 3, 8, 15), {}, "panels must have the shape"),
        (4, (1, 5, 9), {}, "panels must have the shape"),
        (4, (1, 2, 8), {}, "too small for a window of 3"),
        (4, (1, 5, 5, 8), {}, "X must have 3 axes"),
        (5, (1, 6, 8), {}, "cannot be joined"),
        (4, (1, 5, 8), {"groups": 3}, "do not suit 4 outputs in 3 groups"),
        (4, (1, 5, 8), {"strides": [0]}, "strides must hold 1 numbers from 1"),
        (4, (1, 5, 8), {"activation": 4}, "activation must be from 0 to 3"),
        (4, (1, 5, 8), {"kernel": [1] * 4}, "one to three sizes"),
    ],
)
def test_a_layer_that_does_not_fit_is_refused(native, place, shape, attributes, message):
    arrays, window = inputs_of(schema.CONVOLVE, plain(np.ones((1, 4, 8, 3))), np.ones((1, 5, 8), np.float32))
    arrays[place : place + 1] = [np.ones(shape, np.float32)]
    with pytest.raises(Exception, match=message):
        native(schema.CONVOLVE, arrays, **window | attributes)


@pytest.mark.parametrize("seed", range(6))
def test_resampling(native, seed):
    rng = np.random.default_rng(seed)
    x = np.float32(rng.normal(size=rng.integers(1, 7, 3 + seed % 3)))
    places = [rng.integers(-2, 14, rng.integers(1, 9)) / 2 for _ in x.shape]
    places[-1] = places[-1] if seed < 3 else np.arange(x.shape[-1])
    arrays = [x, np.int64([len(each) for each in places]), np.float32(np.concatenate(places))]
    np.testing.assert_allclose(native(schema.RESAMPLE, arrays), conv.resample(*arrays), atol=1e-6)
    with pytest.raises(Exception, match="does not suit"):
        native(schema.RESAMPLE, [x, arrays[1] + 1, arrays[2]])


@pytest.mark.parametrize("shape", [(2, 3, 5), (1, 16, 8, 8), (3, 37, 5, 3, 7), (2, 1, 40), (0, 4, 4), (1, 32, 64, 80)])
def test_channels_move(native, shape):
    x = np.float32(np.random.default_rng(0).normal(size=shape))
    assert_same_bits(native(schema.CHANNELS_LAST, [x]), conv.channels_last(x))
    assert_same_bits(native(schema.CHANNELS_FIRST, [x]), conv.channels_first(x))
