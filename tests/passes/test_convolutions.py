"""Sampled convolutions on onnxdrop's own kernels, against onnxruntime's operators under the same masks."""

import re
from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import onnxdrop
from onnxdrop import model_io, schema
from onnxdrop.passes.precision import conv, with_fused_layers, with_precision
from onnxdrop.passes.precision.conv import layout
from onnxdrop.reference.evaluator import OPERATORS
from tests.passes.graphs import checked, every_node

DROP = "ai.onnxdrop.Dropout"
CONSTANTS = {"ratio": np.float32(0.25), "keys": np.int64([[1, 0, 0, 0], [1, 1, 0, 0]]), "on": np.bool_(True)}
CONSTANTS |= {"zero": np.float32(0), "three": np.float32(3), "six": np.float32([6]), "top": np.float32(6)}


@pytest.fixture(autouse=True)
def _on_any_processor(monkeypatch):
    monkeypatch.setattr(conv, "has_vector_kernels", lambda: True)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def build(body, shape, opset=18, **given):
    """`body` makes y of d, which is x after a dropout. `drop(t)` drops channels, and w8_4_3 is weights so shaped."""
    pixels = list(range(2, len(shape)))
    body = re.sub(r"drop\((\w+)\)", rf"{DROP} <site = 1, shared_axes = {pixels}> (\1, ratio, keys, on)", body)
    sizes = ", ".join(["n", str(shape[1]), *"?" * len(pixels)])
    header = f'<ir_version: 8, opset_import: ["": {opset}, "ai.onnxdrop": 1]>'
    proto = onnx.parser.parse_model(
        f"{header} g (float[{sizes}] x) => (y) {{ d = {DROP} (x, ratio, keys, on) {body} }}"
    )
    for name in {name for node in every_node(proto) for name in node.input}:
        value = (CONSTANTS | given).get(name)
        if found := re.fullmatch(r"([wp])(\d+(_\d+)*)", name):
            value = normal(*map(int, found[2].split("_")))
            value = np.abs(value) + 0.5 if found[1] == "p" else value / np.float32(np.sqrt(value[0].size))
        if value is not None:
            proto.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model_io.load(proto)


def run(model, x):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    return onnxdrop.InferenceSession(model.to_proto().SerializeToString(), options).run(None, {"x": x})[0]


def operators(model):
    return Counter(node.op_type for node in every_node(model.proto))


def fused(body, shape=(2, 8, 9, 10), **given):
    """Checks that the results agree, and counts the operators."""
    model, x = build(body, shape, **given), normal(*shape)
    with mock.patch.object(layout, "gains", return_value=True):
        changed = with_fused_layers(model)
    np.testing.assert_allclose(run(changed, x), run(model, x), rtol=1e-4, atol=2e-5, strict=True)
    return operators(changed)


def convolution(seed, channels):
    """A seeded Conv or ConvTranspose of any form, and its input's shape."""
    rng = np.random.default_rng(seed)
    rank, groups = int(rng.integers(1, 4)), int(rng.choice([1, 1, 2, 4]))
    inputs, outputs = rng.choice(channels, 2)
    kernel, strides, dilations = rng.integers(1, 4, (3, rank))
    given = f"group = {groups}, strides = {strides.tolist()}"
    pads = f"dilations = {dilations.tolist()}, pads = {rng.integers(0, 3, 2 * rank).tolist()}"
    if seed % 2:
        op, sizes = "ConvTranspose", (groups * inputs, outputs, *kernel)
        given += f", {pads}, output_padding = {rng.integers(0, strides).tolist()}"
    else:
        op, sizes = "Conv", (groups * outputs, inputs, *np.maximum(kernel, strides))
        given += ", " + rng.choice([pads, pads, *(f'auto_pad = "{n}"' for n in ("VALID", "SAME_UPPER", "SAME_LOWER"))])
    body = f"y = {op} <{given}> (d, w{'_'.join(map(str, sizes))}, w{groups * outputs})"
    return body, (2, int(groups * inputs), *rng.integers(7, 10, rank).tolist())


@pytest.mark.parametrize("seed", range(60))
def test_every_form_of_convolution(seed):
    found = fused(*convolution(seed, [1, 1, 3, 8, 21]))
    assert found[schema.CONVOLVE] + found[schema.CONVOLVE_CHANNELS] == 1


