"""Each kind of site, on graphs small enough to read."""

import random
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper

import onnxdrop
from onnxdrop.passes.sites import survey_sites

IMAGE = "float[n, 8, 6, 6] x"
ROWS = "float[n, 8] x"
BYTES = {"Q": np.ones((8, 8), np.uint8), "ZERO": np.uint8(0), "MIDDLE": np.uint8(128)}


def found(model, *kinds):
    return [f"{s.kind} {s.tensor}" for s in survey_sites(model, False).sites if not kinds or s.kind in kinds]


@pytest.mark.parametrize("pre_norm", [False, True])
def test_a_transformer_with_everything_spelled_out(transformer, pre_norm):
    survey = survey_sites(transformer(pre_norm=pre_norm), False)
    inner = [("attention", "probs"), ("attention-out", "attended"), ("hidden", "gelu"), ("ffn", "ffn")]
    assert [(site.kind, site.tensor, site.block) for site in survey.sites] == [
        ("embedding", "h0", None),
        *((kind, f"{name}_h{block + 1}", block) for block in (0, 1) for kind, name in inner),
        ("head", "h2", None),
    ]
    branch = ("mean_n1_h1", "off_n1_h1") if pre_norm else ("q_h1", "k_h1", "v_h1")
    assert survey.sites[0].consumers == (*branch, "mid_h1")
    assert survey.family == f"{'pre' if pre_norm else 'post'}-norm transformer"


def test_names_and_the_order_of_nodes_do_not_matter(transformer):
    model = transformer()
    before = survey_sites(model, False)
    aliases = {name: f"t{index}" for index, node in enumerate(model.graph.node[:-1]) for name in node.output}
    nodes = [
        helper.make_node(
            node.op_type, *([aliases.get(name, name) for name in side] for side in (node.input, node.output))
        )
        for node in model.graph.node
    ]
    for node, old in zip(nodes, model.graph.node, strict=True):
        node.attribute.extend(old.attribute)
    random.Random(0).shuffle(nodes)
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    after = survey_sites(model, False)
    assert {(s.kind, s.tensor, s.block) for s in after.sites} == {
        (s.kind, aliases[s.tensor], s.block) for s in before.sites
    }
    assert after.shares == before.shares
    assert after.shares[0].work


@pytest.mark.parametrize(
    "activation",
    [
        "a = Relu (h)",
        "a = Max (h, S)",
        "a = Sigmoid (h)",
        "g = Sigmoid (h) a = Mul (h, g)",
        "s = Softplus (h) t = Tanh (s) a = Mul (h, t)",
        "p = Add (h, S) c = Clip (p, S1, S2) m = Mul (h, c) a = Div (m, S2)",
        "c = Pow (h, S) u = Add (h, c) t = Tanh (u) o = Add (t, S) f = Mul (h, S) a = Mul (f, o)",
        "r = Relu (h) a = Mul (r, r)",
        "g = Sigmoid (h) s = Mul (h, g) u = MatMul (x, W1) a = Mul (s, u)",
        "g, u = Split <axis = 1> (h) s = Sigmoid (g) a = Mul (u, s)",
        "n = BatchNormalization (h, B, B, B, B) a = Selu (n)",
        "w = Cast <to = 10> (h) r = Relu (w) a = Cast <to = 1> (r)",
        "a = com.microsoft.BiasGelu (h, B)",
    ],
)
def test_hidden_comes_after_the_whole_activation(build, activation):
    assert found(build(f"h = Gemm (x, W, B) {activation} y = MatMul (a, W)", ROWS)) == ["hidden a", "head a"]


def test_an_activation_on_the_way_out_is_not_hidden(build):
    assert found(build("h = Gemm (x, W, B) y = Sigmoid (h)", ROWS)) == ["head x"]


def test_hidden_comes_before_a_normalisation(build):
    body = "h = Gemm (x, W) a = Relu (h) p = Pow (a, S) m = ReduceMean (p) n = Div (a, m) y = Gemm (n, W)"
    hidden, head = survey_sites(build(body, ROWS), False).sites
    assert (hidden.tensor, hidden.consumers, head.tensor) == ("a", ("p", "n"), "n")


