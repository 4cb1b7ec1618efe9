import numpy as np
import onnx
import onnx.inliner
import onnxruntime as ort
import pytest
from onnx import numpy_helper, parser
from onnx.reference import ReferenceEvaluator

from onnxdrop import ops
from onnxdrop.errors import ModelError
from onnxdrop.passes.portable import make_portable, remove_portable
from onnxdrop.reference.evaluator import OPERATORS

FEEDS = {"x": np.ones((2, 40), np.float32), "keys": np.arange(8).reshape(2, 4)}
CONSTANTS = "ratio = Constant <value = float {0.5}> () on = Constant <value = bool {1}> ()"


def drop(x, y, site=0):
    attributes = f"site = {site}, batch_axis = 0, shared_axes: ints = [], variant = 0"
    return f"{y} = ai.onnxdrop.Dropout <{attributes}> ({x}, ratio, keys, on)"


def model_of(body, opset=18, ir_version=8, functions=""):
    return parser.parse_model(
        f"""<ir_version: {ir_version}, opset_import: ["": {opset}, "ai.onnxdrop": 1, "local": 1]>
        g (float[n, 40] x, int64[n, 4] keys) => (float[n, 40] y) {{ {CONSTANTS} {body} }} {functions}"""
    )


def stock(model):
    return ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])


def names(model):
    return {function.name for function in model.functions}


@pytest.mark.parametrize(
    ("body", "functions"),
    [
        (f"{drop('x', 't')} {drop('t', 'y', 1)}", ""),
        (
            f"""two = Constant <value = int64 {{2}}> ()
            y = Loop (two, on, x) <body = b (int64 i, bool c, float[n, 40] v) => (bool d, float[n, 40] w) {{
                d = Identity (c) {drop("v", "w")} }}>""",
            "",
        ),
        (
            "y = local.F (x, keys)",
            f"""<domain: "local", opset_import: ["": 17, "ai.onnxdrop": 1]>
            F (a, keys) => (b) {{ {CONSTANTS} {drop("a", "b")} }}""",
        ),
    ],
    ids=["top", "loop", "function"],
)
def test_nodes_are_found_in_every_scope(body, functions, capfd):
    model = model_of(body, 17, functions=functions)
    inlined = onnx.inliner.inline_local_functions(model)
    (wanted,) = ReferenceEvaluator(inlined, new_ops=OPERATORS).run(None, FEEDS)
    assert 0 < wanted.astype(bool).mean() < 1
    assert make_portable(model) == ["raised the opset from 17 to 18, for the portable functions."]
    onnx.checker.check_model(model, full_check=True)
    for runner in (stock(model), ReferenceEvaluator(model)):
        np.testing.assert_array_equal(runner.run(None, FEEDS)[0], wanted)
    assert "_inlfunc_" not in capfd.readouterr().err


def test_only_the_functions_change_and_a_second_call_changes_nothing():
    source = model_of(drop("x", "y"), opset=20)
    source.metadata_props.add(key="author", value="someone")
    model = onnx.ModelProto.FromString(source.SerializeToString())
    assert make_portable(model) == []
    assert "Dropout" in names(model)
    assert not names(model) & {"DropoutMask", "Seed", "WindowSparse"}
    once = model.SerializeToString()
    assert make_portable(model) == []
    assert model.SerializeToString() == once
    del model.functions[:]
    assert model == source


def test_a_model_without_custom_nodes_is_left_alone():
    model = model_of("y = Relu (x)", opset=9, ir_version=4)
    before = model.SerializeToString()
    assert make_portable(model) == []
    assert model.SerializeToString() == before


def test_functions_go_with_their_last_node():
    model = model_of(f"s = ai.onnxdrop.Seed <seed = -1> () {drop('x', 'y')}")
    make_portable(model)
    everything = names(model)
    del model.graph.node[-2]
    remove_portable(model)
    assert names(model) == everything - {"Seed"} != everything
    del model.graph.node[-1]
    remove_portable(model)
    assert not model.functions


def test_the_weights_of_an_ir_3_model_do_not_become_inputs():
    model = model_of(f"t = Mul (x, w) {drop('t', 'y')}", opset=9, ir_version=3)
    model.graph.initializer.append(numpy_helper.from_array(np.full(40, 3, np.float32), "w"))
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [40]))
    assert "IR version from 3 to 8" in make_portable(model)[1]
    session = stock(model)
    assert not session.get_overridable_initializers()
    assert set(session.run(None, FEEDS)[0].flat) == {0, 6}


def test_external_weights_stay_unread(tmp_path):
    model = model_of(f"t = MatMul (x, w) u = Softmax (t) {drop('u', 'y')}", opset=11)
    model.graph.initializer.append(numpy_helper.from_array(np.eye(40, dtype=np.float32), "w"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    model = onnx.load(tmp_path / "m.onnx", load_external_data=False)
    (tmp_path / "weights").rename(tmp_path / "away")
    make_portable(model)
    (tmp_path / "away").rename(tmp_path / "weights")
    (tmp_path / "p.onnx").write_bytes(model.SerializeToString())
    (y,) = ort.InferenceSession(tmp_path / "p.onnx", providers=["CPUExecutionProvider"]).run(None, FEEDS)
    np.testing.assert_allclose(np.unique(y), [0, 2 / 40])


def test_omitted_attributes_get_the_defaults_of_the_kernels():
    model = model_of("y = ai.onnxdrop.Dropout <site = 1> (x, ratio, keys, on)")
    make_portable(model)
    assert model.graph.node[-1].attribute == ops.dropout("x", "ratio", "keys", "on", "y", site=1).attribute


def test_a_seeded_seed_draws_a_notice():
    model = model_of("y = Relu (x)")
    model.graph.node.append(ops.seed("s", seed=3))
    (notice,) = make_portable(model)
    assert "ignores its seed" in notice


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = ai.onnxdrop.sparse.WindowSparseGrad <input_window = 2> (x, x, keys, keys)", "no portable form"),
        ("y = ai.onnxdrop.sparse.WindowSparse (x, x, keys, keys, x)", "lacks the attribute 'output_window'"),
    ],
)
def test_a_node_that_no_function_can_serve_is_an_error(body, reason):
    with pytest.raises(ModelError, match=reason):
        make_portable(model_of(body))
