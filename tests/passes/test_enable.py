import numpy as np
import onnx
import pytest

import onnxdrop
from onnxdrop import model_io, ops
from onnxdrop.errors import ModelError, OptionError
from onnxdrop.passes.enable import Wanted, switch_on
from onnxdrop.passes.sites import Site
from onnxdrop.passes.sites.choose import Basis, Choice
from onnxdrop.reference.dropout import dropout, keep_mask
from tests.passes.graphs import CONSTANTS, checked, every_node, op_types, parse, run, run_reference

ONES = np.ones(64, np.float32)
KEYS = np.array([[5, 6, 7, 2**62]])
PLAIN = "(float[64] x) => (float[64] y)"
LINEAR = """(float[n, 2] x) => (float[n, 2] y) <float[2, 2] w = {1, 2, 3, 4}, float r = {0.5}, bool yes = {1}>
    { h = Gemm(x, w) a = Relu(h) %s }"""


def enable(model, *arguments, **options):
    before = model.SerializeToString()
    result = onnxdrop.enable(model, *arguments, **options)
    assert model.SerializeToString() == before
    checked(result.model)
    assert result.model.graph.output == model.graph.output
    return result


def streamed(*numbers):
    stream = int(KEYS[0, 3])
    for number in numbers:
        stream = (stream * 1099511628211 + number + 1) % 2**64
    return np.array([[*KEYS[0, :3].tolist(), stream]], np.uint64).view(np.int64)


@pytest.mark.parametrize(
    ("opset", "node", "rate"),
    [
        (6, "Dropout<is_test = 1, ratio = 0.25>(a)", 0.25),
        (6, "Dropout(a)", 0.5),
        (7, "Dropout<ratio = 0.25>(a)", 0.25),
        (11, "Dropout<ratio = 0.1>(a)", 0.1),
        (12, "Dropout(a)", 0.5),
        (13, "Dropout(a, r, t)", 0.25),
        (22, "Dropout(a, r)", 0.25),
    ],
)
def test_any_opset_becomes_a_drop_in_that_survives_optimisation(opset, node, rate):
    constants = "r = Constant<value = double {0.25}>() t = Constant<value = bool {1}>()" if opset > 12 else ""
    model = parse(
        f"{PLAIN} {{ {constants} a = Transpose(x) d = {node} y = Transpose(d) }}", opset, 3 if opset < 9 else 10
    )
    result = enable(model)
    assert [(each.name, each.kind, each.rate) for each in result.report.sites] == [("d", "dropout", rate)]
    assert (result.model.graph.input, result.model.ir_version) == (model.graph.input, model.ir_version)
    session = onnxdrop.InferenceSession(result.model.SerializeToString())
    runs = np.array([session.run(None, {"x": ONES})[0] for _ in range(40)])
    assert len(np.unique(runs, axis=0)) > 35
    np.testing.assert_allclose(np.unique(runs), [0, 1 / (1 - rate)], rtol=1e-6)
    assert np.mean(runs == 0) == pytest.approx(rate, abs=0.06)


@pytest.mark.parametrize("variant", ["inverted", "classic", "alpha"])
@pytest.mark.parametrize("opset", [7, 9, 18])
def test_a_consumed_mask_is_the_one_that_was_applied(opset, variant):
    model = parse(
        f"(float[64] x) => (float[64] y, {'bool' if opset > 9 else 'float'}[64] m) {{ y, m = Dropout(x) }}", opset
    )
    live = enable(model, variant=variant, inputs=["keys", "active"]).model
    x = np.arange(-2, 62, dtype=np.float32)
    y, mask = run(live, x=x, keys=KEYS, active=True)
    np.testing.assert_array_equal(mask, keep_mask([64], 0.5, KEYS))
    np.testing.assert_array_equal(
        y, dropout(x, 0.5, KEYS, True, variant=["inverted", "classic", "alpha"].index(variant))
    )
    np.testing.assert_array_equal(run(live, x=x, keys=KEYS, active=False)[1], 1)


