"""What a row is, and what its masks follow from."""

import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxdrop
from onnxdrop import MonteCarlo, mc_export
from onnxdrop.errors import OptionError
from onnxdrop.predict import batching
from tests.mc.graphs import INDEPENDENT, MIXING, by_position, classifier, ints, model, normal
from tests.predict.models import classes_of


def exported(result, feeds):
    session = onnxdrop.InferenceSession(result.model.SerializeToString())
    return dict(zip(result.report.outputs, session.run(None, feeds), strict=True))


@pytest.fixture
def infer(cli, tmp_path):
    def run(source, x, *flags):
        onnx.save(source, tmp_path / "m.onnx")
        np.save(tmp_path / "x.npy", x)
        outcome = cli(
            "mc-infer", tmp_path / "m.onnx", tmp_path / "x.npy", "--seed", 0, "-o", tmp_path / "r.npz", *flags
        )
        return (dict(np.load(tmp_path / "r.npz")) if outcome.status == 0 else None), outcome.err

    return run


def pooled(x, y):
    nodes = "d = Dropout(x) z = MatMul(d, w) logits = ReduceMean<keepdims=0>(z, a)"
    return model(f"g (float[{x}] x) => (float[{y}] logits) {{ {nodes} }}", w=(6, 3), a=ints(0))


@pytest.mark.parametrize("length", ["time", "n", "20"])
def test_a_sequence_with_no_batch_axis_has_one_result(infer, length):
    source, x = pooled(f"{length},6", "3"), normal(20, 6)
    wanted = by_position(source).run({"x": x})["logits"]
    results, _ = infer(source, x)
    np.testing.assert_allclose(results["logits.probs"], wanted.probs[None], strict=True)
    np.testing.assert_allclose(exported(mc_export(source), {"x": x})["logits.probs"], wanted.probs, atol=1e-6)
    plain = onnxruntime.InferenceSession(source.SerializeToString()).run(None, {"x": x})[0]
    np.testing.assert_allclose(infer(source, x, "--rate", 0)[0]["logits.mean"][0], plain, atol=1e-6)


def test_rows_none_takes_a_file_of_whole_examples(infer, tmp_path):
    source, x = pooled("time,6", "3"), normal(30, 5, 6)
    results, _ = infer(source, x, "--rows", "none")
    mc = MonteCarlo(source, rows="none")
    assert (mc.report.rows, mc.report.row_axes) == ("none", {"x": None, "logits": None})
    np.testing.assert_allclose(results["logits.std"][7], mc.run({"x": x[7]}, [7])["logits"].std)
    assert not np.allclose(results["logits.std"][7], mc.run({"x": x[7]}, [8])["logits"].std)
    labels = results["logits.prediction"]
    assert onnxdrop.evaluate(source, {"x": x}, labels, rows="none").metrics["accuracy"].monte_carlo.value == 1
    onnxdrop.calibrate(source, {"x": x}, labels, rows="none").save(tmp_path / "c.json")
    assert infer(source, x, "--calibration", tmp_path / "c.json")[0]["logits.abstain"].shape == (30,)
    assert "with rows none" in infer(source, x, "--calibration", tmp_path / "c.json", "--rows", 0)[1]


def test_rows_that_are_asked_for_get_a_result_each(infer):
    source, x = pooled("time,6", "3"), normal(20, 6)
    results, _ = infer(source, x, "--rows", 0)
    np.testing.assert_allclose(results["logits.std"][7], MonteCarlo(source).run({"x": x[7:8]}, [7])["logits"].std)
    np.testing.assert_allclose(exported(mc_export(source, rows=0), {"x": x})["logits.std"], results["logits.std"], 1e-5)


def test_rows_overrides_the_axis():
    source = model("g (float[a,b,6] x) => (float[a,b,6] y) { y = Dropout(x) }")
    for rows in (0, 1):
        assert len(MonteCarlo(source, rows=rows).run({"x": normal(4, 5, 6)})["y"].samples_used) == 4 + rows
    timed = model("g (float[batch,b,6] x) => (float[batch,b,6] y) { d = Dropout(x) y = CumSum(d, a) }", a=np.int64(0))
    assert "taken to be on axis 1" in MonteCarlo(timed, task="regression").notices[0]
    assert MonteCarlo(timed, rows=0).report.rows == "together"
    for rows in (3, -1, "all", True):
        with pytest.raises(OptionError, match="rows"):
            MonteCarlo(source, rows=rows)