@pytest.mark.parametrize(
    "length",
    [
        "r = ReduceL2 (h) d = Clip (r, S)",
        "s = Mul (h, h) r = ReduceSum (s) c = Max (r, S) d = Sqrt (c)",
        "s = Pow (h, S) r = ReduceMean (s) q = QuantizeLinear (r, S, ZERO) v = DequantizeLinear (q, S) d = Sqrt (v)",
    ],
)
def test_the_divisor_of_a_normalisation_is_no_site(build, length):
    assert found(build(f"h = Gemm (x, W) {length} n = Div (h, d) y = Gemm (n, W)", ROWS, **BYTES)) == ["head n"]


def test_the_expectation_over_a_detectors_bins_is_no_head(build):
    body = "c = Conv (x, K) a = Relu (c) bins = Conv (a, P) p = Softmax (bins) t = Transpose (p) y = Conv (t, P)"
    assert found(build(body, IMAGE), "head") == ["head a"]


def test_the_layer_after_attention_pooling_is_the_head(build):
    body = "s = MatMul (x, W) p = Softmax (s) m = Mul (p, x) r = ReduceSum (m) y = MatMul (r, W)"
    assert found(build(body)) == ["head r"]


def test_hidden_lies_between_recurrent_layers(build):
    body = "s = GRU (x, W1, W2) t = Squeeze (s) u, h = GRU (t, W1, W2) y = MatMul (h, W)"
    assert found(build(body)) == ["hidden t", "head h"]


def test_a_reader_of_the_shape_is_no_consumer(build):
    model = build("h = Gemm (x, W) a = Relu (h) s = Shape (a) m = Gemm (a, W) y = Reshape (m, s)", ROWS)
    assert {site.consumers for site in survey_sites(model, False).sites} == {("m",)}


def test_each_output_has_a_head_but_features_do_not(build):
    body = "h = Gemm (x, W) a = Relu (h) y = Gemm (a, W1) z = Gemm (a, W2) unused = Gemm (a, W3)"
    *_, head = sites = survey_sites(build(body, ROWS, "h, y, z"), False).sites
    assert [site.kind for site in sites] == ["hidden", "head"]
    assert (head.tensor, head.consumers) == ("a", ("y", "z"))


def test_wide_and_deep_is_two_heads_and_no_residual(build):
    body = "h = Gemm (x, W) a = Relu (h) deep = Gemm (a, W) wide = Gemm (x, W) y = Add (deep, wide)"
    assert found(build(body, ROWS), "head", "ffn") == ["head x", "head a"]


def test_the_end_of_a_residual_branch_is_no_head(build):
    assert found(build("h = Gemm (x, W) a = Relu (h) f = Gemm (a, W) y = Add (x, f)", ROWS)) == ["hidden a", "ffn f"]


ATTENTION = (
    'q = MatMul (x, W) s = Einsum <equation = "nid,njd->nij"> (q, x) {softmax} c = MatMul (p, x) o = MatMul (c, W)'
)
PLAIN_ATTENTION = ATTENTION.format(softmax="p = Softmax (s)")


@pytest.mark.parametrize(
    "softmax",
    [
        "e = Exp (s) t = ReduceSum (e) p = Div (e, t)",
        "w = Cast <to = 1> (s) m = Softmax (w) p = Cast <to = 10> (m)",
        "m = Softmax (s) bad = IsNaN (m) p = Where (bad, S, m)",
    ],
)
def test_attention_is_what_the_values_are_weighed_by(build, softmax):
    model = build(ATTENTION.format(softmax=softmax) + " y = Add (x, o)")
    assert found(model) == ["embedding x", "attention p", "attention-out o"]


@pytest.mark.parametrize("sums", ["t = Add (o, f) y = Add (t, x)", "t = Add (x, o) y = Add (t, f)"])
def test_a_parallel_block_has_both_branches(build, sums):
    model = build(f"{PLAIN_ATTENTION} u = MatMul (x, W) a = Relu (u) f = MatMul (a, W) {sums}")
    assert found(model, "attention-out", "ffn", "head") == ["attention-out o", "ffn f"]
    assert {site.block for site in survey_sites(model, False).sites} == {None, 0}