@pytest.mark.parametrize("seed", range(24))
def test_every_form_in_8_bits_natively_and_in_standard_operators(seed, monkeypatch):
    monkeypatch.setattr("onnxdrop.passes.precision.conv.kernels._LEAST_REUSE", 0)
    body, shape = convolution(seed, [4, 16, 20])
    model, x = build(body, shape), normal(*shape) * np.float32([1, 1000]).reshape(2, *[1] * (len(shape) - 1))
    (own, count), (standard, same_count) = (with_precision(model, "int8", portable) for portable in (False, True))
    assert count == same_count == operators(own)[schema.CONVOLVE_LEVELS] == 1
    assert schema.MC_DOMAIN not in {node.domain for node in standard.proto.graph.node}
    for rounded, portable, exact in zip(run(own, x), run(standard, x), run(model, x), strict=True):
        assert 1e-4 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.03
        np.testing.assert_allclose(portable, rounded, atol=1e-5 * np.abs(exact).max())


FIRST = "c = Conv <pads = [1, 1, 1, 1]> (d, w8_8_3_3, w8)"
NORM = "BatchNormalization (%s, w8, p8, w8, p8)"


@pytest.mark.parametrize(
    "ending",
    [
        f"a = {NORM % 'c'} b = Relu (a) y = drop(b)",
        f"a = Relu (c) b = {NORM % 'a'} y = drop(b)",
        f"a = Relu (c) b = drop(a) y = {NORM % 'b'}",
        "a = drop(c) y = LeakyRelu <alpha = 0.3> (a)",
        "a = Add (d, c) b = Relu (a) y = drop(b)",
        "a = Sub (w8_1_1, c) b = Div (a, p1_8_1_1) y = Clip (b, zero, three)",
        'y = Clip (c, "", zero)',
        "y = PRelu (c, w8_1_1)",
        "y = HardSigmoid (c)",
        "a = HardSwish (c) y = Mul (a, d)",
        "a = Sigmoid (c) b = Mul (a, c) y = drop(b)",
        "a = HardSigmoid <alpha = 0.3> (c) y = Mul (c, a)",
        "a = Add (c, three) b = Clip (a, zero, top) e = Mul (c, b) f = Div (e, six) y = Add (f, six)",
        "a = Add (c, three) b = Clip (a, zero, top) e = Div (b, six) y = Mul (c, e)",
    ],
)
def test_one_operator_takes_in_a_layer_s_ending(ending):
    found = fused(f"{FIRST} {ending}")
    sizes = {"Constant", "Shape", "Gather", "Concat", "Expand", "Reshape", "Dropout", schema.CHANNELS_LAST}
    assert {name: count for name, count in found.items() if name not in sizes} == {"Convolve": 1, "ChannelsFirst": 1}


STAYING_LAST = [
    "a = Relu (c) b = Relu (a) e = HardSigmoid (b) m = Mul (e, six)",
    "a = drop(c) m = Clip (a, zero, three)",
    "a = Mul (c, d) m = Relu (a)",
    "a = drop(c) b = Sub (a, three) m = Relu (b)",
    "a = Add (c, d) b = Mul (a, three) m = Relu (b)",
    "a = Sigmoid (c) b = Mul (a, c) m = Add (b, a)",
    "a = Add (c, three) b = Clip (a, zero, top) e = Add (b, six) m = Mul (c, e)",
    "a = Add (c, c) b = Mul (a, a) m = Div (six, b2) b2 = Add (b, six)",
    "a = Tanh (c) b = drop(a) m = Max (b, c, w10)",
    "a = Add (c, w8_9_10) m = Mul (a, w9_1)",
    "g = GlobalAveragePool (c) h = Conv (g, w8_8_1_1) s = HardSigmoid (h) a = Mul (s, c) m = Add (c, a)",
    "g = GlobalMaxPool (d2) d2 = Relu (c) h = Conv (g, w8_8_1_1) m = Add (h, c)",
    "g = ReduceMean (c, second) m = Sub (c, g)",
    "g = Conv (c, w1_8_1_1) s = Sigmoid (g) m = Mul (c, s)",
    "a = Concat <axis = 1> (c, d, c) b = Conv (a, w8_24_1_1) e = Concat <axis = 0> (b, c) m = drop(e)",
    "a = Concat <axis = -3> (d, c) b = drop(a) e, f = Split <axis = 1, num_outputs = 2> (b) m = Add (e, f)",
    "a = Slice (c, starts, ends, axes) b = Concat <axis = 1> (a, a) e = Concat <axis = 3> (b, b) m = drop(e)",
    'a = Pad <mode = "reflect"> (c, pads) m = drop(a)',
    "m = Pad (c, pads, three)",
    "a = Neg (pads) m = Pad (c, a)",
    "a = Transpose <perm = [0, 2, 3, 1]> (c) b = Concat <axis = 2> (a, a) m = Transpose <perm = [0, 3, 1, 2]> (b)",
    "a = MaxPool <kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 1, 1], ceil_mode = 1> (c) m = drop(a)",
    'm = MaxPool <kernel_shape = [3, 2], strides = [2, 2], auto_pad = "SAME_UPPER"> (c)',
    "m = MaxPool <kernel_shape = [2, 2], strides = [2, 3], ceil_mode = 1> (c)",
    "m = MaxPool <kernel_shape = [10, 2], strides = [2, 2]> (c)",
    "m = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1> (c)",
    'a = MaxPool <kernel_shape = [2, 2]> (c) s = Shape (c) b = Resize <mode = "linear"> (a, "", "", s) m = Add (b, c)',
    "u = ConvTranspose <strides = [2, 2]> (c, w8_8_2_2) "
    "v = ConvTranspose <strides = [2, 2]> (d, w8_8_2_2) m = Add (u, v)",
]
SIZES = {"second": [1], "starts": [4, 1], "ends": [99, -2], "axes": [1, -1], "pads": [0, 0, 1, 2, 0, 0, 3, 0]}


