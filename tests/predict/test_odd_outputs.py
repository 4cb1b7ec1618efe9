"""Outputs that cannot vary, and class scores with idle axes."""

import numpy as np
import pytest

import onnxdrop
from tests.mc.graphs import model, normal
from tests.predict.models import read_csv


@pytest.mark.parametrize(
    "first",
    [
        "first = Identity(three)",
        "t = Concat<axis=0>(three, three) first = Softmax(t)",
        "m = ReduceMax<keepdims=0>(x, one) first = Neg(m)",
    ],
)
def test_an_output_that_cannot_vary_ranks_no_rows(first):
    source = model(
        f"g (float[n,8] x) => (float[k] first, float[n,2] y) {{ {first} d = Dropout(x) y = MatMul(d, v) }}",
        v=normal(8, 2),
        three=np.float32([3]),
        one=np.int64([1]),
    )
    x = normal(50, 8)
    x[37] *= 50
    assert onnxdrop.select(source, {"x": x}, 1, method="bald").rows[0]["row"] == 37
    assert onnxdrop.infer(source, {"x": x}, top=1).rows[0]["row"] == 37


@pytest.mark.parametrize("classes", [5, 40])
@pytest.mark.parametrize(("shape", "axis"), [("n,{},1,1", 1), ("n,1,1,{}", 3), ("n,{},1", 1), ("n,1,{}", 2)])
@pytest.mark.parametrize("ending", ["Softmax<axis={}>", "Sigmoid"])
def test_idle_axes_give_the_table_of_a_plain_classifier(classes, shape, axis, ending, tmp_path):
    def table(shape, axis):
        sizes = shape.format(classes)
        body = f"d = Dropout(x) z = MatMul(d, v) r = Reshape(z, s) y = {ending.format(axis)}(r)"
        target = np.int64(sizes.replace("n", "-1").split(","))
        source = model(f"g (float[n,8] x) => (float[{sizes}] y) {{ {body} }}", v=normal(8, classes), s=target)
        names = [f"c{at}" for at in range(classes)]
        onnxdrop.infer(source, {"x": normal(3, 8)}, class_names=names, output=tmp_path / "r.csv")
        return [
            {name: cell for name, cell in row.items() if name != "metadata"} for row in read_csv(tmp_path / "r.csv")
        ]

    expected = table("n,{}", 1)
    assert "y.label" in expected[0]
    assert table(shape, axis) == expected
