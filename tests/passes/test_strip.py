import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import onnxdrop
from onnxdrop import ops, reference
from onnxdrop.errors import ModelError
from tests.passes.graphs import CONSTANTS, X, checked, every_node, op_types, parse, run, run_reference


def strip(model, **options):
    """Strip, and check what holds for every model."""
    before = model.SerializeToString()
    result = onnxdrop.strip(model, **options)
    assert model.SerializeToString() == before
    checked(result.model)
    assert (result.model.graph.input, result.model.graph.output) == (model.graph.input, model.graph.output)
    assert onnxdrop.strip(result.model, **options).model.SerializeToString() == result.model.SerializeToString()
    return result


def around(middle, inputs="", constants="", **options):
    signature = f"(float[4] x {inputs}) => (float[4] y)" + (f"<{constants}>" if constants else "")
    body, _, functions = middle.partition("def ")
    return parse(f"{signature} {{ a = Neg(x) {body} y = Abs(d) }} {functions and 'def ' + functions}", **options)


R = "float r = {0.5}"
DEAD = {
    "no inputs": {"middle": "d = Dropout(a)"},
    "ratio only": {"middle": "d = Dropout(a, r)", "constants": R},
    "empty names": {"middle": 'd, "" = Dropout(a, "", "")'},
    "unused mask": {"middle": "d, m = Dropout(a)"},
    "initializer": {"middle": 'd = Dropout(a, "", t)', "constants": "bool t = {0}"},
    "constant": {"middle": 't = Constant<value = bool {0}>() d = Dropout(a, "", t)'},
    "not": {"middle": 't = Not(u) d = Dropout(a, "", t)', "constants": "bool u = {1}"},
    "cast": {"middle": 'i = Constant<value_int = 0>() t = Cast<to = 9>(i) d = Dropout(a, "", t)'},
    "comparison": {"middle": "t = Greater(r, r) d = Dropout(a, r, t)", "constants": R},
    "gather": {"middle": 't = Gather(f, i) d = Dropout(a, "", t)', "constants": "bool[2] f = {1, 0}, int64 i = {1}"},
    "ratio 0": {"middle": "d = Dropout(a, z, t)", "constants": "float z = {0}, bool t = {1}"},
    "computed 0": {"middle": "z = Sub(r, r) d = Dropout(a, z, t)", "constants": R + ", bool t = {1}"},
    "ratio 0, any switch": {"middle": "d = Dropout(a, z, s)", "constants": "double z = {0}", "inputs": ", bool s"},
    "any ratio, off": {"middle": "d = Dropout(a, p, t)", "constants": "bool t = {0}", "inputs": ", float p"},
    "two in a row": {"middle": "b = Dropout(a, r) d = Dropout(b, r)", "constants": R},
    "ratio through a dropout": {
        "middle": "q = Dropout(z) d = Dropout(a, q, t)",
        "constants": "float z = {0}, bool t = {1}",
    },
    "branch": {
        "middle": """t = If(u) <then_branch = p() => (bool o) { o = Not(u) },
            else_branch = q() => (bool o) { o = Identity(u) }> d = Dropout(a, "", t)""",
        "constants": "bool u = {1}",
    },
    "opset 7": {"middle": "d = Dropout<ratio = 0.3>(a)", "opset": 7, "ir": 3},
    "opset 11": {"middle": "d, m = Dropout(a)", "opset": 11},
    "is_test": {"middle": "d = Dropout<is_test = 1>(a)", "opset": 6, "ir": 3},
    "opset 1, ratio 0": {"middle": "d = Dropout<ratio = 0.0>(a)", "opset": 1, "ir": 3},
    "opset 22": {"middle": "d = Dropout<seed = 3>(a)", "opset": 22},
}


@pytest.mark.parametrize("case", DEAD)
def test_a_dead_dropout_leaves_no_trace(case):
    options = DEAD[case]
    result = strip(around(**options))
    expected = around(**{**options, "middle": "d = Neg(a)", "constants": ""})
    del expected.graph.node[1]
    expected.graph.node[1].input[0] = "a"
    assert result.model == expected
    assert {each.state for each in result.report.removed} == {"dead"}
    assert not result.report.kept