@pytest.mark.parametrize("middle", STAYING_LAST)
def test_the_channels_stay_last_between_layers(middle):
    assert fused(f"{FIRST} {middle} y = Conv (m, w3_8_1_1)", **SIZES)[schema.CHANNELS_FIRST] == 1


@pytest.mark.parametrize(
    "middle",
    [
        "m = InstanceNormalization (c, w8, w8)",
        "m = Softmax <axis = 1> (c)",
        f"m = {DROP} (c, ratio, keys, on)",
        f"m = {DROP} <shared_axes = [2, 3], variant = 2> (c, ratio, keys, on)",
        "m = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (c)",
        "m, places = MaxPool <kernel_shape = [2, 2]> (c)",
        'm = Resize <mode = "cubic"> (c, "", scales)',
        "m = If (on) <then_branch = a () => (float[?, ?, ?, ?] t) { t = Relu (c) }, "
        "else_branch = b () => (float[?, ?, ?, ?] e) { e = Neg (c) }>",
    ],
)
def test_other_operators_get_the_model_s_own_layout(middle):
    found = fused(f"{FIRST} {middle} y = Conv (m, w3_8_1_1)", scales=np.float32([1, 1, 2, 2]))
    assert found[schema.CHANNELS_FIRST] == found[schema.CONVOLVE] == 2


# The last three keep the size of one axis or of both, although their scales are not 1.
@pytest.mark.parametrize(
    "scales",
    [[1, 1, 2, 2], [1, 1, 0.5, 1.7], [1, 1, 3.3, 0.11], [1, 1, 1.1, 1.1], [1, 1, 0.5, 1.09], [1, 1, 1.1, 1.09]],
    ids=str,
)
@pytest.mark.parametrize("mode", ["linear", "nearest"])
@pytest.mark.parametrize("places", ["half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel"])
def test_resizing(scales, mode, places):
    given = f'mode = "{mode}", coordinate_transformation_mode = "{places}"'
    assert fused(f'{FIRST} y = Resize <{given}> (c, "", scales)', scales=np.float32(scales))[schema.RESAMPLE] == 1


def test_resizing_the_channels_and_in_an_old_opset():
    given = {"none": np.float32([]), "sizes": np.int64([2, 16, 4, 20])}
    assert fused(f"{FIRST} a = Resize (c, none, none, sizes) y = drop(a)", opset=11, **given)[schema.RESAMPLE] == 1


def test_zeros_around_a_map_become_part_of_the_window():
    body = f"{FIRST} twice = Add (pads, pads) a = Pad (c, twice, zero) y = Conv <pads = [1, 0, 0, 2]> (a, w3_8_3_3)"
    assert "Pad" not in fused(body, **SIZES)


def test_a_net_that_keeps_its_own_channels_last_moves_none():
    body = f"""{FIRST} a = Transpose <perm = [0, 2, 3, 1]> (c) b = {DROP} <shared_axes = [1, 2]> (a, ratio, keys, on)
        e = Transpose <perm = [0, 3, 1, 2]> (b) f = MaxPool <kernel_shape = [2, 2]> (e) g = Conv (f, w3_8_1_1)
        y = Transpose <perm = [0, 2, 3, 1]> (g)"""
    found = fused(body)
    assert (found["Transpose"], found[schema.CHANNELS_FIRST], found[schema.CHANNELS_LAST]) == (0, 0, 1)


def test_what_no_dropout_feeds_and_what_is_not_finite_stay():
    weights = np.full((8, 8, 1, 1), np.inf, np.float32)
    model = build("a = Conv (x, w8_8_1_1) b = Conv (d, bad) c = Add (a, b) y = drop(c)", (2, 8, 4, 4), bad=weights)
    assert operators(with_fused_layers(model))["Conv"] == 2