ROWS = "(float[64] x) => (float[3, 64] y) <int64 n = {3}, int64[2] s = {3, 64}, int64[1] z = {0}>"
REPEATED = {
    "Loop": """{ y = Loop(n, "") <body = b(int64 i, bool c) => (bool k, float[64] d) {
        k = Identity(c) d = Dropout(x) }> }""",
    "Scan": """{ e = Expand(x, s)
        y = Scan(e) <num_scan_inputs = 1, body = b(float[64] v) => (float[64] d) { d = Dropout(v) }> }""",
    "SequenceMap": """{ q = SequenceConstruct(x, x, x)
        p = SequenceMap(q) <body = b(float[64] v) => (float[64] d) { d = Dropout(v) }>
        y = ConcatFromSequence<axis = 0, new_axis = 1>(p) }""",
    "calls": """{ a = f.F(x, z) b = f.F(x, z) c = f.F(x, z) y = Concat<axis = 0>(a, b, c) }
        def F(v, z) => (w) { d = Dropout(v) w = Unsqueeze(d, z) }""",
}


@pytest.mark.parametrize("case", REPEATED)
def test_each_execution_has_its_own_stream(case):
    model = parse(ROWS + REPEATED[case])
    live = enable(model, inputs=["keys"]).model
    (y,) = run(live, x=ONES, keys=KEYS)
    np.testing.assert_array_equal(y, [dropout(ONES, 0.5, streamed(step), True) for step in range(3)])
    assert enable(live, inputs=["keys"]).model == live
    assert onnxdrop.strip(live, force=True).model == onnxdrop.strip(model).model


def test_streams_compose_through_a_call_in_a_branch_in_a_loop():
    model = parse(f"""{ROWS} {{ y = Loop(n, "") <body = b(int64 i, bool c) => (bool k, float[64] d) {{
        k = Identity(c) d = If(c) <then_branch = t() => (float[64] o) {{ o = f.F(x) }},
        else_branch = e() => (float[64] o) {{ o = Neg(x) }}> }}> }} def F(v) => (w) {{ w = Dropout(v) }}""")
    result = enable(model, inputs=["keys", "ratio", "active"])
    assert result.report.sites[0].place == "function f.F"
    (y,) = run(result.model, x=ONES, keys=KEYS, ratio=np.float32([0.25]), active=True)
    np.testing.assert_array_equal(y, [dropout(ONES, 0.25, streamed(step, 0), True) for step in range(3)])


def test_the_inputs_and_the_record_of_rates_are_a_stored_format():
    model = parse(f"{PLAIN} <float r = {{0.1}}> {{ a = Dropout(x, r) y = Dropout(a) }}")
    live = enable(model, "train", inputs=["active", "ratio", "keys"]).model
    assert [onnx.helper.printable_value_info(each) for each in live.graph.input[1:]] == [
        "%onnxdrop.keys[INT64, onnxdrop.partsx4]",
        "%onnxdrop.ratio[FLOAT, 2]",
        "%onnxdrop.active[BOOL, scalar]",
    ]
    assert {each.key: each.value for each in live.metadata_props} == {
        "onnxdrop.ratio": '{"version": 1, "sites": [0, 1], "rates": [0.1, 0.5]}'
    }
    (y,) = run(live, x=ONES, keys=KEYS, ratio=np.float32([0, 0.75]), active=True)
    np.testing.assert_array_equal(y, dropout(ONES, 0.75, KEYS, True, site=1))
    assert enable(live).model == enable(model).model


def test_only_train_mode_keeps_the_models_own_switch():
    model = parse('(float[64] x, bool s) => (float[64] y) { y = Dropout(x, "", s) }')
    result = enable(model, "train")
    trained = result.model
    assert not result.report.notices
    assert "--inputs active" in enable(parse(PLAIN + "{ y = Dropout(x) }"), "train").report.notices[0]
    assert run(trained, x=ONES, s=False)[0].all()
    assert not run(trained, x=ONES, s=True)[0].all()
    for source in (model, trained):
        assert not run(enable(source, "mc").model, x=ONES, s=False)[0].all()


