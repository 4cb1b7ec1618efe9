"""`enable` and `mc-export` write only files that work."""

import itertools

import numpy as np
import onnxruntime
import pytest

import onnxdrop
from onnxdrop.errors import ModelError
from tests.passes.graphs import parse

X = np.arange(8, dtype=np.float32).reshape(2, 4)


def chained_ifs(*sizes):
    def branch(x, y, size):
        return f"""s{y} = Shape({x}) g{y} = Gather(s{y}, one) c{y} = Equal(g{y}, {size}) {y} = If(c{y}) <
            then_branch = t() => (float[2, 4] d{y}) {{ d{y} = Dropout({x}) }},
            else_branch = e() => (float[2, 4] n{y}) {{ n{y} = Neg({x}) }}>"""

    return parse(f"""(float[2, 4] x) => (float[2, 4] y) <int64 one = {{1}}, int64 four = {{4}}>
        {{ h = Relu(x) {branch("h", "m", sizes[0])} {branch("m", "y", sizes[1])} }}""")


@pytest.mark.parametrize("sizes", list(itertools.product(["four", "one"], repeat=2)))
@pytest.mark.parametrize("portable", [False, True])
def test_an_export_of_chained_ifs_on_shapes_survives_the_optimiser(sizes, portable, tmp_path):
    onnxdrop.mc_export(chained_ifs(*sizes), portable=portable).save(tmp_path / "e.onnx")
    session = (onnxruntime if portable else onnxdrop).InferenceSession(tmp_path / "e.onnx")
    expected = onnxdrop.MonteCarlo(chained_ifs(*sizes), row_keys="position").run({"x": X})["y"].mean
    np.testing.assert_allclose(session.run(["y.mean"], {"x": X})[0], expected, atol=1e-5)


@pytest.mark.parametrize("opset", [18, 21, 22, 23])
def test_a_portable_file_draws_its_own_seed_and_hands_on_its_mask(opset, tmp_path):
    body = "c = Relu(x) d, k = Dropout(c) f = Cast<to = 1>(k) y = Add(d, f)"
    model = parse(f"(float[2, 4] x) => (float[2, 4] y) {{ {body} }}", opset)
    if opset > 22 and onnxruntime.__version__.startswith("1.21."):
        pytest.skip("this onnxruntime ends at opset 22")
    onnxdrop.enable(model, portable=True).save(tmp_path / "e.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "e.onnx")
    runs = np.array([session.run(None, {"x": X})[0] for _ in range(20)])
    assert ((runs == 0) | (runs == 2 * X + 1)).all()
    assert len(np.unique(runs, axis=0)) > 10


@pytest.mark.parametrize("write", [onnxdrop.enable, onnxdrop.mc_export])
def test_a_model_that_fails_is_not_written(write, tmp_path):
    result = write(parse("(float[2, 4] x) => (float[2, 4] y) { y = Dropout(x) }"))
    result.model.graph.node[-1].op_type = "NoSuchOperator"
    with pytest.raises(ModelError, match="loads the original, but not the new model, so nothing was written"):
        result.save(tmp_path / "e.onnx")
    assert not list(tmp_path.iterdir())


def test_a_file_that_cannot_be_tried_is_written_with_a_notice(tmp_path):
    result = onnxdrop.enable(
        parse("""(float[n] x) => (float[7, 11] y) <int64[2] s = {7, 11}> { d = Dropout(x) y = Reshape(d, s) }""")
    )
    result.save(tmp_path / "e.onnx")
    assert "loaded but not run" in result.report.notices[-1]
