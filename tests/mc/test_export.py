import json
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

import onnxdrop
from benchmarks.timing import run_measured
from onnxdrop import mc_export
from onnxdrop.engine.plan import Plan
from onnxdrop.errors import ModelError
from tests.mc.graphs import INDEPENDENT, MIXING, by_position, classifier, ints, model, normal


def assert_matches(source, feeds, portable=False, samples=6, seed=3, **options):
    exported = mc_export(source, samples=samples, seed=seed, portable=portable, **options).model
    onnx.checker.check_model(exported, full_check=True)
    data = exported.SerializeToString()
    session = onnxruntime.InferenceSession(data) if portable else onnxdrop.InferenceSession(data)
    actual = dict(zip([each.name for each in session.get_outputs()], session.run(None, feeds), strict=True))
    expected = {
        f"{name}.{field}": value
        for name, estimate in by_position(source, samples, seed, **options).run(feeds).items()
        for field, value in estimate.fields().items()
        if field != "samples_used"
    }
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert actual[name].shape == value.shape, name
        np.testing.assert_allclose(actual[name], value, rtol=2e-4, atol=2e-5, err_msg=name)
    return exported


@pytest.mark.parametrize("name", INDEPENDENT)
def test_every_plan_exports(name):
    source, plan = INDEPENDENT[name]
    assert_matches(source, {"x": normal(3, 4, 6)})
    report = mc_export(source, task="regression").report
    alone = name == "dynamic quantisation"
    assert (report.plan, report.rows, len(report.notices)) == (plan, "alone" if alone else "independent", alone)


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("shape", ["batch, 3, h, w", "batch, 3, 4, 4", "1, 3, 4, 4"])
@pytest.mark.parametrize("folded", ["Identity(c)", "BatchNormalization(c, v, v, v, v)", "Mul(c, m)", "Add(c, m)"])
def test_a_convolution_may_be_the_last_thing_before_the_samples(folded, shape, portable):
    source = model(
        f"""net (float[{shape}] x) => (float[a, 2, b, c] y) {{
        c = Conv(x, first) f = {folded} d = Dropout(f, ratio) y = Conv(d, last) }}""",
        ratio=np.float32(0.3),
        first=(4, 3, 1, 1),
        last=(2, 4, 1, 1),
        v=np.float32([1, 2, 3, 4]),
        m=(4, 1, 1),
    )
    assert_matches(source, {"x": normal(1, 3, 4, 4)}, portable, task="regression")


@pytest.mark.parametrize("name", MIXING)
def test_graphs_that_mix_rows_export(name):
    assert_matches(MIXING[name][0], {"x": normal(3, 6)})


@pytest.mark.parametrize("capacity", [1, 8, 12])
@pytest.mark.parametrize("name", ["heads merged into the batch", "reshape to a computed shape", "the first token"])
def test_any_number_of_samples_at_a_time(monkeypatch, name, capacity):
    monkeypatch.setattr(Plan, "capacity", lambda *_: capacity)
    assert_matches(INDEPENDENT[name][0], {"x": normal(2, 4, 6)})


def test_an_export_s_memory_does_not_grow_with_the_samples(tmp_path):
    source = model("g (float[N,8,H,W] x) => (float[N,8,H,W] logits) { logits = Dropout(x) }")
    script = """import sys, numpy, onnxdrop
onnxdrop.InferenceSession(sys.argv[1]).run(None, {"x": numpy.ones((2, 8, 128, 128), "f")})"""
    peaks = []
    for samples in (90, 400):
        mc_export(source, samples=samples).save(tmp_path / "mc.onnx")
        peaks.append(run_measured([sys.executable, "-c", script, tmp_path / "mc.onnx"])[1])
    # The samples of the second are 400 MB.
    assert peaks[1] < peaks[0] + 30e6


@pytest.mark.parametrize("opset", [9, 11, 13, 18])
@pytest.mark.parametrize(
    ("ending", "classes", "task"),
    [
        ("y = Softmax(z)", 5, "auto"),
        ("y = LogSoftmax(z)", 5, "auto"),
        ("y = Sigmoid(z)", 5, "auto"),
        ("y = Sigmoid(z)", 1, "auto"),
        ("y = Identity(z)", 1, "classification"),
        ("y = Identity(z)", 5, "multilabel"),
        ("y = Identity(z)", 5, "embedding"),
    ],
)
def test_every_task_at_every_opset(ending, classes, task, opset):
    assert_matches(classifier(ending, "y", classes, opset=opset), {"x": normal(4, 6)}, task=task)


@pytest.mark.parametrize("task", ["classification", "regression", "embedding"])
@pytest.mark.parametrize(
    ("batch", "ending", "shape", "columns", "rows"),
    [
        ("1", "y = Squeeze(z)", "[4]", 4, [1]),
        ("1", "y = Squeeze(z)", "", 1, [1]),
        ("1", "p = Softmax(z) y = Squeeze(p)", "[4]", 4, [1]),
        ("3", "y = ReduceMean<keepdims=0>(z, first)", "[4]", 4, [3]),
        ("N", "y = Squeeze(z)", "[N,4]", 4, [1, 3]),
        ("N", "y = Squeeze(z)", "[4]", 4, [1, 3]),
        ("N", "y = Squeeze(z)", "[N]", 1, [1, 3]),
        ("N", "y = ReduceMean<keepdims=0>(z, first)", "[4]", 4, [3]),
    ],
)
def test_an_output_without_its_row_axis_keeps_its_classes(batch, ending, shape, columns, rows, task):
    graph = f"g (float[{batch},6] x) => (float{shape} y) {{ d = Dropout(x) z = MatMul(d, w) {ending} }}"
    source = model(graph, w=(6, columns), first=ints(0))
    for count in rows:
        assert_matches(source, {"x": normal(count, 6)}, task=task)


