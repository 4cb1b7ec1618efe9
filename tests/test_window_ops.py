"""The builders of WindowSparse nodes, and the reference that the evaluator runs them with."""

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx.reference import ReferenceEvaluator

import onnxdrop
from onnxdrop import ops, schema
from onnxdrop.errors import InputError, OptionError
from onnxdrop.reference import window
from onnxdrop.reference.evaluator import OPERATORS
from tests.window_cases import assert_equal, make_case


def test_the_reference_on_an_example_worked_by_hand():
    w, b = np.arange(12.0).reshape(3, 4), np.array([100.0, 200, 300])
    x, dy, a, c = np.array([[1.0, 0, -2]]), np.array([[1.0, 10]]), np.array([1]), np.array([1])
    assert window.window_sparse(x, w, a, c, b, output_window=2).tolist() == [[191, 287]]
    assert window.window_sparse_grad(dy, w, a, c, input_window=3).tolist() == [[95, 106, 117]]
    new_w, new_b = window.window_sparse_accumulate(w, b, x, dy, a, c, np.array(2.0), dy)
    assert (new_w - w).tolist() == [[0, 0, 0, 0], [0, 2, 0, -4], [0, 20, 0, -40]]
    assert new_b.tolist() == [100, 202, 320]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("a", np.array([0, 4]), "input_start must be from 0 to 3, but is 4 in row 1"),
        ("c", np.array([-1, 0]), "output_start must be from 0 to 2, but is -1 in row 0"),
        ("a", np.array([0]), r"input_start must have the shape \[2\]"),
        ("x", np.zeros((2, 7)), "the input window must be from 0 to 6"),
        ("w", np.zeros(4), "W must have two axes"),
        ("b", np.zeros(2), r"B must have the shape \[4\]"),
        ("scale", np.zeros(2), "scale must hold one value"),
    ],
)
def test_the_reference_refuses_what_the_kernels_do(name, value, message):
    case = make_case(2, (4, 6), (2, 3))
    setattr(case, name, value)
    with pytest.raises(InputError, match=message):
        case.expected()


@pytest.mark.parametrize("opset", [9, 13, 21])
def test_fragments_make_a_valid_model_with_known_shapes(opset):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : {opset}]>
        g (double[N, 3] x, double[N, 2] dy, double[4, 6] w, int32[N] a, double scale)
            => (double[N, 2] out, double[N, 3] dx, double[4, 6] new_w) {{}}""")
    ops.window_sparse("x", "w", "a", "y", output_window=2, dtype=np.float64, batch="N").add_to(model)
    model.graph.node.extend(map(onnx.parser.parse_node, ["negated = Neg(y)", "out = Neg(negated)"]))
    ops.window_sparse_grad("dy", "w", "a", "dx", input_window=3, dtype="float64").add_to(model)
    ops.window_sparse_accumulate("w", "x", "dy", "a", "scale", "new_w", after="dx", dtype=float).add_to(model)

    onnx.checker.check_model(model, full_check=True)
    assert [entry.domain for entry in model.opset_import] == ["", schema.SPARSE_DOMAIN]
    inferred = {info.name: info.type for info in onnx.shape_inference.infer_shapes(model).graph.value_info}
    assert inferred["negated"] == model.graph.output[0].type
    assert "dx" not in {info.name for info in model.graph.value_info}

    case = make_case(5, (4, 6), (2, 3), np.float64, whole=True)
    case.b[:] = case.c[:] = 0
    feeds = {"x": case.x, "dy": case.dy, "w": case.w, "a": case.a.astype(np.int32), "scale": case.scale}
    for runner in (onnxdrop.InferenceSession(model.SerializeToString()), ReferenceEvaluator(model, new_ops=OPERATORS)):
        assert_equal(runner.run(None, feeds), case.expected())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_window": -1}, "output_window must be an integer from 0"),
        ({"output_window": 2.0}, "output_window must be an integer"),
        ({"dtype": np.int32}, "dtype must be one of"),
        ({"dtype": "no such type"}, "dtype must be one of"),
        ({"dtype": None}, "dtype must be one of"),
        ({"dtype": onnx.TensorProto.FLOAT}, "dtype must be one of"),
        ({"batch": -1}, "a size must be"),
        ({"bias": ""}, "needs a name for each tensor"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(OptionError, match=message):
        ops.window_sparse("x", "w", "a", "y", **{"output_window": 2, **options})


@pytest.mark.parametrize("options", [{"bias": "b"}, {"new_bias": "b"}, {"shape": (3,)}])
def test_an_update_refuses_half_a_bias_or_half_a_shape(options):
    with pytest.raises(OptionError, match=r"go together|shape must be"):
        ops.window_sparse_accumulate("w", "x", "dy", "a", "scale", "new_w", after=None, **options)
