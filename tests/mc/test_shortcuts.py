"""Sampling for less: rows that are sure, reduced precision, and single rows."""

import json

import numpy as np
import onnxruntime
import pytest
from scipy import special

import onnxdrop
from onnxdrop.errors import OptionError
from tests.mc.graphs import INDEPENDENT, by_position, classifier, ints, model, normal
from tests.predict.models import DIGIT_LABELS, DIGIT_ROWS, DIGITS, classes_of

X, Y = np.loadtxt(DIGIT_ROWS, np.float32, delimiter=","), np.loadtxt(DIGIT_LABELS)


@pytest.mark.parametrize("tolerance", [None, 0.005])
def test_a_sure_row_gets_its_plain_pass_and_the_others_their_samples(tolerance):
    logits = onnxruntime.InferenceSession(DIGITS).run(None, {"x": X})[0]
    plain = special.softmax(logits.astype(np.float64), 1)
    sure, done = plain.max(1) >= 0.995, []
    full = by_position(DIGITS, tolerance=tolerance).run({"x": X}, keep_samples=True)["logits"]
    found = by_position(DIGITS, tolerance=tolerance, sure=0.995).run({"x": X}, None, True, done.append)["logits"]
    assert 0.1 < sure.mean() < 0.9
    assert sum(done) == pytest.approx(len(X))
    for field, values in full.fields().items():
        axis = full.row_axis_of(field)
        np.testing.assert_allclose(getattr(found, field).compress(~sure, axis), values.compress(~sure, axis), atol=1e-4)
    np.testing.assert_allclose(found.probs[sure], plain[sure], atol=1e-5)
    np.testing.assert_allclose(found.mean[sure], logits[sure], atol=1e-4)
    assert not any(
        getattr(found, field)[sure].any() for field in ("samples_used", "std", "stderr", "mutual_information")
    )
    assert np.isnan(found.samples[:, sure]).all()


@pytest.mark.parametrize(
    ("ending", "classes", "task"),
    [
        ("y = Identity(z)", 1, "classification"),
        ("y = Identity(z)", 3, "multilabel"),
        ("y = MeanVarianceNormalization<axes=[1]>(z)", 5, "classification"),
    ],
)
def test_sureness_is_that_of_a_row_s_least_sure_answer(ending, classes, task):
    source, feeds = classifier(ending, "y", classes), {"x": normal(40, 6) / 3}
    z = by_position(source).run_plain(feeds)["y"]
    sureness = special.softmax(z, 1).max(1) if classes == 5 else special.expit(np.abs(z)).min(1)
    mc = by_position(source, task=task, sure=float(np.median(sureness)))
    assert ((mc.run(feeds)["y"].samples_used == 0) == (sureness > np.median(sureness))).all()


def test_rows_that_are_all_sure_draw_no_notice_and_a_regressor_has_none():
    mc = by_position(DIGITS, sure=0.01)
    assert (mc.run({"x": X[:3]})["logits"].samples_used.tolist(), mc.notices) == ([0] * 3, ())
    with pytest.raises(OptionError, match="sure needs a classifier"):
        by_position(DIGITS, sure=0.9, task="regression")


@pytest.mark.parametrize("by", ["entropy", "confidence"])
def test_unsampled_rows_rank_last(cli, by):
    result = json.loads(cli("mc-infer", DIGITS, DIGIT_ROWS, "--sure", 0.8, "--top", 360, "--top-by", by, "--json").out)
    used = [row["logits.samples_used"] for row in result["rows"]]
    assert (used == sorted(used, reverse=True), set(used), result["settings"]["sure"]) == (True, {0, 30}, 0.8)


def test_unsampled_rows_keep_their_order_among_themselves(cli):
    rows = json.loads(cli("mc-infer", DIGITS, DIGIT_ROWS, "--sure", 0.01, "--top", 5, "--json").out)["rows"]
    entropy = by_position(DIGITS, sure=0.01).run({"x": X})["logits"].entropy
    assert [row["row"] for row in rows] == np.argsort(-entropy)[:5].tolist()