KEPT = {
    "true": ("live", "training_mode is true", {"middle": 'd = Dropout(a, "", t)', "constants": "bool t = {1}"}),
    "not false": ("live", "is true", {"middle": 't = Not(u) d = Dropout(a, "", t)', "constants": "bool u = {0}"}),
    "input": ("switchable", "graph input 's'", {"middle": 'd = Dropout(a, "", s)', "inputs": ", bool s"}),
    "not input": ("switchable", "input 's'", {"middle": 't = Not(s) d = Dropout(a, "", t)', "inputs": ", bool s"}),
    "overridable": (
        "switchable",
        "can override",
        {"middle": 'd = Dropout(a, "", s)', "inputs": ", bool s", "constants": "bool s = {0}"},
    ),
    "overridable 0": (
        "live",
        "is true",
        {"middle": "d = Dropout(a, p, t)", "inputs": ", float p", "constants": "float p = {0}, bool t = {1}"},
    ),
    "random": (
        "switchable",
        "run time",
        {"middle": "u = RandomUniformLike(r) t = Less(u, r) d = Dropout(a, r, t)", "constants": R},
    ),
    "no is_test": ("live", "no is_test", {"middle": "d = Dropout(a)", "opset": 6, "ir": 3}),
    "mixed calls": (
        "switchable",
        "some calls",
        {
            "middle": 'b = f.F(a, t) d = f.F(b) def F(v, s) => (w) { w = Dropout(v, "", s) }',
            "constants": "bool t = {1}",
        },
    ),
    "attribute default": (
        "live",
        "is true",
        {
            "middle": """d = f.F(a) def F<on: int = 1>(v) => (w) {
                i = Constant<value_int: int = @on>() s = Cast<to = 9>(i) w = Dropout(v, "", s) }"""
        },
    ),
    "loop that flips": (
        "switchable",
        "run time",
        {
            "middle": """d, e = Loop(n, "", a, t) <body = b(int64 i, bool c, float[4] v, bool s) =>
                (bool k, float[4] w, bool z) { k = Identity(c) w = Dropout(v, "", s) z = Not(s) }>""",
            "constants": "int64 n = {2}, bool t = {0}",
        },
    ),
    "hidden constant": (
        "switchable",
        "input 't' of the Loop",
        {
            "middle": """d = Loop(n, u, a) <body = b(int64 i, bool t, float[4] v) => (bool k, float[4] w) {
                k = Identity(t) w = Dropout(v, "", t) }>""",
            "constants": "int64 n = {2}, bool t = {0}, bool u = {1}",
        },
    ),
}


@pytest.mark.parametrize("case", KEPT)
def test_a_dropout_that_can_be_active_stays_unless_forced(case):
    state, reason, options = KEPT[case]
    model = around(**options)
    result = strip(model)
    assert result.model == model
    (kept,) = result.report.kept
    assert kept.state == state
    assert reason in kept.reason
    forced = strip(model, force=True).model
    assert "Dropout" not in op_types(forced)
    feeds = {"s": True} if "bool s" in options.get("inputs", "") else {}
    np.testing.assert_array_equal(run(forced, x=X, **feeds)[0], abs(X))