def test_frames_keep_their_results_beside_a_final_state(infer):
    source = model(
        """g (float[frames,6] x, float[1,1,5] h) => (float[frames,5] y, float[1,1,5] last) {
            d = Dropout(x) u = Unsqueeze(d, one) all, last = GRU<hidden_size=5>(u, w, r, "", "", h)
            y = Reshape(all, flat) }""",
        w=(1, 15, 6), r=(1, 15, 5), one=ints(1), flat=ints(-1, 5), h=(1, 1, 5),
    )  # fmt: skip
    x = normal(40, 6)
    y, last = onnxruntime.InferenceSession(source.SerializeToString()).run(None, {"x": x})
    results, notices = infer(source, x, "--rate", 0, "--batch-size", 4)
    np.testing.assert_allclose(results["y.mean"], y, atol=1e-6)
    np.testing.assert_allclose(results["last.mean"], [last] * 40, atol=1e-6)
    assert "run together, whatever --batch-size" in notices
    assert "'last' has no axis of rows" in notices


def test_a_model_that_needs_many_time_steps(infer):
    source = model(
        """g (float[t] x) => (float[2] y) { d = Dropout(x) u = Reshape(d, cube) c = Conv(u, k)
            y = ReduceMax<keepdims=0>(c, axes) }""",
        cube=ints(1, 1, -1), k=(2, 1, 50), axes=ints(0, 2),
    )  # fmt: skip
    x = normal(80)
    plain = onnxruntime.InferenceSession(source.SerializeToString()).run(None, {"x": x})[0]
    np.testing.assert_allclose(infer(source, x, "--rate", 0)[0]["y.mean"], plain[None], atol=1e-5, strict=False)
    wanted = by_position(source).run({"x": x})["y"].std
    np.testing.assert_allclose(exported(mc_export(source), {"x": x})["y.std"], wanted, 1e-4)


def test_rows_that_mix_are_refused_where_they_cannot_stay_together(cli, infer, monkeypatch, tmp_path):
    monkeypatch.setattr(batching, "MOST_BYTES_TOGETHER", 24 * 20)
    source = MIXING["the batch's mean"][0]
    assert len(infer(source, normal(20, 6))[0]["row"]) == 20
    results, error = infer(source, normal(21, 6))
    assert (results, "ReduceMean 'm' works across the rows" in error, "limit" in error) == (None, True, True)
    ragged = "g (float[N,L] x) => (float[N,L] y) { d = Dropout(x) m = ReduceMean(d, a) c = Sub(d, m) y = Softmax(c) }"
    onnx.save(model(ragged, a=ints(0)), tmp_path / "m.onnx")
    (tmp_path / "x.jsonl").write_text("[1, 2]\n[3, 4, 5]\n")
    assert "differ in shape" in cli("mc-infer", tmp_path / "m.onnx", tmp_path / "x.jsonl").err


def test_tokens_that_are_all_alike_do_not_hide_that_they_mix():
    text = "g (int64[t] x) => (float[t,4] y) { e = Gather(w, x) p = Slice(e, a, b, c, a) y = Dropout(p) }"
    source = model(text, w=(9, 4), a=ints(-1), b=ints(-999), c=ints(0))
    mc = MonteCarlo(source)
    mc.run({"x": [0]})
    assert mc.report.rows == mc_export(source).report.rows == "together"


@pytest.mark.parametrize(("ending", "lines"), [("e = Identity(d)", 20), ("m = ReduceMean(d, a) e = Sub(d, m)", 1)])
def test_a_flat_list_is_cut_into_rows_only_if_they_do_not_mix(infer, ending, lines):
    text = f"g (float[N,6] x) => (float[k] y) {{ d = Dropout(x) {ending} y = Reshape(e, flat) }}"
    source, x = model(text, a=ints(0), flat=ints(-1)), normal(20, 6)
    plain = onnxruntime.InferenceSession(source.SerializeToString()).run(None, {"x": x})[0]
    np.testing.assert_allclose(infer(source, x, "--rate", 0)[0]["y.mean"], plain.reshape(lines, -1), atol=1e-6)


@pytest.mark.parametrize(("x", "first"), [("1,8,4", "r = Squeeze(x, a)"), ("n,4", "r = Identity(x)")])
def test_a_count_of_detections_is_not_taken_for_the_rows(x, first):
    nodes = "g = Gather<axis=1>(r, i) b = Greater(g, limit) s = Compress<axis=0>(r, b) y = Dropout(s)"
    source = model(
        f"g (float[{x}] x) => (float[k,4] y) {{ {first} {nodes} }}", a=ints(0), i=np.int64(0), limit=np.float32(-9)
    )
    mc, built = MonteCarlo(source, rate=0), mc_export(source, rate=0)
    for count in (1, 8, 5, 0):
        boxes = normal(8, 4) - 20 * (np.arange(8)[:, None] >= count).astype(np.float32)
        feeds = {"x": boxes[None] if x == "1,8,4" else boxes}
        for mean in (mc.run(feeds)["y"].mean, exported(built, feeds)["y.mean"]):
            np.testing.assert_allclose(mean.reshape(-1, 4), boxes[:count])