def test_a_model_of_one_vector_keeps_its_classes():
    source = model("g (float[6] x) => (float[3] logits) { d = Dropout(x) logits = MatMul(d, w) }", w=(6, 3))
    assert_matches(source, {"x": normal(6)})


def test_segmentation_of_any_size():
    source = model(
        "g (float[N,2,H,W] x) => (float[N,3,H,W] logits) { d = Dropout(x) logits = Conv(d, w) }", w=(3, 2, 1, 1)
    )
    assert_matches(source, {"x": normal(2, 2, 5, 7)})


def test_rows_on_the_second_axis():
    source = model(
        "g (float[time,batch,6] x) => (float[time,batch,3] logits) { d = Dropout(x) logits = MatMul(d, w) }", w=(6, 3)
    )
    assert_matches(source, {"x": normal(5, 2, 6)})


def test_a_reshape_that_only_fits_the_example_length_is_not_trusted():
    source = model(
        "g (float[N,L] x) => (float[N,?] y) { d = Dropout(x) r = Reshape(d, a) t = Tanh(r) y = Reshape(t, b) }",
        a=ints(-1, 32), b=ints(-1, 32),
    )  # fmt: skip
    exported = mc_export(source, samples=4)
    mean = onnxdrop.InferenceSession(exported.model.SerializeToString()).run(["y.mean"], {"x": normal(2, 16)})[0]
    assert (mean.shape, exported.report.plan) == ((1, 32), "row by row")


def test_the_prefix_is_outside_the_loop(monkeypatch):
    monkeypatch.setattr(Plan, "capacity", lambda *_: 1)
    graph = mc_export(classifier()).model.graph
    body = next(node for node in graph.node if node.op_type == "Loop").attribute[0].g
    assert [[node.input[1] for node in each.node if node.op_type == "MatMul"] for each in (graph, body)] == [
        ["w"],
        ["v"],
    ]


@pytest.mark.parametrize("capacity", [2, 6])
def test_a_portable_export_runs_without_the_library(monkeypatch, capacity):
    monkeypatch.setattr(Plan, "capacity", lambda *_: capacity)
    feeds = {"x": normal(3, 6)}
    exported = assert_matches(classifier(), feeds, portable=True)
    expected = by_position(classifier(), 6, 3).run(feeds)["logits"].probs
    np.testing.assert_allclose(ReferenceEvaluator(exported).run(["logits.probs"], feeds)[0], expected, atol=1e-5)


def test_the_seed_is_an_input_on_request():
    source, feeds = classifier(), {"x": normal(3, 6)}
    source.metadata_props.add(key="author", value="someone")
    exported = mc_export(source).model
    session = onnxdrop.InferenceSession(exported.SerializeToString())
    assert [each.name for each in session.get_inputs()] == ["x"]
    assert exported.metadata_props == source.metadata_props
    seeded = onnxdrop.InferenceSession(mc_export(source, seed_input=True).model.SerializeToString())
    for seed, each, given in ((0, session, {}), (-5, seeded, {"onnxdrop.seed": np.array(-5)})):
        expected = by_position(source, seed=seed).run(feeds)["logits"].std
        np.testing.assert_allclose(each.run(["logits.std"], feeds | given)[0], expected, rtol=1e-4)


def test_rate_zero_gives_no_spread_at_all():
    session = onnxdrop.InferenceSession(mc_export(classifier(), rate=0).model.SerializeToString())
    assert not session.run(["logits.variance"], {"x": normal(8, 6)})[0].any()


def test_an_export_is_not_exported_again():
    with pytest.raises(ModelError, match="statistics already"):
        mc_export(mc_export(classifier()).model)


def test_the_command(cli, tmp_path):
    output = tmp_path / "mc.onnx"
    outcome = cli("mc-export", "models/digits.onnx", "-o", output, "--samples", 8, "--portable", "--json")
    assert "logits.entropy" in json.loads(outcome.out)["outputs"]
    x = np.loadtxt("models/digits.csv", np.float32, delimiter=",")[:5]
    expected = by_position("models/digits.onnx", 8).run({"x": x})["logits"].entropy
    actual = onnxruntime.InferenceSession(output).run(["logits.entropy"], {"x": x})[0]
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    refused = cli("mc-export", "models/digits.onnx", "-o", tmp_path / "no.onnx", "--samples", 1)
    assert (refused.status, list(tmp_path.iterdir())) == (2, [output])


@pytest.mark.parametrize("length", [3, 32, 64])
@pytest.mark.parametrize("perm", ["0,1,2", "1,0,2"], ids=["rows first", "tokens first"])
def test_tokens_that_are_merged_with_the_rows_may_have_any_length(length, perm):
    source = model(
        f"""g (float[N,L,6] x) => (float[N,L,6] y) {{ t = Transpose<perm=[{perm}]>(x) s = Shape(t) m = Reshape(t, a)
            d = Dropout(m) r = Reshape(d, s) y = Transpose<perm=[{perm}]>(r) }}""",
        a=ints(-1, 6),
    )
    assert_matches(source, {"x": normal(2, length, 6)})
    assert mc_export(source).report.plan == "folded"