NESTED = {
    "calls": 'b = f.F(a, no) d = f.F(b) def F(v, s) => (w) { w = Dropout(v, "", s) }',
    "calls of calls": """d = f.G(a, yes) def F(v, s) => (w) { w = Dropout(v, "", s) }
        def G(v, s) => (w) { n = Not(s) w = f.F(v, n) }""",
    "attribute": """d = f.F<on = 0>(a) def F<on: int = 1>(v) => (w) {
        i = Constant<value_int: int = @on>() s = Cast<to = 9>(i) w = Dropout(v, "", s) }""",
    "switch from a function": "s = f.F(yes) d = Dropout(a, r, s) def F(v) => (w) { w = Not(v) }",
    "outer constant": """d = If(yes) <then_branch = p() => (float[4] o) { o = Dropout(a, r, no) },
        else_branch = q() => (float[4] o) { o = Dropout(x) }>""",
    "carried constant": """d, e = Loop(n, "", a, no) <body = b(int64 i, bool c, float[4] v, bool s) =>
        (bool k, float[4] w, bool z) { k = Identity(c) w = Dropout(v, r, s) z = Identity(s) }>""",
    "read from inside": """b = Dropout(a) d = If(yes) <then_branch = p() => (float[4] o) { o = Neg(b) },
        else_branch = q() => (float[4] o) { o = Relu(b) }>""",
    "input hidden inside": """b = Dropout(a) d = Loop(n, "", x) <body = l(int64 i, bool c, float[4] a) =>
        (bool k, float[4] w) { k = Identity(c) w = Add(a, b) }>""",
    "output hidden inside": """b = Dropout(a) d = Loop(n, "", x) <body = l(int64 i, bool c, float[4] b) =>
        (bool k, float[4] w) { k = Identity(c) w = Add(a, b) }>""",
    "hidden by an initializer": """b = Dropout(a) d = If(yes) <else_branch = q() => (float[4] o) { o = Relu(b) },
        then_branch = p() => (float[4] o) <float[4] a = {9, 9, 9, 9}> { o = Add(a, b) }>""",
    "name reused later": """e = If(yes) <then_branch = p() => (float[4] o) { b = Neg(a) o = Relu(b) },
        else_branch = q() => (float[4] o) { o = Relu(a) }> b = Dropout(x) d = Add(b, e)""",
    "mask read inside": """b, m = Dropout(a) d = If(yes) <then_branch = p() => (float[4] o) { o = Where(m, b, r) },
        else_branch = q() => (float[4] o) { o = Relu(b) }>""",
}


@pytest.mark.parametrize("case", NESTED)
def test_scopes(case):
    model = around(NESTED[case], constants=CONSTANTS[1:-1] + ", int64 n = {2}")
    stripped = strip(model).model
    assert "Dropout" not in op_types(stripped)
    # The checker accepts that one, but onnxruntime reorders its nodes and then refuses it.
    expected = (run_reference if case == "name reused later" else run)(model, x=X)
    np.testing.assert_array_equal(run(stripped, x=X), expected)


def test_an_identity_stands_only_where_a_name_must_survive():
    model = parse("""(float[4] x) => (float[4] y, float[4] z, float[4] w) {
        a = Dropout(x) [named] y = Dropout(a) z = Dropout(y) b = Dropout(z) w = Neg(b) }""")
    expected = parse("""(float[4] x) => (float[4] y, float[4] z, float[4] w) {
        [named] y = Identity(x) z = Identity(y) w = Neg(z) }""")
    assert onnx.printer.to_text(strip(model).model) == onnx.printer.to_text(expected)


def test_what_others_use_or_nobody_used_stays():
    model = parse("""(float[4] x, float p) => (float[4] y) <float r = {0.5}, float spare = {1}, bool no = {0}> {
        idle = Neg(x) unread = Dropout(idle) q = Sigmoid(p) a = Dropout(x, q, no) b = Dropout(a, r) y = Mul(b, r) }""")
    stripped = strip(model).model
    assert op_types(stripped) == ["Neg", "Sigmoid", "Mul"]
    assert [each.name for each in stripped.graph.initializer] == ["r", "spare"]


