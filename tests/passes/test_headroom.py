"""Dropout beside static quantisers, in files that onnxruntime's own quantiser wrote."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime import quantization

import onnxdrop
from tests.passes.graphs import parse, run

X = np.random.default_rng(0).normal(size=(64, 8, 2, 2)).astype(np.float32)
FORMATS = [quantization.QuantFormat.QDQ, quantization.QuantFormat.QOperator]


def net(middle="d = Identity(t)", last="Conv(d, v, b)"):
    model = parse(
        f"""(float[n, 8, 2, 2] x) => (float[n, 4, 2, 2] y) <float p = {{0.5}}>
        {{ a = Conv(x, w) t = Sigmoid(a) {middle} z = {last} y = Identity(z) }}""",
        opset=17,
        ir=8,
        check=False,
    )
    random = np.random.default_rng(1)
    # The last layer's range is wide, so that only the dropped tensor can be clipped.
    weights = {"w": random.normal(size=(64, 8, 1, 1)), "v": random.uniform(0, 0.1, (4, 64, 1, 1)), "b": [9, -9, 0, 1]}
    model.graph.initializer.extend(numpy_helper.from_array(np.float32(v), name) for name, v in weights.items())
    return model


def quantised(model, folder, form):
    class Rows(quantization.CalibrationDataReader):
        batches = iter([{"x": X}])

        def get_next(self):
            return next(self.batches, None)

    onnx.save(model, folder / "float.onnx")
    quantization.quantize_static(folder / "float.onnx", folder / "q.onnx", Rows(), quant_format=form)
    return onnx.load(folder / "q.onnx")


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("own", [False, True])
def test_the_mean_stays_and_strip_undoes_it(tmp_path, form, own):
    model = quantised(net("d = Dropout(t, p)") if own else net(), tmp_path, form)
    (plain,) = run(model, x=X)
    mc = onnxdrop.MonteCarlo(model, 300, rate=0.5, task="regression")
    estimate = mc.run({"x": X})["y"]
    assert estimate.std.min() > 0.1
    np.testing.assert_allclose((estimate.mean - plain).mean((0, 2, 3)), 0, atol=0.05)
    np.testing.assert_allclose(mc.run_plain({"x": X})["y"], plain, atol=0.11)

    # The order that works: quantise, then enable.
    onnxdrop.enable(model, rate=0.5).save(tmp_path / "live.onnx")
    again = onnxdrop.enable(tmp_path / "live.onnx", rate=0.25).model
    for live in (onnx.load(tmp_path / "live.onnx"), again):
        session = onnxdrop.InferenceSession(live.SerializeToString())
        mean = np.mean([session.run(None, {"x": X})[0] for _ in range(50)], axis=0)
        np.testing.assert_allclose((mean - plain).mean((0, 2, 3)), 0, atol=0.05)
        stripped = onnxdrop.strip(live, force=True).model
        assert not any("onnxdrop" in name for node in stripped.graph.node for name in node.input)
        np.testing.assert_array_equal(run(stripped, x=X)[0], plain)


@pytest.mark.parametrize(("own", "sites"), [("Dropout", None), ("Relu", "a,b")])
def test_a_site_whose_quantiser_cannot_be_given_room_is_left_out(own, sites):
    def model(second):
        return parse(f"""(float[n, 4] x) => (int8[n, 4] y, float[n, 4] w) <float s = {{0.1}}, int8 z = {{0}}>
            {{ a = {own}(x) y = QuantizeLinear(a, s, z) b = {second}(x) w = Neg(b) }}""")

    result, x = onnxdrop.enable(model(own), sites=sites, rate=0.5), np.full((50, 4), 12, np.float32)
    assert len(result.report.sites) == 1
    assert "would clip what dropout keeps" in result.report.notices[0]
    y, w = onnxdrop.InferenceSession(result.model.SerializeToString()).run(None, {"x": x})
    assert (np.unique(y).tolist(), np.unique(w).tolist()) == ([120], [-24, 0])
    with pytest.raises(onnxdrop.errors.ModelError, match="would clip what dropout keeps"):
        onnxdrop.enable(model("Relu"), sites=sites and "a")


@pytest.mark.parametrize("between", ["Cast<to=1>(d)", "Mul(one, d)", "Clip(d, low)", "LeakyRelu(d)"])
def test_the_gain_is_followed_through_nodes_that_carry_it(between):
    model = parse(f"""(float[n, 4] x) => (float[n, 4] y) <float s = {{0.01}}, int8 z = {{0}}, float one = {{1}},
        float low = {{0}}> {{ d = Dropout(x) e = {between} q = QuantizeLinear(e, s, z) f = DequantizeLinear(q, s, z)
        y = Identity(f) }}""")
    x = np.full((16, 4), 1.2, np.float32)
    mean = onnxdrop.MonteCarlo(model, 200, seed=0, task="regression").run({"x": x})["y"].mean
    np.testing.assert_allclose(mean.mean(), 1.2, atol=0.05)
    stripped = onnxdrop.strip(onnxdrop.enable(model).model, force=True).model
    np.testing.assert_array_equal(run(stripped, x=x)[0], run(model, x=x)[0])


@pytest.mark.parametrize(
    "both", ["b = Dropout(a, high) d = Concat<axis=1>(b, x)", "b = Dropout(x, high) d = Concat<axis=1>(a, b)"]
)
def test_two_dropouts_before_one_quantiser(both):
    model = parse(
        f"""(float[n, 4] x) => (float[n, 8] y) <float low = {{0.1}}, float high = {{0.4}}, float s = {{0.004}}>
        {{ a = Dropout(x, low) {both} q = QuantizeLinear(d, s) f = DequantizeLinear(q, s) y = Neg(f) }}""",
        check=False,
    )
    estimate = onnxdrop.MonteCarlo(model, 4000, task="regression").run({"x": np.ones((2, 4), np.float32)})["y"]
    np.testing.assert_allclose(estimate.mean, -1, atol=0.06)
    stripped = onnxdrop.strip(onnxdrop.enable(model).model, force=True).model
    assert [node.op_type for node in stripped.graph.node] == ["Concat", "QuantizeLinear", "DequantizeLinear", "Neg"]