def test_a_ratio_that_is_not_fixed_keeps_its_source():
    model = parse("(float[64] x, double p) => (float[64] y) { y = Dropout(x, p) }")
    result = enable(enable(model).model, inputs=["keys"])
    assert result.report.sites[0].rate is None
    np.testing.assert_array_equal(run(result.model, x=ONES, p=0.75, keys=KEYS)[0], dropout(ONES, 0.75, KEYS, True))
    with pytest.raises(ModelError, match="no one ratio"):
        enable(model, inputs=["ratio"])


def test_each_call_keeps_the_ratio_attribute_that_it_gives():
    model = parse(
        """(float[64] x) => (float[64] y, float[64] z) { y = f.F<p = 0.5>(x) z = f.F<p = 0.75>(x) }
        def F<p>(v) => (w) { d = Dropout<ratio: float = @p>(v) w = Abs(d) }""",
        11,
    )
    assert [each.max() for each in run(enable(model, inputs=["keys"]).model, x=ONES, keys=KEYS)] == [2, 4]
    assert onnxdrop.strip(enable(model).model, force=True).model == onnxdrop.strip(model).model


def test_batch_normalization_is_frozen_for_mc_only():
    model = parse("""(float[2, 2] x) => (float[2, 2] y) <float[2] one = {1, 1}, float[2] zero = {0, 0},
        float[2] mean = {0, 0}, float[2] var = {1, 1}> {
        b, m, v = BatchNormalization<training_mode = 1, epsilon = 0.0>(x, one, zero, mean, var) y = Dropout(b) }""")
    x = np.float32([[1, 2], [3, 4]])
    frozen, training = enable(model, rate=0), enable(model, "train", rate=0)
    np.testing.assert_allclose(run(frozen.model, x=x)[0], x)
    np.testing.assert_allclose(run(training.model, x=x)[0], [[-1, -1], [1, 1]])
    assert (frozen.report.frozen, training.report.frozen) == (1, 0)
    assert "froze 1" in frozen.report.notices[-1]


def test_a_new_site_is_declared_rewires_only_its_consumer_and_comes_out_again():
    model = parse(LINEAR % "y = Gemm(a, w) other = Neg(a)")
    result = enable(model, sites="head=0.2")
    (site,) = result.report.sites
    assert (site.kind, site.rate) == ("head", 0.2)
    assert [node.input[0] for node in result.model.graph.node[-3:]] == ["a", site.name, "a"]
    assert onnx.helper.make_tensor_value_info(site.name, 1, ["n", 2]) in result.model.graph.value_info
    assert onnxdrop.strip(result.model, force=True).model == model


def test_a_site_on_quantised_values_comes_out_again(monkeypatch):
    model = parse("""(float[64] x) => (float[64] y) <float s = {0.25}, uint8 z = {8}> {
        q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }""")
    site = Site("q", ("y",), "head", 0.5, quantization=("s", "z"))
    choice = Choice(sites=(site,), existing=False, existing_rate=None, notices=(), basis=Basis("head=0.5"))
    monkeypatch.setattr("onnxdrop.passes.enable.choose_sites", lambda *_: choice)
    with pytest.raises(ModelError, match="would clip what dropout keeps"):
        enable(model)
    live = switch_on(model_io.load(model), Wanted(inputs=("keys",), keep_clipped=True)).model
    np.testing.assert_array_equal(run(live, x=ONES, keys=KEYS)[0], dropout(ONES, 0.5, KEYS, True))
    assert onnxdrop.strip(live, force=True).model == model


def test_a_site_that_a_subgraph_reads():
    model = parse(LINEAR % """y = If(yes) <then_branch = t() => (float[n, 2] o) { o = Neg(a) },
        else_branch = e() => (float[n, 2] o) { o = Neg(x) }>""")  # fmt: skip
    live = enable(model, sites="a=0.5", inputs=["keys"]).model
    x = np.ones((9, 2), np.float32)
    np.testing.assert_array_equal(run(live, x=x, keys=KEYS)[0], dropout(run(model, x=x)[0], 0.5, KEYS, True))


def test_sites_without_existing_switch_the_models_own_off():
    model = parse(LINEAR % "d = Dropout(a, r, yes) y = Gemm(d, w)")
    result = enable(model, sites="head=0")
    assert "removed 1 of the model's own" in result.report.notices[-1]
    np.testing.assert_array_equal(run(result.model, x=np.float32([[1, 1]]))[0], [[22, 32]])
    assert [each.site for each in enable(model, sites="existing,h").report.sites] == [0, 1]