@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize(
    ("opset", "kind"), [(6, "float"), (7, "double"), (9, "float16"), (10, "float"), (18, "double")]
)
def test_a_used_mask_keeps_everything(opset, kind, in_function):
    node = "Dropout<is_test = 1>" if opset < 7 else "Dropout"
    signature = f"({kind}[n, 2] x) => ({kind}[n, 2] y, {'bool' if opset >= 10 else kind}[n, 2] m)"
    body = f"{{ y, m = {node}(x) }}"
    model = parse(
        f"{signature} {{ y, m = f.F(x) }} def F(x) => (y, m) {body}" if in_function else signature + body, opset
    )
    x = np.array([[0, np.nan], [-np.inf, 2]], kind.replace("float", "float32") if kind == "float" else kind)
    stripped = strip(model).model
    # No runtime knows opset 6's `broadcast` any more, and the reference evaluator broadcasts without it.
    for node in every_node(stripped):
        if node.op_type == "Pow":
            del node.attribute[:]
    y, mask = (run if opset > 6 else run_reference)(stripped, x=x)
    np.testing.assert_array_equal(y, x)
    np.testing.assert_array_equal(mask, np.ones((2, 2), bool if opset >= 10 else x.dtype), strict=True)


def decorated(middle):
    """A model with something in every field, and weights of every type, small and large."""
    model = parse(f"""(float[4] x, seq(float[2]) s, optional(float[1]) o, map(int64, float) m, float[4] w) =>
        (float[4] y) <float[4] w = {{1, 2, 3, 4}}, float[4] a> {{ a = Add(x, w) {middle} }}
        def F<unused>(v) => (u) {{ u = Neg(v) }}""", 23, 11)  # fmt: skip
    model.MergeFrom(onnx.ModelProto(producer_name="p", producer_version="1", domain="d", model_version=7))
    graph, function = model.graph, model.functions[0]
    graph.node.append(
        helper.make_node("WindowSparse", ["x"], ["foreign"], domain="ai.onnxdrop.sparse", output_window=2)
    )
    graph.node.append(helper.make_node("Dropout", ["x"], ["theirs"], domain="com.example"))
    graph.node[-1].attribute.append(helper.make_attribute("empty", [], attr_type=onnx.AttributeProto.INTS))
    model.opset_import.extend([helper.make_opsetid("com.example", 3), helper.make_opsetid("ai.onnxdrop.sparse", 1)])
    function.overload = graph.node[-3].overload = "second"
    for each in (model, graph, function, graph.node[0], graph.input[0], graph.initializer[0], function.node[0]):
        each.doc_string = "words"
        each.metadata_props.add(key="k", value="v")
    for name, kind in TensorProto.DataType.items():
        if name not in ("UNDEFINED", "STRING"):
            for size in (8, 1 << 17):
                values = np.ones(size, helper.tensor_dtype_to_np_dtype(kind))
                graph.initializer.append(numpy_helper.from_array(values, f"{name}{size}"))
    graph.initializer.append(helper.make_tensor("text", TensorProto.STRING, [1], [b"\xff"]))
    values, indices = numpy_helper.from_array(X[:1], "sparse"), numpy_helper.from_array(np.array([2]))
    graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [4]))
    graph.quantization_annotation.add(tensor_name="a").quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="w")
    model.training_info.add().algorithm.name = "step"
    model.configuration.add(name="two", num_devices=2)
    # A field from a later IR version.
    graph.MergeFromString(b"\xf8\x07\x01")
    return model


def test_everything_else_is_kept_byte_for_byte(tmp_path):
    onnx.save(decorated("d = Dropout(a) y = f.F(d)"), tmp_path / "in.onnx")
    expected = decorated("y = f.F(a)").SerializeToString()
    for source in (tmp_path / "in.onnx", onnx.load(tmp_path / "in.onnx")):
        onnxdrop.strip(source).save(tmp_path / "out.onnx")
        assert (tmp_path / "out.onnx").read_bytes() == expected
        assert onnxdrop.strip(source).model.SerializeToString() == expected