def test_an_input_that_is_shared_along_time_holds_no_rows():
    text = "g (float[n,t] x, float[1,t] m) => (float[n,t] y) { d = Dropout(x) y = Mul(d, m) }"
    assert MonteCarlo(model(text)).report.row_axes == {"x": 0, "m": None, "y": 0}


def test_a_model_s_own_noise_is_not_taken_for_mixing():
    source = model("g (float[N,6] x) => (float[N,6] y) { n = RandomNormalLike(x) d = Dropout(x) y = Add(d, n) }")
    assert MonteCarlo(source).report.rows == "independent"


def dropped(mc, feeds, **options):
    return next(iter(mc.run(feeds, keep_samples=True, **options).values())).samples == 0


ECHO = """g ({}[N,L] x) => (float[N,40] y) {{
    s = Shape<end=1>(x) t = Concat<axis=0>(s, a) e = Expand(w, t) y = Dropout(e) }}"""


@pytest.mark.parametrize(
    ("kind", "rows"),
    [
        ("float", [[0, 0], [1, 0], [0, 1], [1, 1], [-1, 0], [1e-9, 0], [2e-9, 0], [1e9, 0], [1.001e9, 0], [np.nan, 2]]),
        ("int64", [[0, 0], [30521, 0], [30520, 0], [0, 30521]]),
        ("bool", [[0, 0], [1, 0], [0, 1], [1, 1]]),
    ],
)
def test_content_keys_follow_the_values_alone(kind, rows):
    source = model(ECHO.format(kind), a=ints(40), w=np.float32(1))
    mc = MonteCarlo(source, 4, row_keys="content")
    x = np.array(rows, mc.inputs[0].dtype)
    masks = dropped(mc, {"x": x})
    assert len(np.unique(masks, axis=1)[0]) == len(x)
    assert (dropped(mc, {"x": x[::-1]}, row_ids=np.arange(len(x)) + 5) == masks[:, ::-1]).all()
    assert (dropped(mc, {"x": np.pad(x, [(0, 0), (0, 3)])}) == masks).all()
    assert (dropped(MonteCarlo(source, 4, 1, row_keys="content"), {"x": x}) != masks).any()


def test_a_content_key_is_the_documented_sum():
    x = np.float32([[0.5, -3, 1e-3]])
    bits = x[0].view(np.uint32).tolist()
    sums = [
        sum(b * (pow(at, 2, p) * at % (p - 1) + 1) for at, b in enumerate(bits, 613)) % p for p in (1291, 1289, 1283)
    ]
    source = model(ECHO.format("float"), a=ints(40), w=np.float32(1))
    by_id = dropped(MonteCarlo(source), {"x": x}, row_ids=[(sums[0] * 1289 + sums[1]) * 1283 + sums[2]])
    assert (dropped(MonteCarlo(source, row_keys="content"), {"x": x}) == by_id).all()


def test_padding_that_the_mask_hides_changes_no_key():
    source = model(
        """g (int64[N,L] input_ids, int64[N,L] attention_mask) => (float[N,L,9] y) {
            i = Mul(input_ids, attention_mask) e = Gather(w, i) y = Dropout(e) }""",
        w=(5, 9),
    )
    mc = MonteCarlo(source, row_keys="content")
    padded = dropped(mc, {"input_ids": [[3, 4, 1]], "attention_mask": [[1, 1, 0]]})
    assert (dropped(mc, {"input_ids": [[3, 4]], "attention_mask": [[1, 1]]}) == padded[:, :, :2]).all()


def test_one_row_requests_keep_their_coverage_at_any_seed():
    source = model(
        "g (float[N,4] x) => (float[N,1] y) { a = MatMul(x, w) d = Dropout(a) y = MatMul(d, v) }", w=(4, 32), v=(32, 1)
    )
    x = 2 + normal(1400, 4) / 4
    y = MonteCarlo(source).run_plain({"x": x})["y"] + normal(1400, 1, seed=2) / 4
    calibration = onnxdrop.calibrate(source, {"x": x[:1000]}, y[:1000])
    for seed in range(3):
        session = onnxdrop.InferenceSession(calibration.mc_export(source, seed=seed).model.SerializeToString())
        low, high = np.hstack([session.run(["y.lower", "y.upper"], {"x": row[None]}) for row in x[1000:]])
        assert 0.84 < np.mean((low <= y[1000:]) & (y[1000:] <= high)) < 0.96
        mc = calibration.monte_carlo(source, seed=seed)
        np.testing.assert_allclose(calibration.apply(mc.run({"x": x[1007:1008]})["y"]).lower[0], low[7], 1e-4)
    numbered = mc.run({"x": x[:3]}, [0, 1, 2])["y"].mean
    np.testing.assert_array_equal(numbered, MonteCarlo(source, seed=seed).run({"x": x[:3]})["y"].mean)


