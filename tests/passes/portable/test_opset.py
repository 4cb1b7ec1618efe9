"""Raising the opset must not change what onnxruntime computes."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import parser

from onnxdrop.errors import ModelError
from onnxdrop.graph.view import View
from onnxdrop.passes.portable.opset import _RULES, raise_opset

X = np.random.default_rng(0).normal(size=(2, 3, 6, 6)).astype(np.float32)
STATISTICS = "s = Constant <value = float[3] {1, 2, 3}> ()"
BOXES = "r = Constant <value = float[1, 4] {0.5, 1, 4, 5}> () i = Constant <value = int64[1] {1}> ()"


def scales(*values):
    return f"s = Constant <value = float[4] {{1, 1, {values[0]}, {values[1]}}}> ()"


CASES = [
    (7, f"{STATISTICS} y = BatchNormalization <spatial = 1> (x, s, s, s, s)"),
    (10, "y = Clip <min = -0.5, max = 0.25> (x)"),
    (10, "y = Clip <max = 0.25> (x)"),
    (10, "y = Clip (x)"),
    (10, "d = Sign (x) h = Cast <to = 10> (d) c = Clip <min = 0.5> (h) y = Cast <to = 1> (c)"),
    (9, "t, m = Dropout <ratio = 0.3> (x) y = Neg (t)"),
    (10, "y = Pad <pads = [0, 0, 1, 2, 0, 0, 0, 1], value = 1.5> (x)"),
    (10, 'y = Pad <pads = [0, 0, 1, 2, 0, 0, 0, 1], mode = "reflect"> (x)'),
    (9, "y = Slice <starts = [1, 2], ends = [3, -1], axes = [1, 3]> (x)"),
    (9, "y = Slice <starts = [1], ends = [2]> (x)"),
    (11, "a, y = Split <axis = 1, split = [1, 2]> (x)"),
    (11, "a, y, b = Split <axis = 2> (x)"),
    (13, "s = Constant <value = int64[2] {2, 4}> () a, y = Split <axis = 2> (x, s)"),
    (11, "u = Unsqueeze <axes = [0, 2]> (x) v = Squeeze <axes = [2]> (u) y = Squeeze (v)"),
    (9, "y, i = TopK <k = 2, axis = 1> (x)"),
    (7, "y = Upsample <scales = [1.0, 1.0, 2.0, 1.5]> (x)"),
    (9, f'{scales(2, 1.5)} y = Upsample <mode = "linear"> (x, s)'),
    (10, f"{scales(2, 1.5)} y = Resize (x, s)"),
    (10, f"{scales(0.7, 0.8)} y = Resize (x, s)"),
    (10, f'{scales(0.7, 2)} y = Resize <mode = "linear"> (x, s)'),
    (
        11,
        "e = Constant <value = float[0] {}> () z = Constant <value = int64[4] {2, 3, 4, 9}> () y = Resize (x, e, e, z)",
    ),
    (10, f"{BOXES} y = RoiAlign <output_height = 2, output_width = 2> (x, r, i)"),
    (9, "i = ArgMax <axis = 1> (x) u = Cast <to = 1> (i) y = Scatter <axis = 1> (x, i, u)"),
    *((11, f"y = {op} {axis} (x)") for op in ("Softmax", "LogSoftmax", "Hardmax") for axis in ("", "<axis = 2>")),
    (11, "y = Softmax <axis = -1> (x)"),
    (11, "y = ReduceSum <keepdims = 0> (x)"),
    *((11, f"p = Abs (x) y = {op} <axes = [1, -1]> (p)") for op in _RULES if op.startswith("Reduce")),
    (
        11,
        """c = Constant <value = bool {1}> ()
        y = If (c) <then_branch = a () => (t) { t = ReduceMean <axes = [1]> (x) },
                    else_branch = b () => (e) { e = Softmax (x) }>""",
    ),
]


def model_of(opset, body, functions=""):
    return parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": {opset}, "local": 1]>
        g (float[2, 3, 6, 6] x) => (y) {{ {body} }} {functions}"""
    )


def run(model):
    options = ort.SessionOptions()
    options.log_severity_level = 3
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]).run(["y"], {"x": X})[0]


def assert_unchanged(model, target):
    before = run(model)
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, before.shape))
    assert raise_opset(View(model), target) >= target
    onnx.checker.check_model(model, full_check=True)
    np.testing.assert_allclose(run(model), before, rtol=1e-6, atol=1e-6, strict=True)


@pytest.mark.parametrize("target", [14, 18])
@pytest.mark.parametrize(("opset", "body"), CASES)
def test_results_stay_the_same(opset, body, target):
    assert_unchanged(model_of(opset, body), target)


@pytest.mark.parametrize("body", ["y = Softmax <axis = 3> (x)", "f = Flatten (x) y = Softmax (f)"])
def test_a_softmax_over_the_last_axis_stays_as_it_is(body):
    model = model_of(11, body)
    assert_unchanged(model, 18)
    assert model.graph.node == model_of(11, body).graph.node


def test_a_function_keeps_taking_attributes_from_its_caller():
    function = """<domain: "local", opset_import: ["": 11]> F <axes, axis> (a) => (b) {
        m = ReduceMean <axes: ints = @axes> (a)
        b = Softmax <axis: int = @axis> (m)
    }"""
    assert_unchanged(model_of(11, "y = local.F <axes = [1], axis = 2> (x)", function), 18)


def test_batch_normalization_stays_in_training_mode():
    model = model_of(12, f"{STATISTICS} m = Neg (s) v = Exp (s) y, a, b, c, d = BatchNormalization (x, s, s, m, v)")
    raise_opset(View(model), 18)
    np.testing.assert_allclose(run(model).mean((0, 2, 3)), [1, 2, 3], rtol=1e-5)


def test_every_operator_that_lost_an_attribute_or_was_retired_has_a_rule():
    history = {(s.name, s.since_version): s for s in onnx.defs.get_all_schemas_with_history() if not s.domain}
    changed = set()
    for (name, version), new in history.items():
        earlier = [v for n, v in history if n == name and v < version]
        if earlier and 7 < version <= 18:
            old = history[name, max(earlier)]
            if new.deprecated or old.attributes.keys() - new.attributes.keys():
                changed.add(name)
    assert len(changed) > 15
    assert changed <= _RULES.keys()


@pytest.mark.parametrize(
    ("opset", "body", "reason"),
    [
        (6, "y = Relu (x)", "too old"),
        (7, f"{STATISTICS} y = BatchNormalization <spatial = 0> (x, s, s, s, s)", "spatial=0"),
        (8, "y = ImageScaler <scale = 2.0, bias = [0.0, 0.0, 0.0]> (x)", "retired"),
        (8, "y = MeanVarianceNormalization <across_channels = 1> (x)", "retired"),
        (9, "t, y = Dropout (x)", "float mask"),
        (10, f"{scales(0.5, 2)} y = Resize (x, s)", "enlarge one axis and shrink another"),
        (10, "h = Shape (x) s = Cast <to = 1> (h) y = Resize (x, s)", "not constant"),
        (
            11,
            f'{scales(2, 2)} y = Resize <coordinate_transformation_mode = "tf_half_pixel_for_nn"> (x, s, s)',
            "tf_half",
        ),
    ],
)
def test_what_cannot_be_carried_over_is_refused(opset, body, reason):
    with pytest.raises(ModelError, match=reason):
        raise_opset(View(model_of(opset, body)), 18)