def test_cross_attention_shares_a_block_with_the_ffn_after_it(build):
    def ffn(x, y):
        return f"u{y} = MatMul ({x}, W) a{y} = Relu (u{y}) f{y} = MatMul (a{y}, W) {y} = Add ({x}, f{y})"

    cross = (
        "k = MatMul (memory, W) r = MatMul (z, k) w = Softmax (r) v = MatMul (w, k) b = MatMul (v, W) d = Add (z, b)"
    )
    body = f"{PLAIN_ATTENTION} e = Add (x, o) {ffn('e', 'memory')} {cross} {ffn('d', 'y')}"
    sites = survey_sites(build(body, "float[n, 8, 8] x, float[n, 8, 8] z"), False).sites
    assert [site.block for site in sites] == [None, None, 0, 0, 0, 0, 1, 1, 1, 1]


def test_a_low_rank_adapter_is_part_of_its_branch(build):
    model = build(f"{PLAIN_ATTENTION} l = MatMul (c, W) r = MatMul (l, W) t = Add (o, r) y = Add (t, x)")
    assert found(model, "attention-out", "ffn") == ["attention-out t"]


def test_an_embedding_without_attention(build):
    body = "e = Gather (T, ids) t = Transpose <perm = [1, 0, 2]> (e) s, h = LSTM (t, W1, W2) y = MatMul (h, W)"
    assert found(build(body, "int64[n, 5] ids")) == ["embedding t", "head h"]


@pytest.mark.parametrize(
    ("body", "shared"),
    [
        ("c = Conv (x, K) a = Relu (c)", (2, 3)),
        ("c = Conv (x, L) a = Relu (c)", (2,)),
        ("c = ConvTranspose (x, K) n = BatchNormalization (c, B, B, B, B) p = MaxPool (n) a = Relu (p)", (2, 3)),
        ("c = Conv (x, K) t = Transpose <perm = [0, 2, 3, 1]> (c) b = Add (t, B) a = Relu (b)", (1, 2)),
        ("c = Conv (x, P) s = Squeeze <axes = [2]> (c) t = Transpose <perm = [0, 2, 1]> (s) a = Relu (t)", (1,)),
        (
            "c = Conv (x, K) g = Reshape (c, B) n = InstanceNormalization (g, B, B) r = Reshape (n, B) a = Relu (r)",
            (2, 3),
        ),
        ('a = com.microsoft.FusedConv <activation = "Relu"> (x, K)', (2, 3)),
        ("c = com.microsoft.NhwcConv (x, K) a = Relu (c)", (1, 2)),
    ],
)
def test_conv_shares_one_draw_over_a_channel(build, body, shared):
    conv, head = survey_sites(build(f"{body} y = Conv (a, P)", IMAGE, opset=11), False).sites
    assert (conv.kind, conv.tensor, conv.shared_axes) == ("conv", "a", shared)
    assert (head.kind, head.shared_axes) == ("head", ())


def test_channels_that_a_reshape_hides_are_reported(build):
    body = "c = Conv (x, K) r = Reshape (c, B) a = Relu (r)"
    assert found(build(f"{body} y = MatMul (a, W)", IMAGE)) == ["hidden a", "head a"]
    survey = survey_sites(build(f"{body} y = Conv (a, P)", IMAGE), False)
    assert [site.kind for site in survey.sites] == ["head"]
    assert "hides the channels of 1 conv site" in survey.notices[0]


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("vgg19", {"conv": 16, "hidden": 2, "head": 1}),
        ("resnet50", {"conv": 49, "head": 1}),
        ("inception_v1", {"conv": 57, "head": 1}),
        ("squeezenet", {"conv": 25, "head": 1}),
    ],
)
def test_the_classifiers_that_onnx_ships(name, wanted):
    model = onnx.load(Path(onnx.__file__).parent / f"backend/test/data/light/light_{name}.onnx")
    survey = survey_sites(model, False)
    assert Counter(site.kind for site in survey.sites) == wanted
    assert survey.family == "convolutional net with a pooled head"