def test_padding_does_not_make_a_row_unsure():
    text = """g (int64[N,L] input_ids, int64[N,L] attention_mask) => (float[N,L,2] logits) {
        i = Mul(input_ids, attention_mask) e = Gather(w, i) logits = Dropout(e) }"""
    mc = by_position(model(text, w=np.float32([[0, 0], [9, 0], [1, 0]])), sure=0.9)
    found = mc.run({"input_ids": [[1, 1, 0], [1, 2, 0]], "attention_mask": [[1, 1, 0]] * 2})["logits"]
    assert found.samples_used.tolist() == [0, 30]


def test_an_output_that_loses_its_spread_to_a_sure_classifier_is_named():
    source = model(
        "g (float[N,6] x) => (float[N,6] logits, float[N,6] price) { logits = Dropout(x) price = Neg(logits) }"
    )
    assert "no spread in 'price'" in by_position(source, sure=0.9).notices[-1]


def test_a_single_row_passes_nodes_that_omit_their_first_output():
    nodes = """t = Transpose<perm=[1,0,2]>(x) d = Dropout(t) "", a = GRU<hidden_size=5>(d, w, r)
        "", b = GRU<hidden_size=5>(t, w, r) s = Add(a, b) y = Squeeze(s, zero)"""
    source = model(f"g (float[N,4,6] x) => (float[N,5] y) {{ {nodes} }}", w=(1, 15, 6), r=(1, 15, 5), zero=ints(0))
    mc, x = by_position(source), normal(2, 4, 6)
    np.testing.assert_allclose(mc.run({"x": x[:1]})["y"].std, mc.run({"x": x})["y"].std[:1], 1e-4)


def test_a_cost_limit_chooses_sure(cli, tmp_path):
    calibration = onnxdrop.calibrate(DIGITS, {"x": X[::2]}, Y[::2], max_cost=4)
    sure = calibration.settings()["sure"]
    assert f"confidence of {sure:g}" in " ".join(calibration.notices)
    calibration.save(path := tmp_path / "c.json")
    result = json.loads(cli("mc-infer", DIGITS, DIGIT_ROWS, "--calibration", path, "--json").out)
    assert (result["settings"]["sure"], 1 < result["samples_used"] < 7) == (sure, True)
    assert onnxdrop.evaluate(DIGITS, {"x": X[1::2]}, Y[1::2], calibration=path).settings["sure"] == sure
    assert "with sure" in cli("mc-infer", DIGITS, DIGIT_ROWS, "--calibration", path, "--sure", 0.5).err
    assert "without --sure" in cli("mc-export", DIGITS, "--calibration", path, "-o", tmp_path / "e.onnx").err
    assert "sure" not in onnxdrop.calibrate(DIGITS, {"x": X[::2]}, Y[::2], max_cost=40).settings()


def wide():
    nodes = "i = MatMul(x, same) h = MatMul(i, w) r = Relu(h) d = Dropout(r) e = MatMul(d, v) logits = MatMul(e, u)"
    return model(
        f"g (float[N,256] x) => (float[N,4] logits) {{ {nodes} }}",
        same=np.eye(256, dtype="f"),
        w=(256, 512),
        v=(512, 256),
        u=normal(256, 4) / 2000,
    )


