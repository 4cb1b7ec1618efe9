import re

import numpy as np
import pytest
from onnx import numpy_helper, parser

IMPORTS = '"com.microsoft": 1, "ai.onnxdrop": 1, "ai.onnxdrop.sparse": 1, "ai.onnx.ml": 1, "local": 1'
# A name's first letters give its weights.
SHAPES = {"W": (8, 8), "B": (8,), "S": (), "T": (20, 8), "K": (8, 8, 3, 3), "P": (8, 8, 1, 1), "L": (8, 8, 3)}


def build(body, inputs="float[n, 5, 8] x", outputs="y", opset=17, functions="", **weights):
    """A model whose names in capitals, such as W or B2, are weights."""
    header = f'<ir_version: 8, opset_import: ["": {opset}, {IMPORTS}]>'
    model = parser.parse_model(f"{header} g ({inputs}) => ({outputs}) {{ {body} }} {functions}")
    rng = np.random.default_rng(0)
    drawn = {
        name: rng.normal(0, 0.4, SHAPES[name[0]]).astype(np.float32)
        for name in sorted(set(re.findall(rf"\b[{''.join(SHAPES)}]\d*\b", body)))
    }
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), k) for k, v in (drawn | weights).items())
    return model


def block(x, y, *, pre_norm=False):
    """A transformer block from `x` to `y`, as an old exporter writes it. Its tensors' names end in `y`."""

    def norm(source, target):
        return f"""mean_{target} = ReduceMean <axes = [-1]> ({source}) off_{target} = Sub ({source}, mean_{target})
            sq_{target} = Mul (off_{target}, off_{target}) var_{target} = ReduceMean <axes = [-1]> (sq_{target})
            sd_{target} = Sqrt (var_{target}) unit_{target} = Div (off_{target}, sd_{target})
            {target} = Mul (unit_{target}, B)"""

    first, second = ("n1#", "n2#") if pre_norm else (x, "n2#")
    return f"""
        {norm(x, "n1#") if pre_norm else ""}
        q# = MatMul ({first}, W1) k# = MatMul ({first}, W2) v# = MatMul ({first}, W3)
        kt# = Transpose <perm = [0, 2, 1]> (k#) scores# = MatMul (q#, kt#) masked# = Add (scores#, mask)
        probs# = Softmax <axis = 2> (masked#) context# = MatMul (probs#, v#)
        o# = MatMul (context#, W4) attended# = Add (B, o#) mid# = Add (attended#, {x})
        {norm("mid#", "n2#")}
        up# = MatMul ({second}, W5) scaled# = Div (up#, S) erf# = Erf (scaled#) shifted# = Add (erf#, S1)
        twice# = Mul (up#, shifted#) gelu# = Mul (twice#, S2)
        down# = MatMul (gelu#, W6) ffn# = Add (down#, B)
        {f"{y} = Add (mid#, ffn#)" if pre_norm else f"end# = Add (ffn#, n2#) {norm('end#', y)}"}
    """.replace("#", f"_{y}")


def transformer(blocks=2, *, pre_norm=False):
    body = "words = Gather (T, ids) kinds = Gather (T1, ids) both = Add (words, kinds) h0 = Mul (both, B)"
    body += "".join(block(f"h{i}", f"h{i + 1}", pre_norm=pre_norm) for i in range(blocks))
    return build(f"{body} y = MatMul (h{blocks}, W)", "int64[n, 5] ids, float[n, 1, 5] mask", "float[n, 5, 8] y", 11)


@pytest.fixture(name="build", scope="session")
def build_fixture():
    return build


@pytest.fixture(name="transformer", scope="session")
def transformer_fixture():
    return transformer