def test_dropout_with_ratio_0_does_not_count_as_the_models_own():
    model = parse(LINEAR % "z = Sub(r, r) d = Dropout(a, z, yes) y = Gemm(d, w)")
    assert all(each.rate > 0 for each in enable(model).report.sites)
    assert "drops nothing" in enable(model, sites="existing").report.notices[-1]
    assert [each.name for each in enable(model, rate=0.3).report.sites] == ["d"]


def test_nodes_built_by_hand_keep_their_sites_unless_only_keys_told_them_apart():
    model = parse("(float[64] x, int64[1, 4] j, int64[1, 4] k) => (float[64] y)" + CONSTANTS + "{}", check=False)
    model.opset_import.append(ops.opset_import())
    model.graph.node.extend(
        [
            ops.dropout("x", "r", "j", "no", "a", site=7),
            ops.dropout("a", "r", "k", "no", "b", site=7),
            ops.dropout_grad("b", "r", "j", "no", "y", site=7),
        ]
    )
    nodes = [node for node in every_node(enable(model, inputs=["keys"]).model) if node.domain]
    assert [(node.attribute[0].i, *node.input[2:]) for node in nodes] == [
        (site, "onnxdrop.keys", "onnxdrop.active") for site in (7, 0, 7)
    ]


def test_a_portable_model_stays_portable_and_strips_clean():
    model = parse(ROWS + REPEATED["calls"])
    live = enable(enable(model, portable=True).model, inputs=["keys"]).model
    assert "Seed" not in op_types(live) + [each.name for each in live.functions]
    (y,) = onnx.reference.ReferenceEvaluator(live).run(None, {"x": ONES, "onnxdrop.keys": KEYS})
    np.testing.assert_array_equal(y, run(live, x=ONES, keys=KEYS)[0])
    assert onnxdrop.strip(live, force=True).model == onnxdrop.strip(model).model


def test_the_first_ir_versions_get_an_opset():
    model = parse(f"{PLAIN} {{ y = Dropout(x) }}", 1, 2, check=False)
    del model.opset_import[:]
    live = enable(model, inputs=["keys"]).model
    assert [(each.domain, each.version) for each in live.opset_import] == [("", 1), ("ai.onnxdrop", 1)]
    assert run_reference(onnxdrop.strip(live, force=True).model, x=ONES)[0].all()


@pytest.mark.parametrize(
    ("text", "options", "error", "message"),
    [
        ("{ d = Dropout(x) y = Neg(x) }", {}, ModelError, "no dropout reaches an output.*'d'"),
        ("{ d = Dropout(x) s = Shape(d) y = Reshape(x, s) }", {}, ModelError, "no dropout reaches an output"),
        ("{ y, z = f.F(x) } def F(v) => (a, b) { a = Neg(v) b = Dropout(v) }", {}, ModelError, "no dropout reaches"),
        ("<float r = {1}> { y = Dropout(x, r) }", {}, ModelError, "has the ratio 1.0.*--rate"),
        ("{ e = Cast<to = 17>(x) d = Dropout(e) y = Cast<to = 1>(d) }", {}, ModelError, "float8e4m3fn"),
        ('{ "onnxdrop.keys" = Neg(x) y = Dropout("onnxdrop.keys") }', {}, ModelError, "uses the name"),
        ("{ y = Dropout(x) }", {"rate": 1}, OptionError, "rate"),
        ("{ y = Dropout(x) }", {"rate": float("nan")}, OptionError, "rate"),
        ("{ y = Dropout(x) }", {"mode": "eval"}, OptionError, "mode must be one of mc, train"),
        ("{ y = Dropout(x) }", {"variant": "beta"}, OptionError, "variant must be"),
        ("{ y = Dropout(x) }", {"inputs": ["seed"]}, OptionError, "keys, ratio, active"),
    ],
)
def test_refusals(text, options, error, message):
    with pytest.raises(error, match=message):
        onnxdrop.enable(parse(PLAIN + text, 22), **options)
