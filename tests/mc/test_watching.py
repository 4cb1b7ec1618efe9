"""What a model does, beside how it is spelled: what its outputs are, and whether its answers survive dropout."""

import json
import pickle

import numpy as np
import pytest

import onnxdrop
from onnxdrop import MonteCarlo
from onnxdrop.cli.app import main
from onnxdrop.errors import ModelError, OptionError
from tests.mc.graphs import classifier, model, normal

FEEDS = {"x": normal(4, 6)}
NUMBERS = """one = Constant<value_ints=[1]>() column = Constant<value_ints=[-1, 1]>() half = Constant<value_float=0.5>()
    step = Constant<value_float=0.00390625>() low = Constant<value_float=1e-7>() high = Constant<value_float=1.0>()"""
SOFTMAXES = {
    "spelled out": """top = ReduceMax(z, one) c = Sub(z, top) e = Exp(c) f = ReduceSum<keepdims=0>(e, one)
        s = Reshape(f, column) OUT = Div(e, s)""",
    "by a reciprocal": "e = Exp(z) s = ReduceSum(e, one) i = Reciprocal(s) OUT = Mul(e, i)",
    "by its logarithm": "s = ReduceLogSumExp(z, one) c = Sub(z, s) OUT = Exp(c)",
    "quantised": "s = Softmax(z) q = QuantizeLinear(s, step) OUT = DequantizeLinear(q, step)",
    "clipped": "s = Softmax(z) OUT = Clip(s, low, high)",
    "averaged": "s = Softmax(z) n = Neg(z) t = Softmax(n) u = Add(s, t) OUT = Mul(u, half)",
}


@pytest.mark.parametrize("name", ["y", "logits"])
@pytest.mark.parametrize("case", SOFTMAXES)
@pytest.mark.parametrize("task", ["auto", "classification"])
def test_a_softmax_is_never_applied_twice(case, name, task):
    mc = MonteCarlo(classifier(f"{NUMBERS} {SOFTMAXES[case].replace('OUT', name)}", name), task=task)
    estimate = mc.run(FEEDS)[name]
    np.testing.assert_allclose(estimate.probs, estimate.mean, atol=1e-6)
    assert any("its name says logits" in text for text in mc.notices) == (name == "logits")


def test_averaged_sigmoids_are_labels_and_a_scaled_one_is_a_number():
    averaged = classifier(f"{NUMBERS} s = Sigmoid(z) n = Neg(z) t = Sigmoid(n) u = Add(s, t) y = Mul(u, half)", "y")
    assert MonteCarlo(averaged).tasks == {"y": "multilabel"}
    assert MonteCarlo(classifier(f"{NUMBERS} s = Sigmoid(z) y = Div(s, step)", "y")).tasks == {"y": "regression"}
    with pytest.raises(OptionError, match="--task multilabel"):
        MonteCarlo(averaged, task="classification")


@pytest.mark.parametrize("name", ["y", "logits"])
@pytest.mark.parametrize("ending", ["Div(s, step)", "Add(s, s)"])
def test_a_scaled_softmax_is_not_taken_for_logits(name, ending):
    source = classifier(f"{NUMBERS} s = Softmax(z) {name} = {ending}", name)
    mc = MonteCarlo(source)
    assert mc.tasks == {name: "regression"}
    assert "on another scale" in mc.notices[0]
    assert not any("--task" in text for text in mc.notices)
    with pytest.raises(ModelError, match="a second time"):
        MonteCarlo(source, task="classification")


def test_the_largest_of_a_softmax_are_probabilities_and_their_indices_are_not():
    top = "k = Constant<value_ints=[5]>() s = Softmax(z) t, at = TopK(s, k)"
    estimate = MonteCarlo(classifier(f"{top} logits = Identity(t)"), outputs="logits").run(FEEDS)["logits"]
    np.testing.assert_allclose(estimate.probs, estimate.mean, atol=1e-6)
    assert MonteCarlo(classifier(f"{top} y = Cast<to=1>(at)", "y"), outputs="y").tasks == {"y": "regression"}


def test_an_export_that_ends_in_argmax_is_sampled_at_its_scores():
    body = "d = Dropout(x) z = MatMul(d, w) i = ArgMax<axis=1, keepdims=0>(z) y = Cast<to=6>(i)"
    mc = MonteCarlo(model(f"g (float[N,6] x) => (int32[N] y) {{ {body} }}", w=(6, 3)))
    assert mc.tasks == {"z": "classification"}
    np.testing.assert_allclose(mc.run(FEEDS)["z"].probs.sum(axis=1), 1)