@pytest.mark.parametrize(
    ("body", "shape", "is_changed"),
    [
        (f"{FIRST} a = Relu (c) y = drop(a)", (2, 8, 4, 4), True),
        ("y = Conv (d, w8_8_3)", (2, 8, 9), True),
        ("y = Conv (d, w2_8_3)", (2, 8, 9), False),
        ("a = drop(d) y = Conv (a, w21_8_1_1)", (2, 8, 4, 4), False),
        (f"{FIRST} a = {DROP} (c, ratio, keys, on) y = Conv (a, w8_8_1_1)", (2, 8, 4, 4), False),
    ],
)
def test_float32_keeps_onnxruntime_s_convolutions_where_those_are_as_fast(body, shape, is_changed):
    assert ("Conv" not in operators(with_fused_layers(build(body, shape)))) == is_changed


def test_the_definitions_run_a_rewritten_model():
    model = build(f"{FIRST} a = Conv (c, w64_8_1_1) b = Relu (a) y = Conv (b, w64_64_3_3)", (2, 8, 5, 5))
    rounded, x = with_precision(model, "int8")[0], normal(2, 8, 5, 5)
    assert operators(rounded)[schema.CONVOLVE_LEVELS] == 1
    [expected] = ReferenceEvaluator(rounded.to_proto(), new_ops=OPERATORS).run(None, {"x": x})
    np.testing.assert_allclose(run(rounded, x), expected, atol=0.02)


def net():
    """Its first dropout is on the raw input, whose channels have very different scales."""
    text = """<ir_version: 8, opset_import: ["": 15]> g (float[n, 32, 12, 12] x) => (float[n, 3, 12, 12] logits) {
        d = Dropout (x, rate)
        a = Conv <pads = [1, 1, 1, 1]> (d, first)
        b = Relu (a)
        c = Conv <pads = [1, 1, 1, 1]> (b, second)
        e = Relu (c)
        logits = Conv (e, last)
    }"""
    proto, scales = onnx.parser.parse_model(text), np.float32(10.0 ** (np.arange(32) % 8))[:, None, None]
    weights = {"first": normal(32, 32, 3, 3) / 17 / scales, "second": normal(32, 32, 3, 3, seed=1) / 12}
    weights |= {"last": normal(3, 32, 1, 1), "rate": np.float32(0.1)}
    proto.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    return checked(proto), {"x": normal(5, 32, 12, 12) * scales}


def test_int8_moves_the_statistics_little_and_keeps_rows_apart():
    model, feeds = net()
    exact, rounded = (onnxdrop.MonteCarlo(model, sites="existing,conv", precision=each) for each in ("exact", "int8"))
    wanted, found = exact.run(feeds)["logits"], rounded.run(feeds)["logits"]
    assert 1e-3 < np.sqrt(np.mean(((found.mean - wanted.mean) / wanted.std) ** 2)) < 0.05
    assert np.mean(found.std / wanted.std) == pytest.approx(1, abs=0.01)
    np.testing.assert_allclose(rounded.run({"x": feeds["x"][3:4]})["logits"].mean, found.mean[3:4], atol=1e-3)
    assert "no-effect" not in [each.code for each in rounded.notices]


@pytest.mark.parametrize("portable", [False, True])
def test_an_int8_export_agrees_with_a_live_run(portable):
    model, feeds = net()
    options = {"sites": "existing,conv", "precision": "int8", "samples": 8}
    live = onnxdrop.MonteCarlo(model, **options).run(feeds, range(5))["logits"]
    exported = onnxdrop.mc_export(model, portable=portable, **options).model
    assert sum(each.data_type == onnx.TensorProto.INT8 for each in exported.graph.initializer) == 1
    session = (onnxruntime if portable else onnxdrop).InferenceSession(checked(exported).SerializeToString())
    [mean] = session.run(["logits.mean"], feeds)
    assert np.sqrt(np.mean(((mean - live.mean) / live.std) ** 2)) < 1e-3


def test_the_int8_of_calibrations_of_version_2_keeps_convolutions_in_float32():
    model, feeds = net()
    options = {"sites": "existing,conv", "samples": 4, "seed": 0}
    exact = onnxdrop.MonteCarlo(model, **options)
    settings = replace(exact.predictor.engine.asked, precision="int8", rounds_input=True)
    found = exact.predictor.engine.with_settings(settings).estimate(feeds, np.arange(5), None)["logits"]
    np.testing.assert_array_equal(found.mean, exact.run(feeds, range(5))["logits"].mean)