@pytest.mark.parametrize("precision", ["int8", "float16"])
def test_a_reduced_precision_is_close_and_the_same_by_every_way(precision):
    source, x = wide(), normal(20, 256) * np.geomspace(0.01, 1, 20, dtype=np.float32)[:, None]
    exact, mc = by_position(source).run({"x": x})["logits"], by_position(source, precision=precision)
    found = mc.run({"x": x})["logits"]
    assert 0 < np.sqrt(np.mean(((found.mean - exact.mean) / exact.std) ** 2)) < 0.1
    assert (mc.notices, mc.report.precision, mc.report.rows) == ((), precision, "independent")
    assert np.abs((mc.run({"x": x[3:4]}, [3])["logits"].mean - found.mean[3]) / exact.std[3]).max() < 0.01
    for portable, runtime in ((False, onnxdrop), (True, onnxruntime)):
        built = onnxdrop.mc_export(source, precision=precision, portable=portable).model.SerializeToString()
        [mean] = runtime.InferenceSession(built).run(["logits.mean"], {"x": x})
        assert np.abs((mean - found.mean) / exact.std).max() < 0.01
        assert len(built) < 0.6 * source.ByteSize()


@pytest.mark.parametrize("options", [{}, {"tolerance": 0.01, "sure": 0.9}])
def test_a_precision_that_moves_the_means_says_so(options):
    mc = by_position(wide(), rate=1e-4, precision="fast", **options)
    mc.run({"x": normal(9, 256)})
    assert "in int8, the means of 'logits' move by" in mc.notices[-1]


def test_a_model_with_nothing_to_reduce_says_so():
    mc = by_position(classifier(), precision="int8")
    mc.run({"x": normal(2, 6)})
    assert mc.notices == onnxdrop.mc_export(classifier(), precision="int8").report.notices != ()


def test_a_calibration_records_its_precision():
    source, x = wide(), normal(40, 256)
    calibration = onnxdrop.calibrate(source, {"x": x}, classes_of(source, x), samples=4, precision="fast")
    assert (
        onnxdrop.infer(source, {"x": x}, calibration=calibration, precision="fast").metadata["settings"]["precision"]
        == calibration.settings()["precision"]
        == calibration.monte_carlo(source).report.precision
        == "int8"
    )
    assert calibration.mc_export(source).report.precision == "int8"
    with pytest.raises(OptionError, match="with precision int8"):
        onnxdrop.infer(source, {"x": x}, calibration=calibration, precision="exact")


@pytest.mark.parametrize("name", [name for name, (_, plan) in INDEPENDENT.items() if plan == "folded"])
def test_a_single_row_takes_one_call_and_gives_what_it_gives_in_a_batch(monkeypatch, name):
    mc, x = by_position(INDEPENDENT[name][0]), normal(3, 4, 6)
    expected, first = mc.run({"x": x})["y"], mc.run({"x": x[:1]})["y"]
    calls, run = [], onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *given: calls.append(1) or run(*given))
    last = mc.run({"x": x[2:]}, [2])["y"]
    for field, values in expected.fields().items():
        np.testing.assert_allclose(np.r_[getattr(first, field), getattr(last, field)], values[::2], 1e-4, 1e-5)
    assert len(calls) == 1


@pytest.mark.parametrize("first", ["s = Identity(x)", "s = Dropout(x)", "a = Abs(x) s = Max(x, a)"])
def test_int8_is_safe_for_a_column_of_raw_amounts(first):
    w, x = normal(64, 64) / 8, normal(100, 64, seed=2)
    w[0], x[:, 0] = w[0] / 20_000, x[:, 0] * 20_000
    body = f"{first} h = MatMul(s, w) r = Relu(h) d = Dropout(r) e = MatMul(d, v) logits = MatMul(e, u)"
    source = model(f"g (float[N,64] x) => (float[N,3] logits) {{ {body} }}", w=w, v=(64, 64), u=(64, 3))
    exact = by_position(source).run({"x": x})["logits"]
    exported = onnxdrop.mc_export(source, precision="int8").model.SerializeToString()
    live = by_position(source, precision="int8").run({"x": x})["logits"].mean
    for mean in (live, *onnxdrop.InferenceSession(exported).run(["logits.mean"], {"x": x})):
        assert 0 < np.sqrt(np.mean((mean - exact.mean) ** 2)) < 0.1 * exact.std.mean()