def test_sorted_slots_are_refused_with_a_way_out():
    source = classifier("k = Constant<value_ints=[2]>() y, at = TopK(z, k)", "y")
    with pytest.raises(ModelError, match=r"follows TopK.*--outputs"):
        MonteCarlo(source, task="regression")
    assert MonteCarlo(source, outputs="z").run(FEEDS)["z"].std.min() > 0


@pytest.mark.parametrize(("problem", "task"), [("multi_label_classification", "multilabel"), (None, "classification")])
def test_a_config_says_what_logits_mean(problem, task, tmp_path, capsys):
    (tmp_path / "m.onnx").write_bytes(classifier(classes=2).SerializeToString())
    (tmp_path / "config.json").write_text(json.dumps({"problem_type": problem, "id2label": {"0": "a", "1": "b"}}))
    words = [tmp_path / "m.onnx", "--random-input", "--class-names", tmp_path / "config.json", "--json"]
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["mc-infer", *map(str, words)])
    assert json.loads(capsys.readouterr().out)["tasks"] == {"logits": task}
    mc, feeds = MonteCarlo(tmp_path / "m.onnx"), {"x": normal(2, 6)}
    found = onnxdrop.infer(mc, feeds, class_names=str(tmp_path / "config.json")).rows
    wanted = MonteCarlo(tmp_path / "m.onnx", task=task).run(feeds, [0, 1])["logits"].probs
    np.testing.assert_allclose([row["logits.probs"] for row in found], wanted, 1e-6)


def deep(layers, ending="y = Sigmoid(z)"):
    """Channel dropout after each of many narrow layers loses nearly every path."""
    middle = " ".join(f"c{i} = Conv<group=4>(r{i}, each) r{i + 1} = Relu(c{i})" for i in range(layers))
    ones = np.ones((4, 1, 1, 1), np.float32)
    return model(
        f"""g (float[N,1,8,8] x) => (float[N,1,8,8] y) {{
            r0 = Conv(x, each) {middle} z = Conv(r{layers}, last, bias) {ending} }}""",
        each=ones,
        last=ones.reshape(1, 4, 1, 1) * np.float32(2.5),
        bias=np.float32([-5]),
    )


PIXELS = {"x": np.float32(normal(3, 1, 8, 8) > 0.5)}


def found(sampler):
    return (sampler.run(PIXELS)["y"].probs > 0.5)[PIXELS["x"] > 0].mean()


def test_a_rate_that_wrecks_the_answers_is_lowered_unless_it_was_asked_for():
    assert found(MonteCarlo(deep(30), rate=0.1)) < 0.5
    usual = MonteCarlo(deep(30))
    assert found(usual) > 0.85
    (rate,) = {site.rate for site in usual.report.sites}
    assert f"of the plain pass's {int(PIXELS['x'].sum())} clear answers" in usual.notices[-1]
    auto, told = MonteCarlo(deep(30), rate="auto"), MonteCarlo(deep(30), rate=rate)
    with pytest.raises(OptionError, match="not decided"):
        pickle.dumps(auto)
    assert found(usual) == found(auto) == found(told) == found(pickle.loads(pickle.dumps(auto)))
    assert f"chose {rate:g}" in auto.notices[-1]
    assert "rate" not in {each.code for each in told.notices}


def test_the_rate_is_for_all_the_rows_however_they_are_batched():
    runs = [onnxdrop.infer(deep(30), PIXELS, batch_size=size) for size in (1, 2, 3)]
    assert runs[0].notices == runs[1].notices == runs[2].notices
    assert {each.metadata["settings"]["rate"] < 0.1 for each in runs} == {True}


def test_answers_that_stand_and_sites_that_were_asked_for_keep_their_rate():
    for sampler in (MonteCarlo(deep(1)), MonteCarlo(deep(30), sites="conv"), MonteCarlo(deep(1), rate="auto")):
        sampler.run(PIXELS)
        assert not any("chose" in text for text in sampler.notices)
        assert {site.rate for site in sampler.report.sites} == {0.1}


def test_a_rate_cannot_be_found_without_rows():
    with pytest.raises(OptionError, match="mc-infer --rate auto"):
        onnxdrop.mc_export(deep(1), rate="auto")


def test_the_search_of_calibrate_starts_at_a_rate_that_leaves_the_answers_standing(tmp_path):
    middle = " ".join(f"c{i} = MatMul(r{i}, same) r{i + 1} = Relu(c{i})" for i in range(30))
    source = model(
        f"g (float[N,2] r0) => (float[N,2] logits) {{ {middle} logits = MatMul(r30, same) }}", same=np.eye(2, dtype="f")
    )
    labels = np.arange(60) % 2
    onnxdrop.calibrate(source, {"r0": 9 * np.eye(2)[labels]}, labels, sites="hidden").save(tmp_path / "c.json")
    assert json.loads((tmp_path / "c.json").read_text())["search"][0]["rate"] < 0.1