def test_a_calibration_by_position_keys_by_position_everywhere():
    source, x = classifier(), normal(40, 6)
    calibration = onnxdrop.calibrate(source, {"x": x}, classes_of(source, x), row_keys="position")
    wanted = by_position(source).run({"x": x})["logits"].std
    np.testing.assert_array_equal(calibration.monte_carlo(source).run({"x": x})["logits"].std, wanted)
    np.testing.assert_allclose(exported(calibration.mc_export(source), {"x": x})["logits.std"], wanted, 1e-5)


def test_strings_have_a_content_key_except_in_an_export():
    source = model("g (string[N,2] x) => (float[N,2] y) { f = Cast<to=1>(x) y = Dropout(f) }")
    with pytest.raises(OptionError, match="strings"):
        mc_export(source, row_keys="content")
    masks = dropped(MonteCarlo(source), {"x": [["1", "2"], ["1", "3"], ["1", "2"]]})
    assert (masks[:, 0] == masks[:, 2]).all()
    assert (masks[:, 0] != masks[:, 1]).any()


@pytest.mark.parametrize("name", ["einsum", "an operator without a rule", "dropout in a loop"])
def test_shared_masks_are_those_of_row_0(infer, name):
    source, x = INDEPENDENT[name][0], normal(20, 4, 6)
    wanted = MonteCarlo(source).run({"x": x}, [0] * 20)["y"].std
    np.testing.assert_allclose(MonteCarlo(source, shared_masks=True).run({"x": x})["y"].std, wanted)
    np.testing.assert_allclose(infer(source, x, "--shared-masks")[0]["y.std"], wanted, 1e-4)
    np.testing.assert_allclose(exported(mc_export(source, shared_masks=True), {"x": x})["y.std"], wanted, 1e-4)


def test_a_calibration_of_shared_masks_holds_for_its_seed_alone(infer, tmp_path):
    source, x = classifier(), normal(40, 6)
    onnx.save(source, tmp_path / "m.onnx")
    labels = MonteCarlo(source).run_plain({"x": x})["logits"].argmax(1)
    onnxdrop.calibrate(tmp_path / "m.onnx", {"x": x}, labels, shared_masks=True, seed=4).save(tmp_path / "c.json")
    assert "its seed, 4" in infer(source, x, "--calibration", tmp_path / "c.json")[1]
    results, _ = infer(source, x, "--calibration", tmp_path / "c.json", "--seed", 4)
    assert json.loads(results["metadata"].item())["settings"]["shared_masks"] is True


def test_an_inner_tensor_is_an_output(infer):
    source, x = classifier(), normal(3, 6)
    found = by_position(source, outputs=["d", "logits"]).run({"x": x}, keep_samples=True)
    weights = onnx.numpy_helper.to_array(source.graph.initializer[1])
    np.testing.assert_allclose(found["d"].samples @ weights, found["logits"].samples, atol=1e-4)
    np.testing.assert_allclose(found["logits"].std, by_position(source).run({"x": x})["logits"].std)
    np.testing.assert_allclose(infer(source, x, "--outputs", "d")[0]["d.std"], found["d"].std, 1e-5)
    np.testing.assert_allclose(exported(mc_export(source, outputs=["d"]), {"x": x})["d.std"], found["d"].std, 1e-5)


def test_equal_samples_draw_a_notice():
    mc = MonteCarlo(model("g (float[N,6] x, float p) => (float[N,6] y) { y = Dropout(x, p) }"), task="regression")
    mc.run({"x": normal(2, 6), "p": 0.5})
    assert not mc.notices
    mc.run({"x": normal(2, 6), "p": 0})
    assert "is the same" in mc.notices[0]


FORK = """
import os, signal, sys, numpy, onnxdrop
x = {"x": numpy.ones((400, 64), "f")}
mc, idle = onnxdrop.MonteCarlo("models/digits.onnx", threads=2), onnxdrop.MonteCarlo("models/digits.onnx", threads=2)
session = onnxdrop.InferenceSession(onnxdrop.mc_export("models/digits.onnx").model.SerializeToString())
before = mc.run(x)["logits"].probs
idle.run(x), session.run(None, x)
if not (child := os.fork()):
    signal.alarm(60)
    session.run(None, x)
    del idle
    sys.exit(int((mc.run(x)["logits"].probs != before).any()))
sys.exit(os.waitpid(child, 0)[1] != 0 or int((mc.run(x)["logits"].probs != before).any()))
"""


def test_a_forked_process_runs_and_exits():
    assert subprocess.run([sys.executable, "-c", FORK], timeout=100).returncode == 0