def test_a_gate_is_no_site_and_a_wide_kernel_no_head(build):
    body = "c = Conv (x, K) a = Relu (c) p = GlobalAveragePool (a) e = Conv (p, P) g = Sigmoid (e) m = Mul (a, g)"
    assert found(build(f"{body} y = Conv (m, K)", IMAGE)) == ["conv a"]


def test_a_residual_unit_is_one_block_and_a_long_skip_joins_none(build):
    def unit(x, y, skip):
        return (
            f"c{y} = Conv ({x}, K) a{y} = Relu (c{y}) d{y} = Conv (a{y}, K) s{y} = Add (d{y}, {skip}) {y} = Relu (s{y})"
        )

    body = f"c = Conv (x, K) stem = Relu (c) p = Conv (stem, P) {unit('stem', 'u', 'p')} {unit('u', 'v', 'u')}"
    survey = survey_sites(build(f"{body} e = Conv (v, K) long = Add (e, stem) y = Conv (long, K)", IMAGE), False)
    assert [(s.tensor, s.block) for s in survey.sites] == [("stem", 0), ("au", 1), ("u", 1), ("av", 2), ("v", 2)]


def test_window_sparse_layers_with_weights_as_inputs(build):
    layer = "ai.onnxdrop.sparse.WindowSparse <output_window = 8>"
    body = f"h = {layer} (x, w, start, start, b) a = Relu (h) y = {layer} (a, w, start, start, b)"
    survey = survey_sites(build(body, f"{ROWS}, float[64, 64] w, float[64] b, int64[n] start"), False)
    assert [(site.kind, site.tensor) for site in survey.sites] == [("hidden", "a"), ("head", "a")]
    assert survey.shares[0].work == pytest.approx(64 / (64 + 8 + 64))


def test_dense_layers_with_weights_as_inputs(build):
    body = "m = MatMul (x, w) h = Add (m, b) a = Tanh (h) y = Gemm (a, v)"
    assert found(build(body, f"{ROWS}, float[8, 8] w, float[8] b, float[8, k] v")) == ["hidden a", "head a"]


def test_dynamic_quantisation_gets_dropout_before_the_quantiser(build):
    def layer(x, y):
        return f"""q{y}, s{y}, z{y} = DynamicQuantizeLinear ({x}) i{y} = MatMulInteger (q{y}, Q, z{y}, ZERO)
            f{y} = Cast <to = 1> (i{y}) m{y} = Mul (s{y}, S) {y} = Mul (f{y}, m{y})"""

    sites = survey_sites(build(f"{layer('x', 'h')} a = Relu (h) {layer('a', 'y')}", ROWS, **BYTES), False).sites
    assert [(s.kind, s.tensor, s.consumers) for s in sites] == [("hidden", "a", ("qy",)), ("head", "a", ("qy",))]


@pytest.mark.parametrize(("zero", "hidden"), [("ZERO", ["hidden a"]), ("MIDDLE", [])])
def test_a_relu_folded_into_a_quantiser_is_seen(build, zero, hidden):
    body = f"""w = DequantizeLinear (Q, S, ZERO) h = MatMul (x, w)
        q = QuantizeLinear (h, S, {zero}) a = DequantizeLinear (q, S, {zero}) y = MatMul (a, w)"""
    assert found(build(body, ROWS, **BYTES)) == [*hidden, "head a"]


@pytest.mark.parametrize(("zero", "hidden"), [("ZERO", ["hidden a"]), ("MIDDLE", [])])
def test_a_relu_folded_into_an_integer_layer_is_seen(build, zero, hidden):
    body = f"""q = QuantizeLinear (x, S) h = com.microsoft.QGemm (q, S, ZERO, Q, S, ZERO, "", S, {zero})
        a = DequantizeLinear (h, S, {zero}) y = MatMul (a, W)"""
    assert found(build(body, ROWS, **BYTES)) == [*hidden, "head a"]


INTEGER_MLP = """q = QuantizeLinear (x, STEP, ZERO) h = QLinearMatMul (q, STEP, ZERO, EYE, ONE, ZERO, {}, ZERO)
    f = Flatten (h) o = QLinearMatMul (f, STEP, ZERO, EYE, ONE, ZERO, STEP, ZERO)
    y = DequantizeLinear (o, STEP, ZERO)"""