def test_names_that_are_not_inputs_of_nodes_are_honoured():
    model = around(
        "b = Dropout(a, r) c = Dropout(b) e = Dropout(c) d = Dropout(e, r, t)", constants=R + ", bool t = {0}"
    )
    model.graph.quantization_annotation.add(tensor_name="b")
    model.graph.node[-2].device_configurations.add(configuration_id="c").sharding_spec.add(tensor_name="e")
    info = model.training_info.add()
    info.algorithm.CopyFrom(onnx.parser.parse_graph("step () => (bool n, float[4] g) { n = Not(t) g = Neg(c) }"))
    info.update_binding.add(key="t", value="n")
    result = onnxdrop.strip(model)
    assert op_types(result.model) == ["Neg", "Identity", "Dropout", "Abs"]
    assert "training updates" in result.report.kept[0].reason
    assert result.model.training_info[0].algorithm.node[1].input == ["b"]
    assert result.model.graph.node[2].device_configurations[0].sharding_spec[0].tensor_name == "b"


def test_unsorted_nodes_the_long_domain_name_and_a_sparse_switch():
    model = around('d = Dropout(a, "", t)', check=False)
    model.graph.node.reverse()
    model.graph.node[1].domain = model.opset_import[0].domain = "ai.onnx"
    empty = numpy_helper.from_array(np.zeros(0, bool), "t"), numpy_helper.from_array(np.zeros(0, np.int64))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*empty, [1]))
    stripped = onnxdrop.strip(model).model
    assert [(node.op_type, *node.input) for node in stripped.graph.node] == [("Abs", "a"), ("Neg", "x")]
    assert not stripped.graph.sparse_initializer


def test_a_local_function_named_dropout_and_overloads_are_told_apart():
    model = around(
        """b = f.Dropout:on(a, yes) d = f.Dropout:off(b, no)
        def Dropout(v, s) => (w) { w = Dropout(v, "", s) } def Dropout(v, s) => (w) { w = Dropout(v, "", s) }""",
        constants=CONSTANTS[1:-1],
        check=False,
    )
    model.functions[0].overload, model.functions[1].overload = "on", "off"
    result = strip(model)
    assert op_types(result.model) == ["Neg", "Dropout", "Dropout", "Abs", "Dropout", "Identity"]
    assert result.report.kept[0].place == "function f.Dropout:on"


def test_a_branch_that_the_caller_supplies_counts():
    model = around(
        """d = f.F<other = q() => (bool o) { o = Constant<value = bool {1}>() }>(a, s)
        def F<other>(v, c) => (w) { t = If(c) <else_branch: graph = @other,
            then_branch = p() => (bool o) { o = Constant<value = bool {0}>() }> w = Dropout(v, "", t) }""",
        inputs=", bool s",
        check=False,
    )
    assert [each.state for each in onnxdrop.strip(model).report.kept] == ["switchable"]


@pytest.mark.parametrize(("stored", "left"), [(0, 0), (1, 1)])
def test_an_initializer_that_a_body_lists_as_an_input_is_a_constant(stored, left):
    model = around(
        f"""n = Constant<value_int = 2>() d, e = Loop(n, "", a) <body = b(int64 i, bool c, float[4] v, bool t) =>
        (bool k, float[4] w, bool z) <bool t = {{{stored}}}>
        {{ k = Identity(c) w = Dropout(v, "", t) z = Identity(t) }}>""",
        opset=12,
        ir=3,
    )
    assert op_types(strip(model).model).count("Dropout") == left


def test_a_subgraph_forgets_the_type_of_an_outer_name_that_is_gone():
    model = around(
        """b = Dropout(a) d = If(s) <then_branch = p() => (float[4] o) <float[4] b, float[4] a> { o = Add(a, b) },
        else_branch = q() => (float[4] o) <float[4] b = {1, 2, 3, 4}, float[4] b> { o = Neg(b) }>""",
        inputs=", bool s",
    )
    branches = strip(model).model.graph.node[1].attribute
    assert [[info.name for info in each.g.value_info] for each in branches] == [["a"], ["b"]]


def test_a_function_that_calls_itself_is_an_error():
    model = around(
        "d = f.F(a) def F(v) => (w) { u = Dropout(v) w = f.G(u) } def G(v) => (w) { w = f.F(v) }", check=False
    )
    with pytest.raises(ModelError, match=r"function f\.[FG] calls itself"):
        onnxdrop.strip(model)


def test_long_chains_need_no_recursion():
    count = 3000
    switches = " ".join(f"t{index + 1} = Identity(t{index})" for index in range(count))
    dropouts = " ".join(f'a{index + 1} = Dropout(a{index}, "", t{count})' for index in range(count))
    model = around(f"a0 = Neg(a) {switches} {dropouts} d = Neg(a{count})", constants="bool t0 = {0}")
    assert op_types(onnxdrop.strip(model).model) == ["Neg", "Neg", "Neg", "Abs"]


def test_a_huge_constant_expression_is_not_evaluated():
    middle = 'c = ConstantOfShape(s) m = ReduceMax<keepdims = 0>(c) t = Cast<to = 9>(m) d = Dropout(a, "", t)'
    assert strip(around(middle, constants="int64[2] s = {1000000, 1000000}")).report.kept[0].state == "switchable"


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (15, "y, m, v = BatchNormalization<training_mode = 1>"),
        (9, "y, m, v, sm, sv = BatchNormalization"),
        (6, "y, m, v, sm, sv = BatchNormalization"),
    ],
)
def test_force_freezes_batch_normalization(opset, node):
    model = parse(
        f"""(float[2, 2] x) => (float[2, 2] y, float[2] v) <float[2] g = {{2, 2}}, float[2] b = {{0, 1}},
        float[2] mean = {{1, 2}}, float[2] var = {{4, 16}}> {{ {node}(x, g, b, mean, var) }}""",
        opset,
    )
    assert strip(model).model == model
    result = strip(model, force=True)
    assert result.report.frozen == 1
    y, variance = (run if opset > 6 else run_reference)(result.model, x=X.reshape(2, 2))
    np.testing.assert_allclose(y, [[0, -1], [2, 0.25]], atol=1e-4)
    np.testing.assert_array_equal(variance, [4, 16])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16])
def test_the_classic_variant_becomes_a_multiplication(dtype):
    kind = TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(np.dtype(dtype))).lower()
    model = parse(f"({kind}[4] x) => ({kind}[4] y) {{ y = Dropout(x) }}")
    live = onnxdrop.enable(model, rate=0.25, variant="classic", inputs=["ratio"]).model
    stripped = checked(onnxdrop.strip(live, force=True).model)
    assert b"onnxdrop" not in stripped.SerializeToString()
    np.testing.assert_array_equal(run_reference(stripped, x=X.astype(dtype))[0], (X * 0.75).astype(dtype), strict=True)


@pytest.mark.parametrize("shape", [(2, 11), (2, 16), (2, 0)])
def test_the_training_operators_become_what_they_are_when_inactive(shape):
    model = parse("(float[2, n] x, int64[2, 4] k) => (float[2, n] y, uint8[2, b] m) " + CONSTANTS + "{}", check=False)
    model.opset_import.append(ops.opset_import())
    model.graph.node.extend(
        [
            ops.dropout_mask("x", "r", "k", "no", "m"),
            ops.dropout_mask("x", "r", "k", "no", "private"),
            ops.dropout_apply("x", "r", "private", "no", "a"),
            ops.dropout_grad("a", "r", "k", "no", "y", variant="classic"),
        ]
    )
    stripped = strip(model).model
    assert [each.domain for each in stripped.opset_import] == [""]
    x, keys = np.ones(shape, np.float32), np.zeros((2, 4), np.int64)
    y, mask = run(stripped, x=x, k=keys)
    np.testing.assert_array_equal(y, x / 2)
    np.testing.assert_array_equal(mask, reference.dropout.dropout_mask(x, 0.5, keys, False), strict=True)


def test_a_dropout_without_an_input_is_an_error():
    with pytest.raises(ModelError, match="lacks an input"):
        onnxdrop.strip(around("d = Dropout()", check=False))