GRID = {"STEP": np.float32(0.25), "ONE": np.float32(1), "ZERO": np.uint8(0), "EYE": np.eye(8, dtype=np.uint8)}


@pytest.mark.parametrize(("rate", "values"), [(0, {20}), (0.5, {0, 40}), (0.75, {0, 255 / 4})])
def test_a_site_between_integer_operators_is_quantised_again(build, rate, values):
    model = build(INTEGER_MLP.format("STEP"), ROWS, "float[n, 8] y", **GRID)
    assert found(model) == ["hidden h", "head f"]
    live = onnxdrop.enable(model, rate=rate).model
    onnx.checker.check_model(live, full_check=True)
    (y,) = onnxdrop.InferenceSession(live.SerializeToString()).run(None, {"x": np.full((50, 8), 20, np.float32)})
    assert set(y.flat) == values


def test_integer_operators_with_a_computed_scale_say_what_they_hide(build):
    survey = survey_sites(build(f"s = Abs (STEP) {INTEGER_MLP.format('s')}", ROWS, **GRID), False)
    assert not survey.sites
    assert any("integer operators hide 1 head site" in notice for notice in survey.notices)


def test_fused_operators_say_what_they_hide(build):
    body = """e, m = com.microsoft.EmbedLayerNormalization (ids, ids, T, T, T, B, B)
        c = com.microsoft.Attention <num_heads = 1> (e, W, B, m) o = MatMul (c, W)
        n = com.microsoft.SkipLayerNormalization (e, o, B, B, B)
        u = MatMul (n, W) a = com.microsoft.FastGelu (u, B) f = MatMul (a, W)
        y = com.microsoft.SkipLayerNormalization (f, n, B, B)"""
    model = build(body, "int32[n, 5] ids")
    assert found(model) == ["embedding e", "attention-out o", "hidden a", "ffn f"]
    attention, bias = survey_sites(model, False).notices
    assert "Attention hides 1 attention site" in attention
    assert "bias of 1 residual branch " in bias


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("y = local.F (x, W)", "inline_local_functions"),
        ("y = com.microsoft.nchwc.Conv (x, K)", "nchwc::Conv has weights but is unknown"),
        ("y = SequenceMap (x) <body = a (i) => (t) { t = MatMul (i, W) }>", "subgraphs of SequenceMap"),
    ],
)
def test_layers_out_of_sight_are_reported(build, body, words):
    function = '<domain: "local", opset_import: ["": 17]> F (a, w) => (b) { b = MatMul (a, w) }'
    (notice,) = survey_sites(build(body, f"{ROWS}, bool c", functions=function), False).notices
    assert words in notice


def test_weights_are_not_read(transformer):
    model = transformer()
    before = survey_sites(model, False)
    for tensor in model.graph.initializer:
        tensor.ClearField("raw_data")
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="missing.bin")
    assert survey_sites(model, False) == before


def test_the_steps_taken_grow_in_line_with_the_graph(transformer):
    def steps(model):
        count = 0

        def tick(frame, event, argument):
            nonlocal count
            count += 1

        sys.setprofile(tick)
        try:
            survey_sites(model, False)
        finally:
            sys.setprofile(None)
        return count

    assert steps(transformer(64)) < 8.2 * steps(transformer(8))


OPS = """Add Mul MatMul Gemm Conv Relu Softmax Transpose Reshape Squeeze Unsqueeze
    Gather Div Cast QuantizeLinear Dropout Einsum LSTM"""


@given(
    st.lists(st.tuples(st.sampled_from(OPS.split()), st.lists(st.integers(0, 6), max_size=3)), min_size=1, max_size=14)
)
def test_any_graph_gives_sites_that_exist(build, steps):
    names, lines = ["W", "K", "x"], []
    for index, (op, sources) in enumerate(steps):
        lines.append(f"t{index} = {op} ({', '.join(names[-1 - each % len(names)] for each in sources)})")
        names.append(f"t{index}")
    model = build(" ".join(lines), outputs=names[-1])
    reads = {node.output[0]: node.input for node in model.graph.node}
    for site in survey_sites(model, False).sites:
        assert site.consumers
        assert all(site.tensor in reads[name] for name in site.consumers)
